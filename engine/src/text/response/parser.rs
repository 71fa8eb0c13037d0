//! Turns a sequence's tokens into the parts of a message.

use std::sync::Arc;

use super::call_reader::{CallReader, CallTable};
use super::regions::{Region, Regions};
use crate::text::constraint::Constraint;
use crate::text::markers::{self, Markers};
use crate::text::tools::Part;

/// How the answer to one prompt is read.
#[derive(Clone, Debug)]
pub(crate) struct Reading {
    /// As they are at the prompt's end.
    pub regions: Regions,
    /// The syntax of the calls, as a table to read them by and as a grammar.
    pub calls: Option<(Arc<CallTable>, Constraint)>,
    pub markers: Arc<Markers>,
}

pub(crate) struct Parser {
    regions: Regions,
    calls: Option<CallReader>,
    markers: Arc<Markers>,
    /// Marked text that may yet turn out to be a stop string.
    held: Vec<u8>,
}

impl Parser {
    pub fn new(reading: &Reading) -> Self {
        let Reading { regions, calls, markers } = reading.clone();
        Self {
            regions,
            calls: calls.map(|(table, _)| CallReader::new(table)),
            markers,
            held: Vec::new(),
        }
    }

    /// Takes a token other than an end token, and the text that it completes.
    pub fn push(&mut self, token: Option<u32>, text: &str) {
        let marked = token.and_then(|token| self.markers.of(token)).unwrap_or_default();
        let name = markers::shown(marked);
        self.held.extend(text.as_bytes().strip_suffix(name).unwrap_or(text.as_bytes()));
        self.held.extend(marked);
    }

    /// Reads on by `shown` bytes of the answer's text. `end` is present after the last token, and
    /// says whether the answer ended by itself.
    pub fn release(&mut self, mut shown: usize, end: Option<bool>) -> Vec<Part> {
        let is_released = |unit: &&[u8]| {
            shown.checked_sub(markers::shown(unit).len()).map(|left| shown = left).is_some()
        };
        let len =
            markers::units(&self.held).take_while(is_released).map(<[u8]>::len).sum::<usize>();
        let mut runs: Vec<(Region, Vec<u8>)> = Vec::new();
        let mut emit = |region, text: &[u8]| match runs.last_mut() {
            Some((last, run)) if *last == region => run.extend(text),
            _ => runs.push((region, text.into())),
        };
        self.regions.push(self.held.drain(..len).as_slice(), &mut emit);
        if end.is_some() {
            self.regions.finish(&mut emit);
        }
        let mut parts = Vec::new();
        for (region, marked) in runs {
            let text = markers::shown_text(&marked);
            match (region, &mut self.calls) {
                (Region::Reasoning, _) => parts.push(Part::Reasoning(text)),
                (Region::Content, _) => parts.push(Part::Content(text)),
                (Region::Calls, Some(calls)) => calls.push(&marked, false, &mut parts),
                (Region::Calls | Region::Ignored, _) => {}
            }
        }
        if let (Some(true), Some(calls)) = (end, &mut self.calls) {
            calls.push(&[], true, &mut parts);
        }
        Part::merged(parts)
    }
}
