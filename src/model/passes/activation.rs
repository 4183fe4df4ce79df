//! Makes each `activation` key a layer of its own.

use super::{Diagnostics, Net, Settings, append_realized};
use crate::layers::COMMON;

pub fn run(net: &mut Net, _: &Settings, _: &mut Diagnostics) {
    append_realized(net, "activation", |node| {
        node.kind() != "activation" && node.keys().get(COMMON.activation) != "none"
    });
}
