//! The commands of one submission, and the way of values to the device and back.

use std::ops::Range;

use anyhow::{Context, Result};
use wgpu::BufferUsages;

use super::connection::{Connection, Submission};
use crate::engine::gpu::heaps::pieces;
use crate::engine::interface::Traffic;

pub struct Recording<'a> {
    pub connection: &'a Connection,
    pub encoder: wgpu::CommandEncoder,
    pub traffic: Traffic,
    /// They can be mapped only once the commands that fill them are submitted.
    unmapped: Vec<wgpu::Buffer>,
}

/// Words on their way to the host.
pub struct Download(Vec<wgpu::Buffer>);

fn bytes(words: usize) -> u64 {
    4 * words as u64
}

impl<'a> Recording<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            encoder: connection
                .device
                .create_command_encoder(&Default::default()),
            traffic: Traffic::default(),
            unmapped: Vec::new(),
        }
    }

    /// Writes a heap from the word `start` on. The values are copied at once, while the device may be busy.
    pub fn upload(
        &mut self,
        pages: &[wgpu::Buffer],
        start: usize,
        mut values: &[u8],
    ) -> Result<()> {
        self.traffic.bytes_uploaded += values.len() as u64;
        for (page, words) in pieces(
            start..start + values.len().div_ceil(4),
            self.connection.limits.page,
        ) {
            let staging = self.connection.buffer(
                words.len(),
                BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
            )?;
            let own;
            (own, values) = values.split_at(values.len().min(4 * words.len()));
            staging
                .get_mapped_range_mut(..)?
                .slice(..own.len())
                .copy_from_slice(own);
            staging.unmap();
            self.encoder.copy_buffer_to_buffer(
                &staging,
                0,
                &pages[page],
                bytes(words.start),
                bytes(words.len()),
            );
        }
        Ok(())
    }

    pub fn download(&mut self, pages: &[wgpu::Buffer], words: Range<usize>) -> Result<Download> {
        self.traffic.bytes_read_back += bytes(words.len());
        let each = pieces(words, self.connection.limits.page)
            .map(|(page, words)| self.copy_out(&pages[page], words));
        Ok(Download(each.collect::<Result<_>>()?))
    }

    /// Of what only a profile needs, and so no part of the traffic.
    pub fn download_times(&mut self, times: &wgpu::QuerySet, count: u32) -> Result<Download> {
        let words = 2 * count as usize;
        let resolved = self
            .connection
            .buffer(words, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        self.encoder
            .resolve_query_set(times, 0..count, &resolved, 0);
        Ok(Download(vec![self.copy_out(&resolved, 0..words)?]))
    }

    fn copy_out(&mut self, from: &wgpu::Buffer, words: Range<usize>) -> Result<wgpu::Buffer> {
        let staging = self
            .connection
            .buffer(words.len(), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        self.encoder.copy_buffer_to_buffer(
            from,
            bytes(words.start),
            &staging,
            0,
            bytes(words.len()),
        );
        self.unmapped.push(staging.clone());
        Ok(staging)
    }

    /// Submits what has been recorded, and goes on recording.
    pub fn submit(&mut self) -> Result<Submission> {
        let next = self
            .connection
            .device
            .create_command_encoder(&Default::default());
        let submission = self
            .connection
            .submit(std::mem::replace(&mut self.encoder, next))?;
        self.traffic.submissions += 1;
        // A failure shows when the buffer is read.
        self.unmapped
            .drain(..)
            .for_each(|buffer| buffer.map_async(wgpu::MapMode::Read, .., drop));
        Ok(submission)
    }

    /// The same, and waits until it has run.
    pub fn complete(&mut self) -> Result<()> {
        let submission = self.submit()?;
        self.connection.wait(submission)
    }
}

impl Download {
    /// Its submission has been waited for.
    pub fn read<T: bytemuck::Pod>(self) -> Result<Vec<T>> {
        let bytes: u64 = self.0.iter().map(wgpu::Buffer::size).sum();
        let mut values = vec![T::zeroed(); bytes as usize / size_of::<T>()];
        let mut rest: &mut [u8] = bytemuck::cast_slice_mut(&mut values);
        for buffer in self.0 {
            let (mapped, own) = (
                buffer
                    .get_mapped_range(..)
                    .context("cannot read from the GPU")?,
                std::mem::take(&mut rest),
            );
            let (own, later) = own.split_at_mut(mapped.len());
            own.copy_from_slice(&mapped);
            rest = later;
        }
        Ok(values)
    }
}
