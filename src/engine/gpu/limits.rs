//! What compiling must know of a device.

use super::tuning::{BUSY_THREADS, COMPILER_BYTES, DRIVER_BYTES};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The words of one binding: a power of two.
    pub page: usize,
    /// The pages that one shader can reach.
    pub bindings: usize,
    pub groups_per_axis: usize,
    /// Of one workgroup.
    pub threads: usize,
    pub busy_threads: usize,
    pub has_subgroups: bool,
    /// It runs on the processor, in its memory.
    pub is_software: bool,
    /// The memory that the driver itself takes.
    pub driver_bytes: u64,
}

impl Limits {
    pub fn new(limits: &wgpu::Limits, kind: wgpu::DeviceType) -> Self {
        // A view's pages together must stay within reach of a 32-bit index.
        const MOST_PAGE_BYTES: u64 = 1 << 30;
        let bytes = limits
            .max_storage_buffer_binding_size
            .min(limits.max_buffer_size)
            .min(MOST_PAGE_BYTES);
        let [discrete, integrated, software] = BUSY_THREADS;
        Self {
            page: 1 << (bytes / 4).ilog2(),
            // Metal counts the table, and one of wgpu's own, among its 31 buffers.
            bindings: limits.max_storage_buffers_per_shader_stage.min(24) as usize,
            groups_per_axis: limits.max_compute_workgroups_per_dimension as usize,
            threads: limits
                .max_compute_invocations_per_workgroup
                .min(limits.max_compute_workgroup_size_x) as usize,
            busy_threads: match kind {
                wgpu::DeviceType::DiscreteGpu | wgpu::DeviceType::VirtualGpu => discrete,
                wgpu::DeviceType::Cpu => software,
                _ => integrated,
            },
            has_subgroups: false,
            is_software: kind == wgpu::DeviceType::Cpu,
            driver_bytes: DRIVER_BYTES + COMPILER_BYTES,
        }
    }
}

/// Those that wgpu expects of any device.
impl Default for Limits {
    fn default() -> Self {
        Self::new(&wgpu::Limits::default(), wgpu::DeviceType::IntegratedGpu)
    }
}
