//! Finds the machine's GPUs.

use std::sync::LazyLock;

use wgpu::{DeviceType, Features};

use crate::kernels::device::{Adapter, Device};

/// Shaders count words in 32 bits, with a bit to spare.
const MOST_BINDING_BYTES: u64 = 1 << 31;

/// Looked for once, so that a number means one adapter for as long as the process runs.
pub(crate) fn all() -> &'static [(Adapter, wgpu::Adapter)] {
    static ALL: LazyLock<Vec<(Adapter, wgpu::Adapter)>> = LazyLock::new(find);
    &ALL
}

fn find() -> Vec<(Adapter, wgpu::Adapter)> {
    let mut settings = wgpu::InstanceDescriptor::new_without_display_handle();
    settings.flags = wgpu::InstanceFlags::empty();
    // Past its budget a driver may page memory out, which is slower than the CPU, and not fail.
    settings.memory_budget_thresholds.for_resource_creation = Some(97);
    let instance = wgpu::Instance::new(settings.with_env());
    let mut found = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY));
    found.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu | DeviceType::Other => 2,
        DeviceType::Cpu => 3,
    });
    found.into_iter().enumerate().map(|(number, raw)| (describe(number, &raw), raw)).collect()
}

fn describe(number: usize, raw: &wgpu::Adapter) -> Adapter {
    let (info, limits, features) = (raw.get_info(), raw.limits(), raw.features());
    let is_built_in = matches!(info.device_type, DeviceType::IntegratedGpu | DeviceType::Cpu);
    let binding_bytes = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
    Adapter {
        device: Device::Gpu(Some(number)),
        name: info.name,
        api: info.backend.to_string(),
        driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
        emulated: info.device_type == DeviceType::Cpu,
        shares_memory: is_built_in && features.contains(Features::MAPPABLE_PRIMARY_BUFFERS),
        binding_bytes: binding_bytes.min(MOST_BINDING_BYTES) as usize / 16 * 16,
        has_timestamps: features.contains(Features::TIMESTAMP_QUERY),
    }
}
