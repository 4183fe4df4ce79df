//! Programs as text.

use std::fmt::{self, Display, Formatter};

use super::steps::{Program, Storage, Work};
use super::view::View;

impl Display for View {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Self {
            buffer,
            offset,
            shape,
            strides,
        } = self;
        write!(f, "b{buffer}+{offset}{shape:?}")?;
        match self.is_contiguous() {
            true => Ok(()),
            false => write!(f, "by{strides:?}"),
        }
    }
}

impl<K: Work> Program<K> {
    /// A line for each step: what it writes, its kernel, and what it reads.
    pub fn list_steps(&mut self, layers: &[String]) -> Vec<String> {
        let mut lines = Vec::new();
        for step in &mut self.steps {
            let (name, views) = (step.kernel.name(), step.kernel.views());
            let [written, read] = [true, false].map(|writes| {
                let views = views.iter().filter(|(_, access)| access.writes == writes);
                Vec::from_iter(views.map(|(view, _)| view.to_string())).join(", ")
            });
            lines.push(format!(
                "{written} = {name} ({read})  # {}",
                layers[step.layer]
            ));
            let inner = step.kernel.body().map(|body| body.list_steps(layers));
            lines.extend(
                inner
                    .into_iter()
                    .flatten()
                    .map(|line| format!("    {line}")),
            );
        }
        lines
    }

    /// A line for each buffer that is used: where it lies, and which steps need it.
    pub fn list_buffers(&mut self) -> Vec<String> {
        let lifetimes = self.lifetimes().into_iter().enumerate();
        let line = |(index, lifetime): (usize, Option<[usize; 2]>)| {
            let ([first, last], buffer) = (lifetime?, &self.buffers[index]);
            let place = match &buffer.storage {
                Storage::Arena { offset } => format!("arena at {offset}"),
                Storage::Param(param) => format!("weight {param}"),
                Storage::Encoded(weight) => format!("encoded weight {weight}"),
                Storage::Const(_) => "constant".to_owned(),
                Storage::Outside => "outside".to_owned(),
            };
            Some(format!(
                "b{index} = {} values, {place}, steps {first} to {last}",
                buffer.size
            ))
        };
        lifetimes.filter_map(line).collect()
    }
}
