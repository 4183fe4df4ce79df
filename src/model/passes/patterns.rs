//! Applies the `[Model]` keys that pick layers by pattern: `freeze` and `lora`.

use wildmatch::WildMatch;

use super::{Diagnostics, Net, Node, Settings};
use crate::config::{Properties, Value};
use crate::diagnostic::Diagnostic;
use crate::layers::{LORA, TRAINABLE};

const MOST_PATTERNS: usize = 1000;

pub fn run(net: &mut Net, settings: &Settings, errors: &mut Diagnostics) {
    let keys = &settings.keys;
    for index in matching(net, keys, "freeze", |_| true, errors) {
        net.nodes[index]
            .keys_mut()
            .set(&TRAINABLE, Value::Bool(false), keys.span_of("freeze"));
    }
    let adaptable = |node: &Node| matches!(node.kind(), "fully_connected" | "multi_head_attention");
    for index in matching(net, keys, "lora", adaptable, errors) {
        net.nodes[index]
            .keys_mut()
            .inherit(keys, &[LORA[0].name, LORA[1].name]);
    }
    for (key, needed) in [
        ("lora", "lora_rank"),
        ("lora_rank", "lora"),
        ("lora_alpha", "lora_rank"),
    ] {
        if keys.is_set(key) && !keys.is_set(needed) {
            errors.push(keys.error(
                key,
                format!("`{key}` in [Model] needs `{needed}` beside it"),
            ));
        }
    }
}

/// Every name that a pattern may pick a layer by.
fn names(node: &Node) -> impl Iterator<Item = &str> {
    let prefixes = node
        .keys()
        .get::<Option<&str>>("prefix")
        .into_iter()
        .flat_map(|list| list.split(','));
    let blocks = node.blocks.iter().map(String::as_str);
    [node.name(), node.layer.owner()]
        .into_iter()
        .chain(prefixes.map(str::trim))
        .chain(blocks)
}

fn matching(
    net: &Net,
    keys: &Properties,
    key: &str,
    eligible: impl Fn(&Node) -> bool,
    errors: &mut Diagnostics,
) -> Vec<usize> {
    let patterns: Vec<&str> = keys.get(key);
    if patterns.len() > MOST_PATTERNS {
        errors.push(keys.error(
            key,
            format!("`{key}` may list at most {MOST_PATTERNS} patterns"),
        ));
        return Vec::new();
    }
    let mut found = Vec::new();
    for pattern in patterns {
        let matcher = WildMatch::new_case_insensitive(pattern);
        let picked = |node: &Node| eligible(node) && names(node).any(|name| matcher.matches(name));
        let before = found.len();
        found.extend((0..net.nodes.len()).filter(|&index| picked(&net.nodes[index])));
        if found.len() == before && net.nodes.iter().all(|node| !node.broken) && !errors.is_full() {
            let message = format!("`{pattern}` matches no layer that `{key}` could apply to");
            let error = Diagnostic::new(&keys.span_of(key).find(pattern), message);
            errors.push(
                error.suggest(
                    pattern,
                    net.nodes
                        .iter()
                        .filter(|node| eligible(node))
                        .flat_map(names),
                ),
            );
        }
    }
    found
}
