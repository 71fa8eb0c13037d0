//! An open device: its memory, its compiled kernels, and whatever has gone wrong on it.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use itertools::Itertools;
use tokscope_base::{Error, Result};
use wgpu::{BindGroup, BufferUsages, ComputePipeline, ErrorFilter, Features};

use super::adapters;
use super::queue::Encoded;
use super::shaders::Shaders;
use super::source::Source;
use crate::kernels::device::Adapter;

pub(crate) const MIB: usize = 1 << 20;
/// Writes are staged in pieces of this size. A card may show the CPU only 256 MiB of its memory.
pub(crate) const PART_BYTES: usize = 16 * MIB;
/// The operations that one kernel can run in turn.
pub(crate) const MOST_FUSED: usize = 15;
/// The bytes from one `Stage` to the next, which suit every device.
const STAGE_BYTES: usize = 256;

/// How long a device may take over one submission. Software needs minutes for a large model.
const TIMEOUT: Duration = Duration::from_secs(120);
const EMULATED_TIMEOUT: Duration = Duration::from_secs(7200);

pub(crate) struct Context {
    pub adapter: Adapter,
    /// The most bytes that all buffers may take.
    pub memory_limit: Option<usize>,
    pub shaders: Shaders,
    pub(super) device: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    /// Those of `common.wgsl`.
    group_layouts: [wgpu::BindGroupLayout; 3],
    pipelines: HashMap<Source, ComputePipeline>,
    stages: wgpu::Buffer,
    /// Stand in for weights, and for a cache, in the kernels that have none.
    placeholders: [wgpu::Buffer; 2],
    used: Arc<AtomicUsize>,
    /// Commands for a step that may come. They keep buffers alive, so any allocation drops them.
    encoded_ahead: Mutex<Option<Encoded>>,
    /// After a failure, nothing that the device holds is trusted.
    failure: Arc<OnceLock<String>>,
}

/// Device memory, which counts towards the limit while it lives.
pub(crate) struct Buffer {
    pub(super) raw: wgpu::Buffer,
    used: Arc<AtomicUsize>,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.raw.size() as usize
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.used.fetch_sub(self.bytes(), Relaxed);
    }
}

/// A copy on the device. Each side is a buffer and a byte in it.
pub(crate) struct Transfer<'a> {
    /// Without one, it writes zeros.
    pub from: Option<(&'a Buffer, usize)>,
    pub to: (&'a Buffer, usize),
    pub bytes: usize,
}

/// The dynamic offset that gives a kernel this `Stage`.
pub(crate) fn stage_offset(only: usize, is_cut: bool) -> u32 {
    ((2 * only + usize::from(is_cut)) * STAGE_BYTES) as u32
}

fn group_layouts(device: &wgpu::Device) -> [wgpu::BindGroupLayout; 3] {
    use wgpu::BufferBindingType::{Storage, Uniform};
    let [read, written] = [true, false].map(|read_only| Storage { read_only });
    [&[written, read, Uniform][..], &[read, read], &[written]].map(|kinds| {
        let entry = |(binding, &ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: ty == Uniform,
                min_binding_size: None,
            },
            count: None,
        };
        let entries = &Vec::from_iter((0..).zip(kinds).map(entry));
        device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries })
    })
}

fn descriptor(bytes: usize, usage: BufferUsages) -> wgpu::BufferDescriptor<'static> {
    let size = bytes.max(1).next_multiple_of(16) as u64;
    wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false }
}

