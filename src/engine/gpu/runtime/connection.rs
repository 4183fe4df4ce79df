//! An open device, and its failures as errors. Left to itself, wgpu would panic at each.

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Result, bail, ensure};

use super::adapters::{Description, adapters};
use crate::diagnostic::Failure;
use crate::engine::gpu::limits::Limits;
use crate::engine::gpu::tuning::{BLOCK_BYTES, DRIVER_BYTES};
use crate::engine::machine::resident_bytes;

const NO_GPU: &str = "no GPU was found: there is no Vulkan or Metal driver, or it has no device\n\
    help: install the driver of your GPU (on Linux, also libvulkan.so.1), or use --engine cpu";

#[derive(Clone)]
pub struct Connection {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: Limits,
    /// The first since the last `check`.
    error: Arc<Mutex<Option<Failure>>>,
    loss: Arc<OnceLock<String>>,
}

/// The place of a submission among all.
#[derive(Clone, Copy)]
pub struct Submission(u64);

impl Connection {
    pub fn open(number: Option<usize>, turn: usize) -> Result<(Self, Description)> {
        let (before, adapters) = (resident_bytes(), adapters());
        let Some((_, best)) = adapters.first() else {
            bail!(Failure::Device(NO_GPU.to_owned()));
        };
        let number = number.unwrap_or(
            turn % adapters
                .iter()
                .filter(|(_, it)| it.kind == best.kind)
                .count(),
        );
        let Some((adapter, description)) = adapters.get(number) else {
            bail!(Failure::Device(format!(
                "there is no device {number}: this machine has {}, counted from 0\nhelp: `trainer devices` lists them",
                adapters.len()
            )));
        };
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: adapter.features()
                & (wgpu::Features::SUBGROUP | wgpu::Features::TIMESTAMP_QUERY),
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let (device, queue) = pollster::block_on(request).map_err(|cause| {
            Failure::Device(format!("cannot open the GPU {}: {cause}", description.name))
        })?;
        let mut limits = Limits::new(&device.limits(), adapter.get_info().device_type);
        limits.has_subgroups = description.subgroups;
        // Rounded, so that a plan within a memory limit repeats.
        limits.driver_bytes += resident_bytes()
            .saturating_sub(before + DRIVER_BYTES)
            .next_multiple_of(BLOCK_BYTES);
        let connection = Self {
            device,
            queue,
            limits,
            error: Arc::default(),
            loss: Arc::default(),
        };
        let (error, loss) = (connection.error.clone(), connection.loss.clone());
        connection
            .device
            .on_uncaptured_error(Arc::new(move |cause| {
                error
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .get_or_insert(failure(cause));
            }));
        connection
            .device
            .set_device_lost_callback(move |_, cause| drop(loss.set(cause)));
        Ok((connection, description.clone()))
    }

    /// Most of wgpu's calls report a failure only through this.
    pub fn check(&self) -> Result<()> {
        let error = self
            .error
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        match (self.loss.get(), error) {
            (Some(cause), _) => bail!(lost(cause)),
            (None, Some(failure)) => bail!(failure),
            (None, None) => Ok(()),
        }
    }

    /// It may be used at once if `usage` lets the host write it.
    pub fn buffer(&self, words: usize, usage: wgpu::BufferUsages) -> Result<wgpu::Buffer> {
        // Lavapipe reports success where the process has no address space left, and then crashes.
        let has_room = || memmap2::MmapMut::map_anon(4 * words + BLOCK_BYTES as usize).is_ok();
        ensure!(!self.limits.is_software || has_room(), out_of_memory());
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 4 * words as u64,
            usage,
            mapped_at_creation: usage.contains(wgpu::BufferUsages::MAP_WRITE),
        });
        self.check().map(|()| buffer)
    }

    /// This and `wait` go below wgpu's own functions, since those panic if the device is lost while it is awaited.
    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<Submission> {
        let (commands, queue) = (encoder.finish(), self.queue.as_core());
        let index = queue
            .zip(commands.as_core())
            .and_then(|(queue, commands)| queue.submit(&[commands]));
        self.check()?;
        Ok(Submission(
            index.ok_or_else(|| lost("it takes no more work"))?,
        ))
    }

    pub fn wait(&self, submission: Submission) -> Result<()> {
        let until = wgpu::wgt::PollType::Wait {
            submission_index: Some(submission.0),
            timeout: None,
        };
        let waited = self.device.as_core().map(|device| device.poll(until));
        self.check()?;
        waited
            .transpose()
            .map_err(|cause| lost(&cause.to_string()))?;
        Ok(())
    }
}

fn lost(cause: &str) -> Failure {
    let cause = if cause.is_empty() {
        String::new()
    } else {
        format!(" ({cause})")
    };
    Failure::Device(format!(
        "the GPU was lost{cause}; a system resets one that is busy for too long\nhelp: use a smaller batch, or --engine cpu"
    ))
}

fn failure(error: wgpu::Error) -> Failure {
    match error {
        wgpu::Error::OutOfMemory { .. } => out_of_memory(),
        other => Failure::Device(format!(
            "the GPU refused its work: {}\nhelp: update its driver, or use --engine cpu",
            other.to_string().trim()
        )),
    }
}

fn out_of_memory() -> Failure {
    Failure::Memory("the GPU has run out of memory\nhelp: give a --memory-limit that it can meet, use a smaller batch, or --engine cpu".to_owned())
}
