//! Has the driver compile a program's shaders, each once, and binds their pages.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use anyhow::Result;
use wgpu::BufferUsages;

use super::connection::Connection;
use super::memory::{allocate, transfer};
use super::recording::Recording;
use crate::engine::gpu::compile::{Compiled, Loaded};
use crate::engine::gpu::kernels::{FUNCTIONS, TABLE_WORDS};

/// An app that keeps changing its batch size must not keep every shader.
const MOST_KEPT: usize = 1024;

#[derive(Default)]
pub struct Pipelines {
    by_text: HashMap<Arc<str>, wgpu::ComputePipeline>,
    /// By the number of pages.
    layouts: HashMap<usize, wgpu::BindGroupLayout>,
}

impl Pipelines {
    pub fn load<'a>(
        &mut self,
        connection: &Connection,
        program: &'a Compiled,
    ) -> Result<&'a Loaded> {
        if let Some(loaded) = program.loaded.get() {
            return Ok(loaded);
        }
        if self.by_text.len() > MOST_KEPT {
            self.by_text.clear();
        }
        let pipelines = program
            .shaders
            .iter()
            .map(|(text, pages)| self.pipeline(connection, text, *pages));
        let loaded = Loaded {
            pipelines: pipelines.collect::<Result<_>>()?,
            tables: connection.buffer(
                program.tables.len(),
                BufferUsages::UNIFORM | BufferUsages::COPY_DST,
            )?,
            constants: allocate(connection, &program.constants.layout)?,
        };
        connection
            .queue
            .write_buffer(&loaded.tables, 0, bytemuck::cast_slice(&program.tables));
        let mut recording = Recording::new(connection);
        for (start, values) in &program.constants.tensors {
            transfer(
                &mut recording,
                &loaded.constants,
                *start,
                bytemuck::cast_slice(values),
            )?;
        }
        recording.complete()?;
        Ok(program.loaded.get_or_init(|| loaded))
    }

    fn pipeline(
        &mut self,
        connection: &Connection,
        text: &Arc<str>,
        pages: usize,
    ) -> Result<wgpu::ComputePipeline> {
        if let Some(known) = self.by_text.get(text) {
            return Ok(known.clone());
        }
        let device = &connection.device;
        let source = wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(format!("{FUNCTIONS}{text}").into()),
        };
        // Safety: every loop of these shaders counts up to a bound. The counters that wgpu would add keep a
        // driver from unrolling them. Its checks of every index stay.
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        let module = unsafe { device.create_shader_module_trusted(source, checks) };
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(self.layout(device, pages))],
            immediate_size: 0,
        });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        connection.check()?;
        self.by_text.insert(text.clone(), pipeline.clone());
        Ok(pipeline)
    }

    fn layout(&mut self, device: &wgpu::Device, pages: usize) -> &wgpu::BindGroupLayout {
        let entry = |binding: usize| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: match binding {
                    0 => wgpu::BufferBindingType::Uniform,
                    _ => wgpu::BufferBindingType::Storage { read_only: false },
                },
                has_dynamic_offset: binding == 0,
                min_binding_size: None,
            },
            count: None,
        };
        self.layouts.entry(pages).or_insert_with(|| {
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
                label: None,
                entries: &Vec::from_iter((0..=pages).map(entry)),
            })
        })
    }

    /// Each dispatch says where in `tables` its own starts.
    pub fn bind(
        &mut self,
        device: &wgpu::Device,
        tables: &wgpu::Buffer,
        pages: &[&wgpu::Buffer],
    ) -> wgpu::BindGroup {
        let table = wgpu::BufferBinding {
            buffer: tables,
            offset: 0,
            size: NonZeroU64::new(4 * TABLE_WORDS as u64),
        };
        let resources = [wgpu::BindingResource::Buffer(table)]
            .into_iter()
            .chain(pages.iter().map(|page| page.as_entire_binding()));
        let entries = resources
            .zip(0..)
            .map(|(resource, binding)| wgpu::BindGroupEntry { binding, resource });
        device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: self.layout(device, pages.len()),
            entries: &Vec::from_iter(entries),
        })
    }
}
