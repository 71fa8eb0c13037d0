//! A step's rows on the device. They are cut into *slabs*, so that no arena outgrows a buffer and no
//! dispatch runs for long. Each operation takes the slabs in order.

use std::ops::Range;

use itertools::Itertools;
use tokscope_base::Result;
use wgpu::BindGroup;

use super::dispatch::{RowTable, Value};
use super::plan::Plan;
use crate::backend::feed::Feed;
use crate::kernels::gpu::context::{Buffer, Context};
use crate::kernels::gpu::queue::Read;
use crate::kernels::rope::Rotations;

/// The fields of `Batch` in `common.wgsl` that come before its words.
const HEADER_WORDS: usize = 5;

#[derive(Clone, Copy)]
struct Row {
    feed: usize,
    slot: usize,
    gets_logits: bool,
}

struct Memory {
    arena: Buffer,
    batch: Buffer,
    group: BindGroup,
}

pub(super) struct Slab {
    /// For each of its rows, in the step's order, the row of the arena. Those with logits are first.
    places: Vec<usize>,
    logit_rows: usize,
    pub sequences: usize,
    memory: Memory,
}

pub(super) struct Slabs {
    pub all: Vec<Slab>,
    /// The first slab's, before the first step.
    reserved: Option<Memory>,
    /// One for each of the plan's tables.
    rotations: Vec<Rotations>,
}

impl Slab {
    pub fn rows(&self, is_cut: bool) -> usize {
        if is_cut { self.logit_rows } else { self.places.len() }
    }

    pub fn group(&self) -> &BindGroup {
        &self.memory.group
    }

    /// As `region` in `common.wgsl` finds it.
    fn floats(&self, plan: &Plan, value: Value, is_cut: bool) -> Range<usize> {
        let region = plan.regions[&value];
        let start = match region.is_for_logits {
            true => plan.row_floats[0] * self.places.len() + region.offset * self.logit_rows,
            false => region.offset * self.places.len(),
        };
        start..start + self.rows(is_cut) * value.width
    }

    fn place(&self, row: usize, is_cut: bool) -> usize {
        if is_cut { row } else { self.places[row] }
    }
}

/// The first rows that fit one slab, and at least one.
fn first_slab(plan: &Plan, rows: &[Row], binding_bytes: usize) -> usize {
    let mut logit_rows = 0;
    let fitting = (1..=plan.most_rows).zip(rows).take_while(|(count, row)| {
        logit_rows += usize::from(row.gets_logits);
        plan.arena_bytes(*count, logit_rows) <= binding_bytes
    });
    fitting.count().max(1)
}

impl Memory {
    fn new(context: &Context, arena_bytes: usize, batch_bytes: usize) -> Result<Self> {
        let arena = context.allocate("a step", arena_bytes)?;
        let batch = context.allocate("a step", batch_bytes)?;
        Ok(Self { group: context.bind_batch(&arena, &batch), arena, batch })
    }
}

impl Slabs {
    /// Takes the memory for a step of so many rows now, before caches can.
    pub fn new(context: &Context, plan: &Plan, rows: usize, logit_rows: usize) -> Result<Self> {
        let rows = rows.min(plan.most_rows);
        let arena_bytes = plan.arena_bytes(rows, logit_rows).min(context.adapter.binding_bytes);
        let batch_bytes = (4 * rows * plan.row_words()).min(context.adapter.binding_bytes);
        let reserved = Some(Memory::new(context, arena_bytes, batch_bytes)?);
        Ok(Self { all: Vec::new(), reserved, rotations: Vec::new() })
    }

