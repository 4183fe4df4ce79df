//! The file's tensors as nodes.

use anyhow::{Context, Result, ensure};

use super::Importer;
use crate::formats::tflite::format::Operator;
use crate::ir::Id;

impl Importer<'_> {
    pub fn shape(&self, x: Id) -> Vec<usize> {
        self.builder.shape(x).to_vec()
    }

    pub fn value(&mut self, index: usize) -> Result<Id> {
        if let Some(value) = self.values[index] {
            return Ok(value);
        }
        let tensor = &self.model.tensors[index];
        let name = &tensor.name;
        ensure!(
            tensor.is_constant(),
            "the tensor `{name}` is read before it is set"
        );
        self.charge(tensor.size())?;
        let value = self.builder.constant(tensor.floats()?, &tensor.shape)?;
        Ok(*self.values[index].insert(value))
    }

    fn charge(&mut self, values: usize) -> Result<()> {
        let left = self.constants_left.checked_sub(values);
        self.constants_left = left.context("its constants are far larger than the file")?;
        Ok(())
    }

    /// The builder computes an operator of constants at once, up to the size of its operands.
    pub fn charge_for_folding(&mut self, operator: &Operator) -> Result<()> {
        let mut size = 0usize;
        for tensor in operator.operands() {
            let id = self.value(tensor)?;
            let Some(values) = self.builder.graph().constant(id) else {
                return Ok(());
            };
            size = size.saturating_add(values.len());
        }
        self.charge(size)
    }

    pub fn operand(&mut self, operator: &Operator, position: usize) -> Result<Id> {
        let tensor = operator.input(position);
        self.value(tensor.with_context(|| format!("its input {position} is missing"))?)
    }

    pub fn operands(&mut self, operator: &Operator) -> Result<Vec<Id>> {
        (0..operator.inputs.len())
            .map(|position| self.operand(operator, position))
            .collect()
    }

    /// An operand that must be known before the model runs, such as a shape or an axis.
    pub fn integers(&mut self, operator: &Operator, position: usize) -> Result<Vec<i64>> {
        let operand = self.operand(operator, position)?;
        let values = self.builder.graph().constant(operand);
        let values = values.with_context(|| format!("its input {position} is not a constant"))?;
        Ok(values.iter().map(|&value| (value as i32).into()).collect())
    }

    pub fn sizes(&mut self, operator: &Operator, position: usize) -> Result<Vec<usize>> {
        let sizes = self.integers(operator, position)?.into_iter();
        let sizes = sizes.map(usize::try_from).collect::<Result<_, _>>();
        sizes.ok().context("a size is negative")
    }
}