impl Context {
    pub fn open(adapter: Adapter, memory_limit: Option<usize>) -> Result<Self> {
        let listed = adapters::all().iter().find(|(it, _)| it.device == adapter.device);
        let (_, raw) = listed.expect("adapters come from that list");
        let mut features = Features::empty();
        features.set(Features::TIMESTAMP_QUERY, adapter.has_timestamps);
        features.set(Features::MAPPABLE_PRIMARY_BUFFERS, adapter.shares_memory);
        let request = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: raw.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(raw.request_device(&request))
            .map_err(|cause| Error::Device(format!("cannot open {adapter}: {cause}")))?;

        let failure = Arc::new(OnceLock::new());
        let [on_error, on_loss] = [&failure; 2].map(Arc::clone);
        device.on_uncaptured_error(Arc::new(move |error| _ = on_error.set(format!("{error}"))));
        device.set_device_lost_callback(move |_, reason| {
            _ = on_loss.set(format!("the device was lost {reason}").trim().into());
        });

        let stage = |at: u32| [&[at / 2, at % 2][..], &[0; STAGE_BYTES / 4 - 2]].concat();
        let words = Vec::from_iter((0..2 * (MOST_FUSED as u32 + 1)).flat_map(stage));
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        let stages = device.create_buffer(&descriptor(4 * words.len(), usage));
        queue.write_buffer(&stages, 0, bytemuck::cast_slice(&words));
        let placeholder = |()| device.create_buffer(&descriptor(16, BufferUsages::STORAGE));
        // Metal refuses no allocation. Its largest buffer is somewhat less than it can keep resident.
        let usual_limit = (adapter.api == "metal").then(|| raw.limits().max_buffer_size as usize);
        Ok(Self {
            adapter,
            memory_limit: memory_limit.or(usual_limit),
            shaders: Shaders::load()?,
            group_layouts: group_layouts(&device),
            pipelines: HashMap::new(),
            stages,
            placeholders: [(); 2].map(placeholder),
            used: Arc::default(),
            encoded_ahead: Mutex::default(),
            failure,
            device,
            queue,
        })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(self.fail(failure)))
    }

    /// Gives the device up. The error names the first failure.
    pub fn fail(&self, cause: impl std::fmt::Display) -> Error {
        let first = self.failure.get_or_init(|| cause.to_string());
        let first = first.split_whitespace().join(" ");
        Error::Device(format!("{} failed: {first}; start again, or use the CPU", self.adapter))
    }

    /// Until all that was submitted is done.
    pub fn wait(&self) -> Result<()> {
        self.check()?;
        let timeout = if self.adapter.emulated { EMULATED_TIMEOUT } else { TIMEOUT };
        // wgpu's own `poll` panics if the device is lost.
        let core = self.device.as_core().expect("native devices have a core");
        let wait = wgpu::wgt::PollType::Wait { submission_index: None, timeout: Some(timeout) };
        if let Err(cause) = core.poll(wait) {
            // Dropping the last handle would wait for the device again.
            std::mem::forget(self.queue.clone());
            return Err(self.fail(cause));
        }
        self.check()
    }

    pub(super) fn swap_encoded_ahead(&self, new: Option<Encoded>) -> Option<Encoded> {
        let mut held = self.encoded_ahead.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut held, new)
    }

    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }

    fn create(&self, purpose: &str, settings: &wgpu::BufferDescriptor<'_>) -> Result<Buffer> {
        self.check()?;
        self.swap_encoded_ahead(None);
        let (bytes, used) = (settings.size as usize, self.used_bytes());
        let lacking = |reason: &str| {
            Error::Device(format!(
                "{} is out of memory: {purpose} needs {:.1} MiB beside the {:.1} in use, {reason}",
                self.adapter,
                bytes as f64 / MIB as f64,
                used as f64 / MIB as f64,
            ))
        };
        if settings.usage.contains(BufferUsages::STORAGE) && bytes > self.adapter.binding_bytes {
            let most = self.adapter.binding_bytes / MIB;
            return Err(lacking(&format!("and one buffer holds {most}; use fewer tokens at once")));
        }
        if let Some(limit) = self.memory_limit.filter(|&limit| used + bytes > limit) {
            let limit = limit / MIB;
            return Err(lacking(&format!(
                "and it may use {limit}; allow more, or use fewer tokens"
            )));
        }
        let scope = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let raw = self.device.create_buffer(settings);
        if pollster::block_on(scope.pop()).is_some() {
            return Err(lacking("and the driver has no more; use fewer tokens or a smaller model"));
        }
        self.check()?;
        self.used.fetch_add(bytes, Relaxed);
        Ok(Buffer { raw, used: Arc::clone(&self.used) })
    }

    /// For kernels to write, and for copies. It starts as zeros.
    pub fn allocate(&self, purpose: &str, bytes: usize) -> Result<Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.create(purpose, &descriptor(bytes, usage))
    }

    pub(super) fn allocate_as(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        self.create("reading results", &descriptor(bytes, usage))
    }

    /// For kernels to read, with the words of `parts`, one after another. Where the device shares
    /// the CPU's memory, they are written in place, with no copy in between.
    pub fn upload(
        &self,
        bytes: usize,
        mut parts: impl Iterator<Item = Vec<u32>>,
    ) -> Result<Buffer> {
        if !self.adapter.shares_memory {
            let buffer = self.allocate("the model", bytes)?;
            parts.try_fold(0, |start, words| {
                self.write(&buffer, start, &words).map(|()| start + words.len())
            })?;
            self.queue.submit([]);
            return self.wait().map(|()| buffer);
        }
        let mut settings = descriptor(bytes, BufferUsages::STORAGE | BufferUsages::MAP_WRITE);
        settings.mapped_at_creation = true;
        let buffer = self.create("the model", &settings)?;
        let mut view = buffer.raw.get_mapped_range_mut(..).map_err(|cause| self.fail(cause))?;
        let mut start = 0;
        for words in parts {
            let end = start + 4 * words.len();
            view.slice(start..end).copy_from_slice(bytemuck::cast_slice(&words));
            start = end;
        }
        drop(view);
        buffer.raw.unmap();
        Ok(buffer)
    }

    /// How much of `wanted` can be had. wgpu does not say, so it is taken and given back.
    pub fn available_bytes(&self, wanted: usize) -> Result<usize> {
        let piece = wanted.div_ceil(64).min(self.adapter.binding_bytes);
        let wanted = self
            .memory_limit
            .map_or(wanted, |limit| limit.saturating_sub(self.used_bytes()).min(wanted));
        let mut held = Vec::new();
        let mut total = 0;
        while total + 16 <= wanted {
            let Ok(buffer) = self.allocate("", piece.min(wanted - total).max(16) / 16 * 16) else {
                break;
            };
            total += buffer.bytes();
            held.push(buffer);
        }
        drop(held);
        self.wait().map(|()| if total + 16 > wanted { wanted } else { total })
    }

    /// Takes effect before whatever is submitted next.
    pub fn write<T: bytemuck::Pod>(
        &self,
        buffer: &Buffer,
        start: usize,
        words: &[T],
    ) -> Result<()> {
        let offsets = ((start * size_of::<T>()) as u64..).step_by(PART_BYTES);
        for (offset, part) in offsets.zip(bytemuck::cast_slice(words).chunks(PART_BYTES)) {
            self.queue.write_buffer(&buffer.raw, offset, part);
            if part.len() > PART_BYTES / 4 {
                // Its staging copy lives until it has been submitted and read.
                self.queue.submit([]);
                self.wait()?;
            }
        }
        self.check()
    }

    /// In order, and in one submission.
    pub fn transfer(&self, transfers: &[Transfer<'_>]) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        for &Transfer { from, to: (to, at), bytes } in transfers {
            let (at, bytes) = (at as u64, bytes as u64);
            match from {
                Some((from, start)) => {
                    encoder.copy_buffer_to_buffer(&from.raw, start as u64, &to.raw, at, bytes)
                }
                None => encoder.clear_buffer(&to.raw, at, Some(bytes)),
            }
        }
        self.queue.submit([encoder.finish()]);
    }

    fn bind(&self, group: usize, buffers: &[&wgpu::Buffer]) -> BindGroup {
        let entries = (0..).zip(buffers).map(|(binding, &buffer)| {
            let size = std::num::NonZero::new(16).filter(|_| *buffer == self.stages);
            let resource =
                wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset: 0, size });
            wgpu::BindGroupEntry { binding, resource }
        });
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.group_layouts[group],
            entries: &Vec::from_iter(entries),
        })
    }

    pub fn bind_batch(&self, arena: &Buffer, batch: &Buffer) -> BindGroup {
        self.bind(0, &[&arena.raw, &batch.raw, &self.stages])
    }

    pub fn bind_weights(&self, parameters: &Buffer, weights: Option<&Buffer>) -> BindGroup {
        self.bind(1, &[&parameters.raw, weights.map_or(&self.placeholders[0], |it| &it.raw)])
    }

    pub fn bind_cache(&self, cache: Option<&Buffer>) -> BindGroup {
        self.bind(2, &[cache.map_or(&self.placeholders[1], |it| &it.raw)])
    }

    /// Compiled on its first use.
    pub fn pipeline(&mut self, source: &Source) -> Result<ComputePipeline> {
        if let Some(known) = self.pipelines.get(source) {
            return Ok(known.clone());
        }
        let label = source.name();
        let text = wgpu::ShaderSource::Wgsl(self.shaders.text_of(source).into());
        let settings = wgpu::ShaderModuleDescriptor { label: Some(&label), source: text };
        // The counter that would bound each loop keeps drivers from unrolling it.
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..Default::default() };
        let scope = self.device.push_error_scope(ErrorFilter::Validation);
        #[allow(unsafe_code)]
        // SAFETY: Every loop in the shaders counts up or down to a bound, and accesses stay checked.
        let module = unsafe { self.device.create_shader_module_trusted(settings, checks) };
        if let Some(error) = pollster::block_on(scope.pop()) {
            let found =
                pollster::block_on(module.get_compilation_info()).messages.into_iter().next();
            let line = found.as_ref().and_then(|it| it.location).map(|it| it.line_number as usize);
            let place = line.and_then(|line| self.shaders.place_of(source, line)).unwrap_or(label);
            let message = found.map_or_else(|| error.to_string(), |it| it.message);
            // The rest quotes the joined text, with its own numbers for the lines.
            let prose = message.lines().map(str::trim).filter(|it| !it.contains(['│', '┌', '·']));
            let problem = prose.filter(|it| !it.is_empty()).join(" ");
            return Err(Error::Device(format!("{place} does not compile: {problem}")));
        }
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &self.group_layouts.each_ref().map(Some),
            immediate_size: 0,
        });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&label),
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        self.check()?;
        self.pipelines.insert(source.clone(), pipeline.clone());
        Ok(pipeline)
    }

    #[cfg(test)]
    pub fn raw(&self) -> wgpu::Device {
        self.device.clone()
    }
}
