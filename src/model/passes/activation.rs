//! Makes each `activation` key a layer of its own.

use super::{Diagnostics, Net, Settings, append_realized};

pub fn run(net: &mut Net, _: &Settings, _: &mut Diagnostics) {
    append_realized(net, "activation", |node| {
        node.kind() != "activation" && node.keys().get::<&str>("activation") != "none"
    });
}
