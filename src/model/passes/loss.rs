//! Finds the outputs, and gives the loss of `[Model]` to each that has none.

use super::{Diagnostics, Link, Names, Net, Node, Settings};
use crate::config::{Key, Properties};
use crate::diagnostic::Diagnostic;
use crate::layers::{COMMON, HUBER_DELTA, LABEL_SMOOTHING};
use crate::model::settings::MODEL;

pub fn run(net: &mut Net, settings: &Settings, errors: &mut Diagnostics) {
    if net.miswired {
        return;
    }
    let keys = &settings.keys;
    let (mut names, mut count) = (Names::of(net), 0);
    for (index, readers) in net.readers().iter().enumerate() {
        let node = &net.nodes[index];
        let is_loss = node.layer.kind.loss.is_some();
        if let Some(&reader) = readers.first() {
            if is_loss {
                let error = Diagnostic::new(
                    net.nodes[reader].span(),
                    format!(
                        "nothing can follow [{}], which takes a label",
                        node.keys().name
                    ),
                );
                errors.push(
                    error
                        .related(node.span(), "this must end the graph")
                        .help("name another layer in `input_layers`"),
                );
            }
            continue;
        }
        let wanted = keys.get(MODEL.loss).filter(|_| !is_loss && !node.broken);
        let Some(kind) = wanted.and_then(|loss| errors.check(loss_type(loss, node, keys))) else {
            net.outputs.push(node.name().to_owned());
            continue;
        };
        let name = names.fresh(format!("{kind}{count}"));
        count += 1;
        // A cross entropy takes the place of the activation, which it applies itself.
        let replaces = kind.starts_with("cross");
        let inputs = if replaces {
            node.inputs.clone()
        } else {
            vec![Link::new(node.name(), 0, node.span())]
        };
        let mut loss = Node::implied(&name, kind, &[], inputs, keys.span_of(MODEL.loss));
        loss.origin = Some(node.written_name().to_owned());
        if replaces {
            loss.keys_mut().inherit(node.keys(), &[COMMON.input_shape]);
            net.nodes[index] = loss;
        } else {
            net.nodes.push(loss);
        }
        net.outputs.push(name);
    }
    hand_down(
        net,
        keys,
        LABEL_SMOOTHING.label_smoothing,
        "a cross entropy loss",
        errors,
    );
    hand_down(net, keys, HUBER_DELTA.huber_delta, "a huber loss", errors);
}

fn loss_type<'a>(loss: &'a str, output: &Node, keys: &Properties) -> Result<&'a str, Diagnostic> {
    match (loss, output.kind(), output.keys().get(COMMON.activation)) {
        ("cross", "activation", "softmax") => Ok("cross_softmax"),
        ("cross", "activation", "sigmoid") => Ok("cross_sigmoid"),
        ("cross", ..) => {
            let message = format!(
                "`loss = cross` needs a softmax or a sigmoid at the end of [{}]",
                output.written_name()
            );
            Err(Diagnostic::new(output.span(), message)
                .related(keys.span_of(MODEL.loss), "the loss")
                .help("nothing reads this layer, so it is an output")
                .help("if it should be one, give it `activation = softmax`"))
        }
        _ => Ok(loss),
    }
}

/// Gives a key of `[Model]` to the losses that take it and do not set it.
fn hand_down(
    net: &mut Net,
    keys: &Properties,
    key: &Key<f32>,
    takers: &str,
    errors: &mut Diagnostics,
) {
    let takes = |node: &Node| node.keys().try_get(key).is_some();
    if keys.is_set(key) && errors.is_empty() && !net.nodes.iter().any(takes) {
        errors.push(keys.error(key, format!("`{key}` needs {takers}")));
    }
    for node in net
        .nodes
        .iter_mut()
        .filter(|node| takes(node) && !node.keys().is_set(key))
    {
        node.keys_mut().inherit(keys, &[key]);
    }
}
