//! Outputs in a form that no trace has, in a dump that has hooks too.

use anyhow::{Result, ensure};
use tokscope_trace::dump::Dump;
use tokscope_trace::{Precision, Sequence};

use crate::diff::{diff_outputs, limit_in_nats};
use crate::logprobs::{LogitSource, Outputs, Reader, judge_outputs};
use crate::verdict::Report;

/// They are judged only once the hooks have passed, since they inherit any fault.
pub struct BesideHooks<'a> {
    dump: &'a Dump,
    readers: Vec<Reader<'a>>,
}

impl<'a> BesideHooks<'a> {
    /// An array that `is_taken` stays among the hooks.
    pub fn of(dump: &'a Dump, is_taken: impl Fn(&str) -> bool) -> Self {
        let readers = Reader::all(dump).filter(|it| !it.can_be_a_hook() && !is_taken(it.tensor));
        Self { dump, readers: readers.collect() }
    }

    /// Whether the dump has only hooks.
    pub fn is_empty(&self) -> bool {
        self.readers.is_empty()
    }

    /// The dump without them.
    pub fn hooks(&self) -> Dump {
        let arrays: Vec<_> = self.readers.iter().flat_map(Reader::arrays).collect();
        self.dump.without(|name| arrays.contains(&name))
    }

    /// `report` is that on the hooks, and `sequence` is theirs.
    pub fn judge(
        &self,
        source: &mut dyn LogitSource,
        sequence: &Sequence,
        report: &mut Report,
    ) -> Result<()> {
        for reader in &self.readers {
            if !report.passed() {
                break;
            }
            let outputs = read(reader, sequence, report.precision())
                .and_then(|mut it| it.fit_to(source.vocab_size()).map(|()| it));
            match outputs {
                Ok(it) => report.add_outputs(reader.tensor, judge_outputs(source, it, None)?),
                Err(error) => leave_out(reader, &error, report),
            }
        }
        Ok(())
    }

    /// The same for `diff`, where a side that has none gives its `logits`. `limit` is the hooks'.
    pub fn compare(
        sides: [&Self; 2],
        sequences: [&Sequence; 2],
        limit: Option<f64>,
        report: &mut Report,
    ) {
        let judged = usize::from(!sides[1].is_empty());
        let other = sides[1 - judged];
        let logits = Reader::of(other.dump);
        for reader in &sides[judged].readers {
            if !report.passed() {
                break;
            }
            let namesake = other.readers.iter().find(|it| it.tensor == reader.tensor);
            let compared = || {
                let Some(peer) = namesake.or(logits.as_ref()) else {
                    anyhow::bail!("{} has no `logits` to compare with", other.dump.name)
                };
                let mut readers = [peer, reader];
                readers.rotate_left(1 - judged);
                let side = |at: usize| read(readers[at], sequences[at], report.precision());
                diff_outputs([side(0)?, side(1)?], limit.map(limit_in_nats))
            };
            match compared() {
                Ok(outputs) => report.add_outputs(reader.tensor, outputs),
                Err(error) => leave_out(reader, &error, report),
            }
        }
    }
}

fn read(reader: &Reader<'_>, sequence: &Sequence, precision: Precision) -> Result<Outputs> {
    let outputs = reader.outputs(Some(precision), Some(sequence.tokens.clone()))?;
    ensure!(outputs.sequence.tokens == sequence.tokens, "its tokens are not those of the hooks");
    Ok(Outputs { sequence: sequence.clone(), ..outputs })
}

/// Beside hooks, an array of that name may hold something else, such as one value for each token.
fn leave_out(reader: &Reader<'_>, error: &anyhow::Error, report: &mut Report) {
    report.leave_unchecked([format!("`{}` went unjudged: {error:#}", reader.tensor)]);
}
