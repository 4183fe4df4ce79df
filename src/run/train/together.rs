//! What the ranks of a run agree on: that it is one run, and when it stops.

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64;

use crate::diagnostic::Failure;
use crate::layers::OF_MODEL;
use crate::model::Model;
use crate::ranks::Ranks;
use crate::run::events::{Event, Listener};

/// The threads of one rank, if it shares its machine. A launcher may have bound it to fewer cores already.
pub fn fair_threads(ranks: Ranks) -> Option<usize> {
    let [_, neighbours] = ranks.local();
    if neighbours == 1 {
        return None;
    }
    let own = std::thread::available_parallelism().ok()?.get();
    Some(own.min(online_cores() / neighbours).max(1))
}

fn online_cores() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
    system.cpus().len()
}

pub fn require_row_for_each(ranks: Ranks, model: &Model) -> Result<()> {
    let (batch, count) = (model.settings.batch_size, ranks.count());
    if batch < count {
        let message = format!("a batch of {batch} cannot be shared among {count} ranks");
        let error = model.settings.keys.error(OF_MODEL.batch_size, message);
        bail!(error.help("it is the batch of all ranks together; raise it, or start fewer"));
    }
    Ok(())
}

/// Each fact has a name, and a text that must be the same on every rank. All refuse together.
pub fn require_same(ranks: Ranks, facts: &[(&str, String)]) -> Result<()> {
    // 48 bits, which a sum of doubles keeps whole.
    let own = Vec::from_iter(
        facts
            .iter()
            .map(|(_, text)| (xxh3_64(text.as_bytes()) >> 16) as f64),
    );
    let mut of_first = if ranks.index() == 0 {
        own.clone()
    } else {
        vec![0.0; own.len()]
    };
    ranks.sum(&mut of_first)?;
    let mut differs = vec![0.0; facts.len() * ranks.count()];
    for (fact, (own, first)) in own.iter().zip(of_first).enumerate() {
        differs[fact * ranks.count() + ranks.index()] = (*own != first).into();
    }
    ranks.sum(&mut differs)?;
    let line = |((name, _), differs): (&(&str, String), &[f64])| {
        let rank = differs.iter().position(|&it| it > 0.0)?;
        Some(format!("rank {rank} differs from rank 0 in {name}"))
    };
    let lines = Vec::from_iter(
        facts
            .iter()
            .zip(differs.chunks(ranks.count()))
            .filter_map(line),
    );
    ensure!(
        lines.is_empty(),
        "the ranks were not given the same run:\n  {}\nhelp: give every machine the same files and options, and for --resume the same last.safetensors",
        lines.join("\n  ")
    );
    Ok(())
}

/// A signal reaches each rank at another moment. This puts a stop off until a training step has ended,
/// and then stops them all.
pub fn stopping_together(ranks: Ranks, listener: Listener) -> impl FnMut(Event) -> Result<()> {
    let mut wants_to_stop = false;
    move |event| {
        let ends_step = matches!(event, Event::Progress { loss: Some(_), .. });
        match listener(event) {
            Err(error) if !ranks.is_alone() && Failure::is_interruption(&error) => {
                wants_to_stop = true
            }
            heard => heard?,
        }
        ensure!(
            !(ends_step && ranks.any(wants_to_stop)?),
            Failure::Interrupted
        );
        Ok(())
    }
}
