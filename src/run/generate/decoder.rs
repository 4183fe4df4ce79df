//! A language model that takes tokens in turn, and keeps the keys and values of those that it has had.

use anyhow::Result;

use crate::engine::{Compiler, Inference, Options};
use crate::learner::Learner;
use crate::model::Model;

/// A prompt goes through in pieces of so many tokens, which bounds its memory.
const PIECE: usize = 128;
/// Every step reads all of the cache's room, and more room is another program. So it grows by this, or a quarter.
const LEAST_ROOM: usize = 128;

pub struct Decoder<'a> {
    model: &'a Model,
    options: Options,
    /// The latest, with its new tokens and its room for all.
    program: Option<([usize; 2], Inference)>,
    /// For each input after the ids and the positions, a row for each token so far.
    cache: Vec<Vec<f32>>,
    taken: usize,
}

fn room_for(tokens: usize) -> usize {
    tokens.next_multiple_of((tokens.next_power_of_two() / 8).max(LEAST_ROOM))
}

impl<'a> Decoder<'a> {
    /// Refuses if the memory has no room for so many tokens of a prompt, and in all.
    pub fn new(
        engine: &dyn Compiler,
        model: &'a Model,
        [prompt, most]: [usize; 2],
        mut options: Options,
    ) -> Result<Self> {
        let largest = model.lower_generating(prompt.min(PIECE), room_for(most))?;
        let cached = largest.inputs().into_iter().skip(2);
        options.reserved_bytes += cached.map(|id| 4 * largest[id].size() as u64).sum::<u64>();
        Inference::compile(engine, &largest, &model.weights, &options)?
            .demand
            .check(&options)?;
        Ok(Self {
            model,
            options,
            program: None,
            cache: vec![Vec::new(); largest.outputs.len() - 1],
            taken: 0,
        })
    }

    /// Gives the logits of the token after these.
    pub fn take(&mut self, learner: &mut Learner, ids: &[u32]) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for piece in ids.chunks(PIECE) {
            let sizes @ [tokens, room] = [piece.len(), room_for(self.taken + piece.len())];
            let last = self.program.take().filter(|(other, _)| *other == sizes);
            let (is_again, program) = match last {
                Some((_, program)) => (true, program),
                None => {
                    let graph = self.model.lower_generating(tokens, room)?;
                    let specs = &self.model.weights;
                    (
                        false,
                        Inference::compile(&*learner.engine, &graph, specs, &self.options)?,
                    )
                }
            };
            let readings = learner.infer(&program, &|_, slots| {
                for (place, &id) in piece.iter().enumerate() {
                    (slots[0][place], slots[1][place]) = (id as f32, (self.taken + place) as f32);
                }
                for (index, (slot, rows)) in slots[2..].iter_mut().zip(&self.cache).enumerate() {
                    if !(is_again && program.program.hands_on(1 + index, 2 + index)) {
                        let (filled, empty) = slot.split_at_mut(rows.len());
                        filled.copy_from_slice(rows);
                        empty.fill(0.0);
                    }
                }
                Ok(())
            })?;
            for (rows, all) in self.cache.iter_mut().zip(&readings.outputs[1..]) {
                rows.extend_from_slice(&all[rows.len()..][..all.len() / room * tokens]);
            }
            logits = readings.outputs[0].to_vec();
            (self.program, self.taken) = (Some((sizes, program)), self.taken + tokens);
        }
        Ok(logits)
    }
}
