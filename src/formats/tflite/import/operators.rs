//! A file's operators, as `inspect` lists them.

use crate::formats::Operator;
use crate::formats::tflite::{Builtin, Model, Tensor};
use crate::ir::Graph;

/// The operators that read more than constants.
pub fn operators(file: &Model, graph: &Graph) -> Vec<Operator> {
    let mut flops = vec![0u64; file.operators.len()];
    for (id, _) in graph.iter() {
        // The layers of an imported graph are named by their operators' positions.
        if let Ok(position) = graph.layer_name(id).parse::<usize>() {
            flops[position] = flops[position].saturating_add(graph.flops(id));
        }
    }
    let mut known: Vec<_> = file.tensors.iter().map(Tensor::is_constant).collect();
    let is_weight = |x: &Tensor| x.quantization.is_some() || x.kind.name().starts_with("float");
    let weights = file.tensors.iter().map(|x| {
        if x.is_constant() && is_weight(x) {
            x.size()
        } else {
            0
        }
    });
    let mut uncounted: Vec<_> = weights.collect();
    let (mut rows, uses) = (Vec::new(), file.uses());
    for (operator, &flops) in file.operators.iter().zip(&flops) {
        let parameters = operator
            .operands()
            .map(|x| std::mem::take(&mut uncounted[x]))
            .sum();
        let (computed, first) = (
            operator.operands().filter(|&x| !known[x]),
            operator.outputs[0],
        );
        let inputs: Vec<_> = computed.map(|x| file.tensors[x].name.clone()).collect();
        if inputs.is_empty() {
            (known[first], uncounted[first]) = (true, parameters);
            continue;
        }
        // A loop's counter is of no use, and its results are where a backbone may be cut.
        let groups = match operator.kind {
            Builtin::While => {
                Vec::from_iter(operator.outputs.chunks(1).filter(|it| uses[it[0]] > 0))
            }
            _ => vec![&operator.outputs[..]],
        };
        rows.extend(groups.into_iter().map(|outputs| {
            Operator {
                name: file.tensors[outputs[0]].name.clone(),
                kind: match operator.kind {
                    Builtin::Enter => "WHILE (start)",
                    kind => file.op_name(kind),
                }
                .to_owned(),
                inputs: inputs.clone(),
                output_shapes: outputs
                    .iter()
                    .map(|&x| file.tensors[x].shape.clone())
                    .collect(),
                output_type: file.tensors[outputs[0]].kind.name(),
                parameters,
                flops,
            }
        }));
    }
    rows
}
