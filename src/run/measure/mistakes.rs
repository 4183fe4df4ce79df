//! The samples that a model gets most wrong.

use super::metrics::{Target, Task, largest};

#[cfg_attr(not(feature = "reports"), allow(dead_code))]
pub struct Mistake {
    pub sample: usize,
    /// In the terms of the task: a probability, a share of the rows, or an error.
    pub size: f32,
    pub output: Vec<f32>,
}

/// The largest so many, the largest first.
pub struct Mistakes {
    pub worst: Vec<Mistake>,
    most: usize,
}

impl Mistakes {
    pub fn new(most: usize) -> Self {
        Self {
            worst: Vec::new(),
            most,
        }
    }

    /// Takes a batch as `Scorer::add` does.
    pub fn add(&mut self, target: &Target, samples: &[usize], outputs: &[f32], labels: &[f32]) {
        let each = |values: &[f32]| values.len() / samples.len();
        for ((&sample, output), label) in samples
            .iter()
            .zip(outputs.chunks(each(outputs)))
            .zip(labels.chunks(each(labels)))
            .take_while(|_| self.most > 0)
        {
            let size = size(&target.task, output, label);
            let place = self.worst.partition_point(|it| it.size >= size);
            if size > 0.0 && place < self.most {
                self.worst.insert(
                    place,
                    Mistake {
                        sample,
                        size,
                        output: output.to_vec(),
                    },
                );
                self.worst.truncate(self.most);
            }
        }
    }
}

/// 0 for an answer that is right.
fn size(task: &Task, output: &[f32], label: &[f32]) -> f32 {
    let errors = output
        .iter()
        .zip(label)
        .map(|(output, label)| (output - label).abs());
    match task {
        &Task::Classes { width } => {
            let rows = output.len() / width;
            let class = |label: &[f32]| match *label {
                [number] if width > 1 => (number >= 0.0).then_some(number as usize),
                _ => label.iter().any(|&it| it != 0.0).then(|| largest(label)),
            };
            let wrong = output
                .chunks(width)
                .zip(label.chunks(label.len() / rows))
                .filter_map(|(output, label)| {
                    let (labelled, predicted) = (class(label)?, largest(output));
                    (labelled != predicted).then(|| {
                        if rows == 1 {
                            output[predicted] - output[labelled] + f32::EPSILON
                        } else {
                            1.0
                        }
                    })
                });
            wrong.sum::<f32>() / rows as f32
        }
        Task::Binary | Task::MultiLabel { .. } => errors.filter(|&it| it > 0.5).sum(),
        Task::Regression { .. } => errors.sum(),
        Task::Tokens | Task::Anomaly { .. } => 0.0,
    }
}
