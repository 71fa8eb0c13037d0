//! Divides an answer into reasoning, content and tool calls as it arrives.

use std::sync::Arc;

use super::delimiter::{Delimiter, Match};
use crate::text::markers;

/// Newlines that a model may write before a constrained answer.
const LONGEST_GAP: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Region {
    Reasoning,
    Content,
    /// From the first call to the end.
    Calls,
    Ignored,
}

#[derive(Clone, Debug)]
pub(crate) struct Field {
    pub region: Region,
    /// `None` for the field that takes what lies outside the others.
    pub open: Option<Delimiter>,
    pub close: Option<Delimiter>,
    /// Whether white space beside its delimiters is dropped.
    pub strips: bool,
}

/// Where the parts of a model's answers begin and end.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    /// The first is the one without an opening.
    pub fields: Vec<Field>,
    /// Whether the answer's own start and end count as delimiters for stripping.
    pub strips_ends: bool,
    /// What starts the calls, and stays part of them.
    pub calls: Option<Delimiter>,
    /// Whatever is not reasoning is this, from its first byte, and is under a constraint.
    pub forced: Option<Region>,
}

#[derive(Clone, Debug)]
pub(crate) struct Regions {
    layout: Arc<Layout>,
    field: usize,
    /// Once constrained text has begun, no delimiter ends it.
    settled: Option<Region>,
    /// What may be the start of a delimiter.
    pending: Vec<u8>,
    /// White space that is dropped if a delimiter follows.
    spaces: Vec<u8>,
    is_after_delimiter: bool,
    gap: usize,
}

/// What a delimiter leads to.
#[derive(Clone, Copy)]
enum Next {
    Field(usize),
    Calls,
}

impl Regions {
    /// `prefill` is the marked text that the prompt has already written of the answer.
    pub fn new(layout: Layout, prefill: &[u8]) -> Self {
        let at = |layout: Layout, field, is_after_delimiter| Self {
            layout: layout.into(),
            field,
            settled: None,
            pending: Vec::new(),
            spaces: Vec::new(),
            is_after_delimiter,
            gap: 0,
        };
        let mut before = at(Layout { calls: None, forced: None, ..layout.clone() }, 0, false);
        before.scan(prefill, true, &mut |_, _| ());
        let is_after_delimiter = before.is_after_delimiter || layout.strips_ends;
        // With no delimiter to wait for, a constrained answer starts at once.
        let is_plain = matches!(&layout.fields[..], [only] if only.region != Region::Reasoning);
        let settled = layout.forced.filter(|_| is_plain && layout.calls.is_none());
        Self { settled, ..at(layout, before.field, is_after_delimiter) }
    }

    /// The region of all further text, if that is known.
    pub fn settled(&self) -> Option<Region> {
        self.settled
    }

    /// Whether the answer may not end before its constraint is met.
    pub fn is_forced(&self) -> bool {
        self.layout.forced.is_some()
    }

    /// Whether any text that is not a delimiter would start the constrained answer.
    pub fn awaits_answer(&self) -> bool {
        self.forced().is_some() && self.pending.is_empty()
    }

    fn forced(&self) -> Option<Region> {
        let region = self.layout.fields[self.field].region;
        let is_aside = region == Region::Reasoning || (region == Region::Ignored && self.field > 0);
        self.layout.forced.filter(|_| !is_aside)
    }

    /// Takes marked text, and gives out what is now known, in whole units.
    pub fn push(&mut self, text: &[u8], emit: &mut impl FnMut(Region, &[u8])) {
        self.scan(text, false, emit);
    }

    /// Gives out what was held back.
    pub fn finish(&mut self, emit: &mut impl FnMut(Region, &[u8])) {
        self.scan(&[], true, emit);
        let region = self.layout.fields[self.field].region;
        if !self.layout.strips_ends && region == Region::Content {
            emit(region, &self.spaces);
        }
    }

    fn scan(&mut self, text: &[u8], is_end: bool, emit: &mut impl FnMut(Region, &[u8])) {
        let text = [&self.pending, text].concat();
        let mut rest = &text[..];
        while let Some(unit) = markers::units(rest).next() {
            if let Some(region) = self.settled {
                emit(region, std::mem::take(&mut rest));
                continue;
            }
            match self.delimiter_at(rest, is_end) {
                (Match::Maybe, _) => break,
                (Match::No, _) if self.take(unit, emit) => rest = &rest[unit.len()..],
                (Match::No, _) => {}
                (Match::Yes(_), Next::Calls) => self.settled = Some(Region::Calls),
                (Match::Yes(len), Next::Field(field)) => {
                    rest = &rest[len..];
                    self.field = field;
                    self.spaces.clear();
                    self.is_after_delimiter = true;
                    self.gap = 0;
                }
            }
        }
        self.pending = rest.to_vec();
    }

    fn delimiter_at(&self, text: &[u8], is_end: bool) -> (Match, Next) {
        let Layout { fields, calls, .. } = &*self.layout;
        let opens = fields.iter().enumerate().map(|(index, it)| (&it.open, Next::Field(index)));
        let opens = opens.chain([(calls, Next::Calls)]).filter(|_| self.field == 0);
        // A constrained answer may start with what would close it.
        let close = [(&fields[self.field].close, Next::Field(0))];
        let close = close.into_iter().filter(|_| self.forced().is_none());
        let mut best = (Match::No, Next::Field(0));
        for (delimiter, next) in opens.chain(close) {
            match (delimiter.as_ref().map(|it| it.starts(text, is_end)), best.0) {
                (Some(Match::Maybe), _) => return (Match::Maybe, next),
                (Some(Match::Yes(len)), Match::Yes(longest)) if len <= longest => {}
                (Some(found @ Match::Yes(_)), _) => best = (found, next),
                (Some(Match::No) | None, _) => {}
            }
        }
        best
    }

    /// False if the unit starts the constrained answer, and so is still to be given out.
    fn take(&mut self, unit: &[u8], emit: &mut impl FnMut(Region, &[u8])) -> bool {
        if let Some(region) = self.forced() {
            self.gap += 1;
            self.settled = (unit != b"\n" || self.gap > LONGEST_GAP).then_some(region);
            return self.settled.is_none();
        }
        let Field { region, strips, .. } = self.layout.fields[self.field];
        if !(strips && unit[0].is_ascii_whitespace()) {
            emit(region, &std::mem::take(&mut self.spaces));
            emit(region, unit);
            self.is_after_delimiter = false;
        } else if !self.is_after_delimiter {
            self.spaces.push(unit[0]);
        }
        true
    }
}
