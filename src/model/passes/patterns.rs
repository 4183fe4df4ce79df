//! Applies the `[Model]` keys that pick layers by pattern: `freeze` and `lora`.

use std::collections::{BTreeMap, BTreeSet};

use wildmatch::WildMatch;

use super::{Diagnostics, Net, Node, Settings};
use crate::config::{Key, Properties, Property, Value, Word};
use crate::diagnostic::Diagnostic;
use crate::layers::{COMMON, GATED, LORA, PROJECTIONS};
use crate::model::settings::MODEL;

const MOST_PATTERNS: usize = 1000;

pub fn run(net: &mut Net, settings: &Settings, errors: &mut Diagnostics) {
    let keys = &settings.keys;
    for (index, _) in matching(net, keys, MODEL.freeze, |_| true, errors) {
        net.nodes[index].keys_mut().set(
            COMMON.trainable,
            Value::Bool(false),
            keys.span_of(MODEL.freeze),
        );
    }
    let adaptable = |node: &Node| {
        matches!(
            node.kind(),
            "fully_connected"
                | "multi_head_attention"
                | "gated_mlp"
                | "backbone_tflite"
                | "backbone_onnx"
        )
    };
    for (index, projections) in matching(net, keys, MODEL.lora, adaptable, errors) {
        let own = net.nodes[index].keys_mut();
        own.inherit(keys, &[LORA.lora_rank, LORA.lora_alpha]);
        if !projections.contains(&None) {
            let targets = projections
                .into_iter()
                .flatten()
                .map(|it| Value::Text(it.to_owned()));
            own.set(
                GATED.lora_targets,
                Value::List(targets.collect()),
                keys.span_of(MODEL.lora),
            );
        }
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

/// By layer, what the patterns pick: projections of a gated MLP, or `None` for the whole layer.
fn matching(
    net: &Net,
    keys: &Properties,
    key: &Key<Vec<Word>>,
    eligible: impl Fn(&Node) -> bool,
    errors: &mut Diagnostics,
) -> BTreeMap<usize, BTreeSet<Option<&'static str>>> {
    let patterns: Vec<&str> = keys.get(key);
    if patterns.len() > MOST_PATTERNS {
        errors.push(keys.error(
            key,
            format!("`{key}` may list at most {MOST_PATTERNS} patterns"),
        ));
        return BTreeMap::new();
    }
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for pattern in patterns {
        let matcher = WildMatch::new_case_insensitive(pattern);
        let mut is_used = false;
        for (index, node) in net
            .nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| eligible(node))
        {
            let has_parts = key.name == MODEL.lora.name && node.kind() == "gated_mlp";
            for part in [None]
                .into_iter()
                .chain(PROJECTIONS.map(Some).into_iter().filter(|_| has_parts))
            {
                let is_picked = |name| {
                    part.map_or_else(
                        || matcher.matches(name),
                        |part| matcher.matches(&format!("{name}.{part}_proj")),
                    )
                };
                if names(node).any(is_picked) {
                    found.entry(index).or_default().insert(part);
                    is_used = true;
                }
            }
        }
        if !is_used && net.nodes.iter().all(|node| !node.broken) && !errors.is_full() {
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