    /// The feeds' caches have grown for their tokens, and have their leases.
    pub fn begin(&mut self, context: &Context, plan: &Plan, feeds: &[Feed<'_>]) -> Result<()> {
        let rows = feeds.iter().enumerate().flat_map(|(index, feed)| {
            let first_with_logits = feed.slots().end - feed.rows_with_logits();
            feed.slots().map(move |slot| Row {
                feed: index,
                slot,
                gets_logits: slot >= first_with_logits,
            })
        });
        let rows = rows.collect_vec();
        // The memory of a very long step is not kept.
        let mut reusable =
            self.all.drain(..).next().map(|slab| slab.memory).or(self.reserved.take());
        let mut rest = &rows[..];
        while !rest.is_empty() {
            let own;
            (own, rest) = rest.split_at(first_slab(plan, rest, context.adapter.binding_bytes));
            let slab = self.slab(context, plan, feeds, own, reusable.take())?;
            self.all.push(slab);
        }
        Ok(())
    }

    fn slab(
        &mut self,
        context: &Context,
        plan: &Plan,
        feeds: &[Feed<'_>],
        rows: &[Row],
        reusable: Option<Memory>,
    ) -> Result<Slab> {
        let order = (0..rows.len()).sorted_by_key(|&row| !rows[row].gets_logits).collect_vec();
        let mut places = vec![0; rows.len()];
        order.iter().enumerate().for_each(|(place, &row)| places[row] = place);
        let logit_rows = rows.iter().filter(|row| row.gets_logits).count();
        let (words, sequences) = self.describe(plan, feeds, rows, &places, logit_rows);

        let needed = [plan.arena_bytes(rows.len(), logit_rows), 4 * words.len()];
        let held = reusable.as_ref().map_or([0; 2], |it| [it.arena.bytes(), it.batch.bytes()]);
        let memory = match reusable.filter(|_| held[0] >= needed[0] && held[1] >= needed[1]) {
            Some(memory) => memory,
            // Page tables grow as a sequence does.
            None => Memory::new(context, needed[0].max(held[0]), held[1].max(needed[1] + 1024))?,
        };
        context.write(&memory.batch, 0, &words)?;
        Ok(Slab { places, logit_rows, sequences, memory })
    }

    /// The words of `Batch`, and how many sequences it has.
    fn describe(
        &mut self,
        plan: &Plan,
        feeds: &[Feed<'_>],
        rows: &[Row],
        places: &[usize],
        logit_rows: usize,
    ) -> (Vec<u32>, usize) {
        let row_words = plan.row_words();
        let by_sequence = rows.chunk_by(|a, b| a.feed == b.feed).collect_vec();
        let sequences_at = rows.len() * row_words;
        let places_at = sequences_at + 3 * by_sequence.len();
        let mut words = vec![0; places_at];
        words.extend(places.iter().map(|&place| place as u32));
        self.rotations.resize_with(plan.row_tables.len(), Rotations::default);

        let mut first = 0;
        for (number, own) in by_sequence.iter().enumerate() {
            let cache = &feeds[own[0].feed].cache;
            let sequence = [places_at + first, own.len(), cache.states.lease_number()];
            words[sequences_at + 3 * number..][..3].copy_from_slice(&sequence.map(|it| it as u32));
            let mut tables = Vec::new();
            for &window in &plan.windows {
                let (first_page, leases) = cache.pages.lease_numbers(window);
                // The shader adds a page's number to this, and wraps around too.
                tables.push((words.len() as u32).wrapping_sub(first_page as u32));
                words.extend(leases.map(|number| number as u32));
            }
            for (row, place) in own.iter().zip(&places[first..]) {
                let mut record = [&[row.slot as u32], &tables[..]].concat();
                for (table, rotations) in plan.row_tables.iter().zip(&mut self.rotations) {
                    match table {
                        RowTable::Angles(angles) => {
                            rotations
                                .prepare(&angles.rope, [angles.of(cache, row.slot)].into_iter());
                            record.extend(rotations.table().iter().map(|it| it.to_bits()));
                        }
                        RowTable::Factor { factor, learned } => {
                            record.push(factor.at(cache.positions[row.slot], *learned).to_bits());
                        }
                    }
                }
                words[place * row_words..][..row_words].copy_from_slice(&record);
            }
            first += own.len();
        }
        let header: [_; HEADER_WORDS] =
            [rows.len(), logit_rows, plan.row_floats[0] * rows.len(), row_words, sequences_at];
        ([&header.map(|count| count as u32)[..], &words].concat(), by_sequence.len())
    }

    pub fn rows(&self, is_cut: bool) -> usize {
        self.all.iter().map(|slab| slab.rows(is_cut)).sum()
    }

    pub fn reads(&self, plan: &Plan, value: Value, is_cut: bool) -> impl Iterator<Item = Read> {
        self.all.iter().map(move |it| Read::new(&it.memory.arena, it.floats(plan, value, is_cut)))
    }

    /// Puts what [`reads`](Self::reads) gave into the step's order.
    pub fn unscramble(&self, width: usize, is_cut: bool, mut found: &[f32], out: &mut [f32]) {
        let mut out = out.chunks_exact_mut(width);
        for slab in &self.all {
            let own = found.split_off(..slab.rows(is_cut) * width).expect("each slab was read");
            for (row, out) in (0..slab.rows(is_cut)).zip(&mut out) {
                out.copy_from_slice(&own[slab.place(row, is_cut) * width..][..width]);
            }
        }
    }

    pub fn write(
        &self,
        context: &Context,
        plan: &Plan,
        value: Value,
        is_cut: bool,
        rows: &[f32],
    ) -> Result<()> {
        let mut rows = rows.chunks_exact(value.width);
        for slab in self.all.iter().filter(|slab| slab.rows(is_cut) > 0) {
            let region = slab.floats(plan, value, is_cut);
            let mut scrambled = vec![0.0; region.len()];
            for (row, values) in (0..slab.rows(is_cut)).zip(&mut rows) {
                scrambled[slab.place(row, is_cut) * value.width..][..value.width]
                    .copy_from_slice(values);
            }
            context.write(&slab.memory.arena, region.start, &scrambled)?;
        }
        Ok(())
    }
}
