//! The heaps that all programs share, and the device's copy of the weights.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result};
use wgpu::BufferUsages;

use super::connection::Connection;
use super::recording::{Download, Recording};
use crate::engine::gpu::compile::Compiled;
use crate::engine::gpu::heaps::{Contents, Heap, Layout, status};
use crate::engine::gpu::tuning::TRANSFER_BYTES;
use crate::ir::{ParamRef, Part};
use crate::weights::{Role, Store, Values};

#[derive(Default)]
pub struct Memory {
    pub heaps: BTreeMap<Heap, Vec<wgpu::Buffer>>,
    stored: BTreeMap<Heap, Arc<Contents>>,
    /// Whether training has changed the weights since the store had them.
    pub is_ahead: bool,
}

/// wgpu fills them with zeros.
pub fn allocate(connection: &Connection, layout: &Layout) -> Result<Vec<wgpu::Buffer>> {
    let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
    layout
        .0
        .iter()
        .map(|&words| connection.buffer(words, usage))
        .collect()
}

/// Writes a tensor of any size, and waits whenever enough is on its way.
pub fn transfer(
    recording: &mut Recording,
    pages: &[wgpu::Buffer],
    start: usize,
    bytes: &[u8],
) -> Result<()> {
    for (index, piece) in bytes.chunks(TRANSFER_BYTES).enumerate() {
        recording.upload(pages, start + index * TRANSFER_BYTES / 4, piece)?;
        if recording.traffic.bytes_uploaded >= TRANSFER_BYTES as u64 {
            recording.complete()?;
            recording.traffic.bytes_uploaded = 0;
        }
    }
    Ok(())
}

impl Memory {
    /// Makes the heaps that the program needs and that are not there yet.
    pub fn prepare(
        &mut self,
        connection: &Connection,
        program: &Compiled,
        store: &Store,
    ) -> Result<()> {
        for (heap, layout) in [
            (
                Heap::Status,
                &Layout::of(status::SIZE, connection.limits.page),
            ),
            (Heap::Arena, &program.arena),
        ] {
            let pages = self.heaps.entry(heap).or_default();
            let has_room = |(index, &words): (usize, &usize)| {
                pages
                    .get(index)
                    .is_some_and(|page| page.size() >= 4 * words as u64)
            };
            if !layout.0.iter().enumerate().all(has_room) {
                // The old pages are freed once the device has done with them.
                pages.clear();
                Recording::new(connection).complete()?;
                *pages = allocate(connection, layout)?;
            }
        }
        for (&heap, contents) in &program.stored {
            if !self.stored.contains_key(&heap) {
                self.heaps
                    .insert(heap, filled(connection, contents, store)?);
                self.stored.insert(heap, contents.clone());
            }
        }
        Ok(())
    }

    /// Brings the store up to date.
    pub fn fetch(&mut self, connection: &Connection, store: &mut Store) -> Result<()> {
        if !self.is_ahead {
            return Ok(());
        }
        let (mut recording, mut awaited) = (Recording::new(connection), Vec::new());
        let mut tensors = changing_tensors(store);
        for (heap, contents) in &self.stored {
            for (param, words) in &contents.tensors {
                let values = tensors.remove(param).unwrap_or_default();
                for (index, piece) in values.chunks_mut(TRANSFER_BYTES / 4).enumerate() {
                    let start = words.start + index * TRANSFER_BYTES / 4;
                    let download =
                        recording.download(&self.heaps[heap], start..start + piece.len())?;
                    awaited.push((download, piece));
                    if recording.traffic.bytes_read_back >= TRANSFER_BYTES as u64 {
                        receive(&mut recording, &mut awaited)?;
                    }
                }
            }
        }
        receive(&mut recording, &mut awaited)?;
        self.is_ahead = false;
        Ok(())
    }

    /// The next program takes its weights from the store again.
    pub fn forget(&mut self) {
        self.heaps.retain(|heap, _| *heap == Heap::Arena);
        (self.stored, self.is_ahead) = Default::default();
    }
}

fn changing_tensors(store: &mut Store) -> HashMap<ParamRef, &mut [f32]> {
    let mut tensors = HashMap::new();
    for (weight, it) in store.weights.iter_mut().enumerate() {
        if !it.spec.trainable && it.spec.role != Role::Statistic {
            continue;
        }
        if let Values::Float(values) = &mut it.values {
            tensors.insert(
                ParamRef {
                    weight,
                    part: Part::Values,
                },
                &mut values[..],
            );
        }
        for (slot, state) in it.state.iter_mut().enumerate() {
            tensors.insert(
                ParamRef {
                    weight,
                    part: Part::State(slot),
                },
                &mut state[..],
            );
        }
    }
    tensors
}

/// One wait serves many small tensors.
fn receive(recording: &mut Recording, awaited: &mut Vec<(Download, &mut [f32])>) -> Result<()> {
    recording.complete()?;
    recording.traffic.bytes_read_back = 0;
    for (download, piece) in awaited.drain(..) {
        piece.copy_from_slice(&download.read()?);
    }
    Ok(())
}

fn filled(
    connection: &Connection,
    contents: &Contents,
    store: &Store,
) -> Result<Vec<wgpu::Buffer>> {
    let (pages, mut recording) = (
        allocate(connection, &contents.layout)?,
        Recording::new(connection),
    );
    for (param, words) in &contents.tensors {
        let weight = store
            .weights
            .get(param.weight)
            .context("internal error: the weights are not loaded")?;
        let (head, bytes) = match (param.part, &weight.values) {
            (Part::Values, Values::Float(values)) => (Vec::new(), bytemuck::cast_slice(values)),
            (Part::Values, Values::Encoded(encoded)) => encoded.words(),
            (Part::State(slot), _) if slot < weight.state.len() => {
                (Vec::new(), bytemuck::cast_slice(&weight.state[slot]))
            }
            _ => continue,
        };
        transfer(
            &mut recording,
            &pages,
            words.start,
            bytemuck::cast_slice(&head),
        )?;
        transfer(&mut recording, &pages, words.start + head.len(), bytes)?;
    }
    recording.complete().map(|()| pages)
}
