//! Applies the `[Model]` keys that pick layers by pattern: `freeze` and `lora`.

use wildmatch::WildMatch;

use super::{Diagnostics, Net, Node, Settings};
use crate::config::{Key, Properties, Property, Value, Word};
use crate::diagnostic::Diagnostic;
use crate::layers::{COMMON, LORA};
use crate::model::settings::MODEL;

const MOST_PATTERNS: usize = 1000;

pub fn run(net: &mut Net, settings: &Settings, errors: &mut Diagnostics) {
    let keys = &settings.keys;
    for index in matching(net, keys, MODEL.freeze, |_| true, errors) {
        net.nodes[index].keys_mut().set(
            COMMON.trainable,
            Value::Bool(false),
            keys.span_of(MODEL.freeze),
        );
    }
    let adaptable = |node: &Node| matches!(node.kind(), "fully_connected" | "multi_head_attention");
    for index in matching(net, keys, MODEL.lora, adaptable, errors) {
        net.nodes[index]
            .keys_mut()
            .inherit(keys, &[LORA.lora_rank, LORA.lora_alpha]);
    }
    let needs: [(&Property, &Property); 3] = [
        (MODEL.lora, LORA.lora_rank),
        (LORA.lora_rank, MODEL.lora),
        (LORA.lora_alpha, LORA.lora_rank),
    ];
    for (key, needed) in needs {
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
        .get(COMMON.prefix)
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
    key: &Key<Vec<Word>>,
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
