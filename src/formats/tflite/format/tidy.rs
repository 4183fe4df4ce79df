//! The last steps before a model is written: nothing unused, nothing twice, and unique names.

use std::collections::{HashMap, HashSet};

use super::{Model, Tensor};

impl Model {
    pub fn remove_unused_operators(&mut self) {
        let mut needed = self.operators_for(&self.output_tensors()).into_iter();
        self.operators.retain(|_| needed.next() == Some(true));
    }

    pub fn tidy(&mut self) {
        self.remove_unused_operators();
        self.hoist_out_of_loops();
        self.renumber_tensors();
        self.name_tensors();
    }

    /// Keeps the tensors in use, in order of first use, and equal constants once.
    pub(super) fn renumber_tensors(&mut self) {
        let old = std::mem::take(&mut self.tensors);
        let mut numbers = vec![None; old.len()];
        let mut constants = HashMap::new();
        let operands = self.operators.iter_mut().flat_map(|operator| {
            let inputs = operator.inputs.iter_mut().flatten();
            inputs.chain(&mut operator.outputs)
        });
        let inputs = self.inputs.iter_mut().map(|input| &mut input.tensor);
        let outputs = self.outputs.iter_mut().map(|output| &mut output.tensor);
        for index in inputs.chain(operands).chain(outputs) {
            let tensor = &old[*index];
            let mut keep = || {
                self.tensors.push(tensor.clone());
                self.tensors.len() - 1
            };
            *index = *numbers[*index].get_or_insert_with(|| match tensor.is_constant() {
                true => *constants.entry(identity(tensor)).or_insert_with(keep),
                false => keep(),
            });
        }
    }

    /// Tensors come named after their layers. Inputs and outputs take their signature's names; of
    /// the others, a layer's last tensor keeps its name, so that a backbone can be cut there.
    fn name_tensors(&mut self) {
        let mut taken = HashSet::new();
        let mut repeats: HashMap<String, usize> = HashMap::new();
        let mut named = vec![false; self.tensors.len()];
        let ends = self.inputs.iter().chain(&self.outputs);
        let ends = ends.map(|end| (end.tensor, Some(&end.name)));
        let others = (0..self.tensors.len()).rev().map(|index| (index, None));
        for (index, given) in ends.chain(others) {
            if std::mem::replace(&mut named[index], true) {
                continue;
            }
            let name = &mut self.tensors[index].name;
            let stem = given.unwrap_or(name).clone();
            name.clone_from(&stem);
            while !taken.insert(name.clone()) {
                let count = repeats.entry(stem.clone()).or_default();
                *count += 1;
                *name = format!("{stem}:{count}");
            }
        }
    }
}

/// Everything that makes two constants the same.
fn identity(tensor: &Tensor) -> impl std::hash::Hash + Eq {
    let quantization = tensor.quantization.as_ref().map(|quantization| {
        let scales: &[u32] = bytemuck::cast_slice(&quantization.scales);
        (scales, &quantization.zero_points, quantization.axis)
    });
    (tensor.kind, &tensor.shape, quantization, &tensor.data)
}
