//! Makes each `flatten = true` a layer of its own.

use super::{Diagnostics, Net, Settings, append_realized};
use crate::layers::COMMON;

pub fn run(net: &mut Net, _: &Settings, _: &mut Diagnostics) {
    // A distributed layer sees single rows, which are flat already.
    append_realized(net, "flatten", |node| {
        node.keys().get(COMMON.flatten) && !node.keys().get(COMMON.distribute)
    });
}
