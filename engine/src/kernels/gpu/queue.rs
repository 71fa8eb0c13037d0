//! Collects dispatches, and submits them together when a result is needed.

use std::ops::Range;

use tokscope_base::{Error, Result};
use wgpu::{BindGroup, BufferUsages, CommandBuffer, CommandEncoder, ComputePipeline};

use super::context::{Buffer, Context};

/// Each needs two timestamps, of which a set holds 4096.
const MOST_TIMED: usize = wgpu::QUERY_SET_MAX_QUERIES as usize / 2;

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

#[derive(Default)]
pub(crate) struct Queue {
    pending: Vec<Launch>,
    /// Where results are copied to, for the CPU to read.
    staging: Option<Buffer>,
    /// The last submission once more. Steps of decode differ only in what their buffers hold.
    encoded_ahead: Option<(Vec<Launch>, Vec<Read>, CommandBuffer)>,
    /// While dispatches are timed: each one's label and seconds.
    pub timings: Option<Vec<(usize, f64)>>,
}

fn encode_pass(
    encoder: &mut CommandEncoder,
    launches: &[Launch],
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
    pub fn push(&mut self, launch: Launch) {
        self.pending.push(launch);
    }

    /// Forgets what a failed step left.
    pub fn clear(&mut self) {
        self.pending.clear();
    }

    /// Starts what is pending, so that a write can follow it.
    pub fn submit(&mut self, context: &Context) -> Result<()> {
        if self.timings.is_some() {
            self.run_timed(context)?;
        } else if !self.pending.is_empty() {
            let launches = std::mem::take(&mut self.pending);
            context.queue.submit([self.encode(context, &launches, &[])]);
        }
        context.check()
    }

    /// Runs what is pending, and shows `take` the floats of all `reads`, one after another. If it
    /// `may_repeat`, it is encoded again while the device works.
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
        self.make_staging(context, bytes)?;
        let commands = match self.encoded_ahead.take() {
            Some((then, read, commands)) if then == launches && read == reads => commands,
            _ => self.encode(context, &launches, &reads),
        };
        context.queue.submit([commands]);
        if may_repeat {
            let commands = self.encode(context, &launches, &reads);
            self.encoded_ahead = Some((launches, reads, commands));
        }
        self.read_staging(context, bytes, |found| take(bytemuck::cast_slice(found)))
    }

    fn make_staging(&mut self, context: &Context, bytes: usize) -> Result<()> {
        if self.staging.as_ref().is_none_or(|staging| staging.bytes() < bytes) {
            (self.staging, self.encoded_ahead) = (None, None);
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            self.staging = Some(context.allocate_as(bytes, usage)?);
        }
        Ok(())
    }

    fn staging(&self) -> &wgpu::Buffer {
        &self.staging.as_ref().expect("it was made before the commands").raw
    }

    fn encode(&self, context: &Context, launches: &[Launch], reads: &[Read]) -> CommandBuffer {
        let mut encoder = context.device.create_command_encoder(&Default::default());
        if !launches.is_empty() {
            encode_pass(&mut encoder, launches, None);
        }
        let mut at = 0;
        for Read(buffer, bytes) in reads.iter().filter(|Read(_, bytes)| !bytes.is_empty()) {
            let len = bytes.len() as u64;
            encoder.copy_buffer_to_buffer(buffer, bytes.start as u64, self.staging(), at, len);
            at += len;
        }
        encoder.finish()
    }

    fn read_staging(
        &self,
        context: &Context,
        bytes: usize,
        take: impl FnOnce(&[u8]),
    ) -> Result<()> {
        if bytes == 0 {
            return context.wait().map(|()| take(bytemuck::cast_slice::<u64, u8>(&[])));
        }
        let slice = self.staging().slice(..bytes as u64);
        slice.map_async(wgpu::MapMode::Read, |_| {});
        context.wait()?;
        // This fails if the mapping did.
        take(&slice.get_mapped_range().map_err(|cause| context.fail(cause))?);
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
            self.make_staging(context, bytes)?;
            let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
            let resolved = context.allocate_as(bytes, usage)?;
            let kind =
                wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
            let query_set = &context.device.create_query_set(&kind);
            let mut encoder = context.device.create_command_encoder(&Default::default());
            for (first, launch) in (0..).step_by(2).zip(launches.chunks(1)) {
                let timestamps = wgpu::ComputePassTimestampWrites {
                    query_set,
                    beginning_of_pass_write_index: Some(first),
                    end_of_pass_write_index: Some(first + 1),
                };
                encode_pass(&mut encoder, launch, Some(timestamps));
            }
            encoder.resolve_query_set(query_set, 0..count, &resolved.raw, 0);
            encoder.copy_buffer_to_buffer(&resolved.raw, 0, self.staging(), 0, bytes as u64);
            context.queue.submit([encoder.finish()]);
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
