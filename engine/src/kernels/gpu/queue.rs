//! Collects dispatches, and submits them together when a result is needed.

use std::ops::Range;

use tokscope_base::{Error, Result};
use wgpu::{BindGroup, BufferUsages, CommandBuffer, CommandEncoder, ComputePipeline};

use super::context::{Buffer, Context, stage_offset};
use super::source::Source;

/// Each has a pass of its own, of which Metal takes only so many at once.
const MOST_TIMED: usize = 512;
/// Receipts are counted in an f32, which starts again here.
const RECEIPT_PERIOD: usize = 1 << 20;
/// The count is first in the staging buffer.
const RECEIPT_BYTES: usize = 8;
/// The submissions that may be under way, so that the timeout is for a bounded amount of work.
const MOST_UNAWAITED: usize = 8;

/// One dispatch, with all that it takes to encode it.
#[derive(Clone, PartialEq)]
pub(crate) struct Launch {
    pub pipeline: ComputePipeline,
    pub groups: [BindGroup; 3],
    pub stage_offset: u32,
    pub grid: [u32; 3],
    /// What its time is counted under.
    pub label: usize,
}

/// Some of a buffer's floats.
#[derive(Clone, PartialEq)]
pub(crate) struct Read(wgpu::Buffer, Range<usize>);

impl Read {
    pub fn new(buffer: &Buffer, floats: Range<usize>) -> Self {
        Self(buffer.raw.clone(), 4 * floats.start..4 * floats.end)
    }
}

pub(super) struct Encoded {
    launches: Vec<Launch>,
    reads: Vec<Read>,
    commands: CommandBuffer,
}

pub(crate) struct Queue {
    pending: Vec<Launch>,
    /// Where results are copied to, for the CPU to read.
    staging: Option<Buffer>,
    /// The dispatch that ends each submission, and where it counts them.
    receipt: Launch,
    receipts: Buffer,
    submissions: usize,
    unawaited: usize,
    /// While dispatches are timed: each one's label and seconds.
    pub timings: Option<Vec<(usize, f64)>>,
}

fn encode_pass<'a>(
    encoder: &mut CommandEncoder,
    launches: impl IntoIterator<Item = &'a Launch>,
    timestamp_writes: Option<wgpu::ComputePassTimestampWrites<'_>>,
) {
    let mut pass =
        encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
    for Launch { pipeline, groups, stage_offset, grid: [x, y, z], .. } in launches {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &groups[0], &[*stage_offset]);
        pass.set_bind_group(1, &groups[1], &[]);
        pass.set_bind_group(2, &groups[2], &[]);
        pass.dispatch_workgroups(*x, *y, *z);
    }
}

impl Queue {
    pub fn new(context: &mut Context) -> Result<Self> {
        let source = Source::default().with_file("receipt").with("RECEIPT_PERIOD", RECEIPT_PERIOD);
        let [receipts, unused] = [context.allocate("a step", 16)?, context.allocate("a step", 64)?];
        let receipt = Launch {
            pipeline: context.pipeline(&source)?,
            groups: [
                context.bind_batch(&receipts, &unused),
                context.bind_weights(&unused, None),
                context.bind_cache(None),
            ],
            stage_offset: stage_offset(0, false),
            grid: [1; 3],
            label: 0,
        };
        let (pending, staging, timings) = Default::default();
        Ok(Self { pending, staging, receipt, receipts, submissions: 0, unawaited: 0, timings })
    }

    pub fn push(&mut self, launch: Launch) {
        self.pending.push(launch);
    }

    pub fn pending(&self) -> usize {
        self.pending.len()
    }

    /// Forgets what a failed step left.
    pub fn clear(&mut self) {
        self.pending.clear();
    }

