//! Puts a dispatch's weights and parameters on the device.

use rayon::prelude::*;
use tokscope_base::Result;
use wgpu::{BindGroup, ComputePipeline};

use super::dispatch::{Dispatch, Weights};
use super::plan::Plan;
use crate::kernels::gpu::context::{Buffer, Context, PART_BYTES};
use crate::kernels::gpu::panels::PANEL_ROWS;
use crate::kernels::gpu::source::MOST_VALUES;

pub(super) struct Loaded {
    pub group: BindGroup,
    /// One for each variant, once it has been used.
    pub pipelines: Vec<Option<ComputePipeline>>,
    _buffers: (Buffer, Option<Buffer>),
}

impl Loaded {
    pub fn new(context: &Context, plan: &Plan, dispatch: &Dispatch) -> Result<Self> {
        let mut words = vec![0; MOST_VALUES];
        for (word, value) in words.iter_mut().zip(&dispatch.arguments.values) {
            let region = plan.regions[value];
            *word = (region.offset as u32 / 4) << 1 | u32::from(region.is_for_logits);
        }
        words.extend(&dispatch.arguments.constants);
        let parameters = context.upload(4 * words.len(), [words].into_iter())?;
        let weights = dispatch.weights.as_ref().map(|it| upload(context, it)).transpose()?;
        Ok(Self {
            group: context.bind_weights(&parameters, weights.as_ref()),
            pipelines: vec![None; dispatch.variants.len()],
            _buffers: (parameters, weights),
        })
    }
}

fn upload(context: &Context, weights: &Weights) -> Result<Buffer> {
    let format = weights.format;
    let (panel_words, at_once) =
        (format.panel_bytes() / 4, (PART_BYTES / format.panel_bytes()).max(1));
    let parts = weights.parts.iter().flat_map(|(matrix, panels)| {
        panels.clone().step_by(at_once).map(move |first| {
            let mut words = vec![0; at_once.min(panels.end - first) * panel_words];
            words.par_chunks_mut(panel_words).enumerate().for_each(|(index, panel)| {
                format.pack(matrix, (first + index) * PANEL_ROWS, panel);
            });
            matrix.release();
            words
        })
    });
    context.upload(weights.bytes(), parts)
}
