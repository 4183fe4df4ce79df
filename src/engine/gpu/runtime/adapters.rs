//! The GPUs of this machine. Asking for them is what loads their drivers.

use serde::Serialize;
use wgpu::DeviceType;

#[derive(Clone, Serialize)]
pub struct Description {
    pub name: String,
    pub kind: &'static str,
    pub api: &'static str,
    pub driver: String,
    pub binding_bytes: u64,
    pub subgroups: bool,
}

/// The best first.
const KINDS: [(DeviceType, &str); 5] = [
    (DeviceType::DiscreteGpu, "discrete"),
    (DeviceType::IntegratedGpu, "integrated"),
    (DeviceType::VirtualGpu, "virtual"),
    (DeviceType::Other, "other"),
    (DeviceType::Cpu, "software"),
];

impl Description {
    pub fn is_software(&self) -> bool {
        self.kind == "software"
    }
}

pub fn adapters() -> Vec<(wgpu::Adapter, Description)> {
    let backends = wgpu::Backends::VULKAN | wgpu::Backends::METAL;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let (all, mut listed) = (
        pollster::block_on(instance.enumerate_adapters(backends)),
        Vec::new(),
    );
    for (device_type, kind) in KINDS {
        for adapter in all
            .iter()
            .filter(|it| it.get_info().device_type == device_type)
        {
            let info = adapter.get_info();
            let description = Description {
                name: info.name,
                kind,
                api: if info.backend == wgpu::Backend::Metal {
                    "Metal"
                } else {
                    "Vulkan"
                },
                driver: format!("{} {}", info.driver, info.driver_info)
                    .trim()
                    .to_owned(),
                binding_bytes: adapter.limits().max_storage_buffer_binding_size,
                subgroups: adapter.features().contains(wgpu::Features::SUBGROUP),
            };
            listed.push((adapter.clone(), description));
        }
    }
    listed
}

pub fn descriptions() -> Vec<Description> {
    adapters()
        .into_iter()
        .map(|(_, description)| description)
        .collect()
}