    /// Starts what is pending.
    pub fn submit(&mut self, context: &Context) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        if self.timings.is_some() || self.unawaited + 1 >= MOST_UNAWAITED {
            return self.finish(context, Vec::new(), false, |_| {});
        }
        let launches = std::mem::take(&mut self.pending);
        self.send(context, self.encode(context, &launches).finish());
        context.check()
    }

    /// Runs what is pending, and shows `take` the floats of all `reads`, one after another. If it
    /// `may_repeat`, it is encoded again while the device works: steps of decode differ only in what
    /// their buffers hold.
    pub fn finish(
        &mut self,
        context: &Context,
        reads: Vec<Read>,
        may_repeat: bool,
        take: impl FnOnce(&[f32]),
    ) -> Result<()> {
        if self.timings.is_some() {
            self.run_timed(context)?;
        }
        let launches = std::mem::take(&mut self.pending);
        let bytes = reads.iter().map(|Read(_, bytes)| bytes.len()).sum();
        self.reserve(context, bytes)?;
        let encode = |queue: &Self| queue.with_reads(queue.encode(context, &launches), &reads);
        let commands = match context.swap_encoded_ahead(None) {
            Some(ahead) if ahead.launches == launches && ahead.reads == reads => ahead.commands,
            _ => encode(self),
        };
        self.send(context, commands);
        if may_repeat {
            let commands = encode(self);
            context.swap_encoded_ahead(Some(Encoded { launches, reads, commands }));
        }
        self.read_staging(context, bytes, |found| take(bytemuck::cast_slice(found)))
    }

    /// Makes room to read so many bytes at once.
    pub fn reserve(&mut self, context: &Context, bytes: usize) -> Result<()> {
        if self.staging.as_ref().is_none_or(|staging| staging.bytes() < RECEIPT_BYTES + bytes) {
            self.staging = None;
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            self.staging = Some(context.allocate_as(RECEIPT_BYTES + bytes, usage)?);
        }
        Ok(())
    }

    fn staging(&self) -> &wgpu::Buffer {
        &self.staging.as_ref().expect("it was made before the commands").raw
    }

    /// The receipt is in the same pass, so that it is aborted with the rest.
    fn encode(&self, context: &Context, launches: &[Launch]) -> CommandEncoder {
        let mut encoder = context.device.create_command_encoder(&Default::default());
        encode_pass(&mut encoder, launches.iter().chain([&self.receipt]), None);
        encoder
    }

    fn with_reads(&self, mut encoder: CommandEncoder, reads: &[Read]) -> CommandBuffer {
        let count = Read(self.receipts.raw.clone(), 0..RECEIPT_BYTES);
        let mut at = 0;
        for Read(buffer, bytes) in [&count].into_iter().chain(reads).filter(|it| !it.1.is_empty()) {
            let len = bytes.len() as u64;
            encoder.copy_buffer_to_buffer(buffer, bytes.start as u64, self.staging(), at, len);
            at += len;
        }
        encoder.finish()
    }

    fn send(&mut self, context: &Context, commands: CommandBuffer) {
        context.queue.submit([commands]);
        self.submissions += 1;
        self.unawaited += 1;
    }

    fn read_staging(
        &mut self,
        context: &Context,
        bytes: usize,
        take: impl FnOnce(&[u8]),
    ) -> Result<()> {
        self.unawaited = 0;
        let slice = self.staging().slice(..(RECEIPT_BYTES + bytes) as u64);
        slice.map_async(wgpu::MapMode::Read, |_| {});
        context.wait()?;
        // This fails if the mapping did.
        let view = slice.get_mapped_range().map_err(|cause| context.fail(cause))?;
        if view[..4] != ((self.submissions % RECEIPT_PERIOD) as f32).to_le_bytes() {
            return Err(context.fail("it gave up some of its work"));
        }
        take(&view[RECEIPT_BYTES..]);
        drop(view);
        self.staging().unmap();
        Ok(())
    }

    /// Runs each pending dispatch in a pass of its own, between two of the device's timestamps.
    fn run_timed(&mut self, context: &Context) -> Result<()> {
        if !context.adapter.has_timestamps {
            let problem = format!("{} has no timestamps to time its work by", context.adapter);
            return Err(Error::Device(problem));
        }
        for launches in std::mem::take(&mut self.pending).chunks(MOST_TIMED) {
            let count = 2 * launches.len() as u32;
            let bytes = count as usize * size_of::<u64>();
            self.reserve(context, bytes)?;
            let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
            let resolved = context.allocate_as(bytes, usage)?;
            let kind =
                wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
            let query_set = &context.device.create_query_set(&kind);
            let mut encoder = self.encode(context, &[]);
            for (first, launch) in (0..).step_by(2).zip(launches) {
                let timestamps = wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: Some(first),
                    end_of_pass_write_index: Some(first + 1),
                };
                encode_pass(&mut encoder, [launch], Some(timestamps));
            }
            encoder.resolve_query_set(query_set, 0..count, &resolved.raw, 0);
            self.send(context, self.with_reads(encoder, &[Read(resolved.raw.clone(), 0..bytes)]));
            let mut ticks: Vec<[u64; 2]> = Vec::new();
            self.read_staging(context, bytes, |found| ticks = bytemuck::pod_collect_to_vec(found))?;
            let tick = f64::from(context.queue.get_timestamp_period()) * 1e-9;
            let timed = launches.iter().zip(ticks).map(|(launch, [start, end])| {
                (launch.label, end.saturating_sub(start) as f64 * tick)
            });
            self.timings.get_or_insert_default().extend(timed);
        }
        Ok(())
    }
}
