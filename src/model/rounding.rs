//! Which layers' outputs are tensors of their own in an int8 export, and so are rounded under `quantize_aware`.

use std::collections::HashSet;

use super::net::{Net, Node};
use crate::layers::{COMMON, PRODUCTS};

const SUMS: [&str; 2] = ["addition", "add"];
const NORM: &str = "batch_normalization";
/// They only move values, at least outside training.
const MOVERS: [&str; 6] = [
    "multiout", "dropout", "flatten", "reshape", "permute", "identity",
];

pub fn rounded_layers(net: &Net) -> HashSet<&str> {
    let readers = net.readers();
    let is_product = |node: &Node| PRODUCTS.contains(&node.kind());
    let is_relu = |node: &Node| {
        node.kind() == "activation"
            && matches!(node.keys().get(COMMON.activation), "relu" | "relu6")
    };
    let mut feeds_product = vec![false; readers.len()];
    for layer in (0..readers.len()).rev() {
        feeds_product[layer] = readers[layer].iter().any(|&reader| {
            let node = &net.nodes[reader];
            is_product(node) || MOVERS.contains(&node.kind()) && feeds_product[reader]
        });
    }
    let is_rounded = |&(layer, node): &(usize, &Node)| {
        let computes = is_product(node) || node.kind() == NORM || SUMS.contains(&node.kind());
        let is_fused = matches!(readers[layer][..], [next] if computes
            && (is_relu(&net.nodes[next]) || is_product(node) && net.nodes[next].kind() == NORM));
        let is_source = matches!(
            node.kind(),
            "input" | "bins" | "clip" | "spectrum" | "log_mel"
        );
        (computes || is_relu(node) || is_source && feeds_product[layer])
            && !is_fused
            && node.layer.shared_from.is_none()
            && node.turn.is_none()
    };
    let layers = net.nodes.iter().enumerate().filter(is_rounded);
    layers.map(|(_, node)| node.name()).collect()
}
