//! What TFLite Micro needs to run a model: its ops, an arena, and the model as a C array.

mod arena;
mod c_text;
mod front_end;
mod header;
mod kernels;
mod mel;
mod scratch;

use serde_json::{Value, json};

use super::format::Model;

pub use header::{Beside, example, write_header};
pub(super) use kernels::{MOST_JOINED, MOST_REDUCED_AXES};
pub use mel::Mel;

/// Whether Micro runs a model, and in how much memory.
pub struct Needs {
    /// Why it cannot; none if it can.
    pub obstacles: Vec<String>,
    /// What only the releases from before September 2024 lack or get wrong.
    pub older_obstacles: Vec<String>,
    /// Enough for the reference kernels, CMSIS-NN's and ESP-NN's. `None` if there is an obstacle.
    pub arena_bytes: Option<usize>,
    pub arena_bytes_without_esp_nn: Option<usize>,
}

impl Needs {
    pub fn of(model: &Model) -> Self {
        let [obstacles, older_obstacles] = kernels::obstacles(model);
        let arena = |esp_nn| obstacles.is_empty().then(|| arena::bytes(model, esp_nn));
        let (with, without) = (arena(true), arena(false));
        Self {
            // A greedy plan can come out smaller for larger buffers.
            arena_bytes: with.max(without),
            arena_bytes_without_esp_nn: without,
            obstacles,
            older_obstacles,
        }
    }

    /// The flash of a file of so many bytes and the RAM of its arena, each with any front end's. Micro's own code
    /// and ESP-NN's scratch are not counted.
    pub fn footprint(&self, bytes: usize, beside: &Beside) -> Option<[usize; 2]> {
        let [flash, ram] = beside.front_end.as_ref().map_or([0; 2], Mel::footprint);
        Some([bytes + flash, self.arena_bytes_without_esp_nn? + ram])
    }

    /// Adds its keys to a JSON report.
    pub fn add_to(&self, report: &mut Value) {
        report["micro_obstacles"] = json!(self.obstacles);
        report["older_micro_obstacles"] = json!(self.older_obstacles);
        report["arena_bytes"] = json!(self.arena_bytes);
        report["arena_bytes_without_esp_nn"] = json!(self.arena_bytes_without_esp_nn);
    }

    /// Which releases cannot run the model and why, if there are any.
    pub fn warning(&self) -> Option<String> {
        let (releases, reasons) = match (&*self.obstacles, &*self.older_obstacles) {
            ([], []) => return None,
            ([], reasons) => (" from before September 2024", reasons),
            (reasons, _) => ("", reasons),
        };
        let reasons = reasons.join("; ");
        Some(format!(
            "TFLite Micro{releases} cannot run this file: {reasons}"
        ))
    }

    pub fn arena_in_words(&self) -> Option<String> {
        let (all, plain) = (self.arena_bytes?, self.arena_bytes_without_esp_nn?);
        let less = (plain < all).then(|| format!(" ({plain} without ESP-NN's kernels)"));
        let less = less.unwrap_or_default();
        Some(format!("an arena of {all} bytes is enough{less}"))
    }
}
