//! The ranges of a model that was trained for int8. Its float form clips to them; int8 does that by itself.

use anyhow::{Context, Result};

use super::Range;
use crate::formats::tflite::format::{Builtin, Model};

/// Ends the name of a layer that is a MAXIMUM and then a MINIMUM with the ends of a range.
pub const TRAINED_RANGE: &str = "/range";

/// Takes those layers out of the model, and gives their ranges to the tensors that they clipped.
pub fn take_ranges(model: &mut Model, ranges: &mut [Range]) -> Result<()> {
    let mut stand_ins = Vec::from_iter(0..model.tensors.len());
    let mut is_trained = vec![false; stand_ins.len()];
    for pair in model.operators.windows(2) {
        let (first, second) = (&pair[0], &pair[1]);
        if [first.kind, second.kind] == [Builtin::Maximum, Builtin::Minimum]
            && first.layer.ends_with(TRAINED_RANGE)
        {
            let operands = first.input(0).zip(first.input(1)).zip(second.input(1));
            let ((source, low), high) = operands.context("a range has no ends")?;
            let ends = [model.tensors[low].floats()?, model.tensors[high].floats()?];
            let source = stand_ins[source];
            (ranges[source], is_trained[source]) = (Range::of(&ends.concat()), true);
            stand_ins[second.outputs[0]] = source;
        }
    }
    for output in &mut model.outputs {
        output.tensor = stand_ins[output.tensor];
    }
    for operator in &mut model.operators {
        operator
            .inputs
            .iter_mut()
            .flatten()
            .for_each(|it| *it = stand_ins[*it]);
        // These share their input's steps, which would otherwise be narrowed to what calibration saw after them.
        if let (Builtin::Reshape | Builtin::Transpose | Builtin::MaxPool2D, Some(input)) =
            (operator.kind, operator.input(0))
            && is_trained[input]
        {
            let output = operator.outputs[0];
            (ranges[output], is_trained[output]) = (ranges[input], true);
        }
    }
    model.remove_unused_operators();
    Ok(())
}
