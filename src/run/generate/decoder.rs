//! A language model that takes tokens in turn, and keeps the keys and values of those that it has had.

use anyhow::Result;

use crate::engine::{Compiler, Inference, Options};
use crate::learner::Learner;
use crate::model::Model;

/// A prompt goes through in pieces of so many tokens, which bounds its memory.
const PIECE: usize = 128;
/// The cache doubles from here, since every step reads all of its room.
const LEAST_ROOM: usize = 64;

pub struct Decoder<'a> {
    model: &'a Model,
    options: Options,
    /// The latest, with its new tokens and its room for earlier ones.
    program: Option<([usize; 2], Inference)>,
    /// For each input after the ids and the positions, a row for each token so far.
    cache: Vec<Vec<f32>>,
    taken: usize,
}

fn room_for(tokens: usize) -> usize {
    tokens.next_power_of_two().max(LEAST_ROOM)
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
            let sizes @ [tokens, past] = [piece.len(), room_for(self.taken)];
            let program = match self.program.take().filter(|(other, _)| *other == sizes) {
                Some((_, program)) => program,
                None => Inference::compile(
                    &*learner.engine,
                    &self.model.lower_generating(tokens, past)?,
                    &self.model.weights,
                    &self.options,
                )?,
            };
            let readings = learner.infer(&program, &|_, slots| {
                for (place, &id) in piece.iter().enumerate() {
                    (slots[0][place], slots[1][place]) = (id as f32, (self.taken + place) as f32);
                }
                for (slot, rows) in slots[2..].iter_mut().zip(&self.cache) {
                    let (filled, empty) = slot.split_at_mut(rows.len());
                    filled.copy_from_slice(rows);
                    empty.fill(0.0);
                }
                Ok(())
            })?;
            for (rows, new) in self.cache.iter_mut().zip(&readings.outputs[1..]) {
                rows.extend_from_slice(new);
            }
            logits = readings.outputs[0].to_vec();
            (self.program, self.taken) = (Some((sizes, program)), self.taken + tokens);
        }
        Ok(logits)
    }
}
