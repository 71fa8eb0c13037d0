//! Finds the outputs in a dump.

use anyhow::{Context, Result, anyhow, bail, ensure};
use itertools::Itertools;
use tokscope_trace::dump::Dump;
use tokscope_trace::{Precision, Sequence};

use super::observed::{Scale, Values, is_normalised};
use super::outputs::Outputs;

/// Arrays of values, the most telling first, with their scales and whether they are lists.
const VALUES: [(&str, Scale, bool); 5] = [
    ("logits", Scale::Logits, false),
    ("logprobs", Scale::Logprobs, false),
    ("log_probs", Scale::Logprobs, false),
    ("top_logprobs", Scale::Logprobs, true),
    ("top_logits", Scale::Logits, true),
];
const TOP_IDS: [&str; 3] = ["top_ids", "top_indices", "top_tokens"];
const ROWS: [&str; 4] = ["rows", "logit_rows", "logit_indices", "logit_positions"];
/// The values are held in memory twice, as f32.
const MOST_VALUES: usize = 1 << 29;

impl Outputs {
    /// `None` if the dump has other activations too, or is an ordinary trace of `logits`.
    /// `tokens` is asked only if the dump has none.
    pub fn read(
        dump: &Dump,
        vocab_size: usize,
        precision: Option<Precision>,
        tokens: impl FnOnce() -> Result<Option<Vec<u32>>>,
    ) -> Result<Option<Self>> {
        let Some(reader) = Reader::of(dump).filter(Reader::has_only_outputs) else {
            return Ok(None);
        };
        let tokens = if dump.tokens_name().is_some() { None } else { tokens()? };
        if reader.is_trace(Some(vocab_size), tokens.as_ref().map(Vec::len)) {
            return Ok(None);
        }
        reader.outputs(precision, tokens).map(Some)
    }

    /// A reference and a candidate, unless both are ordinary traces. `precision` is the candidate's.
    pub fn pair(dumps: [&Dump; 2], precision: Option<Precision>) -> Result<Option<[Self; 2]>> {
        let readers = dumps.map(Reader::of);
        let needs_this = |side: usize| {
            let width = readers[1 - side].as_ref().and_then(|other| Some(other.size().ok()?[1]));
            readers[side]
                .as_ref()
                .is_some_and(|it| it.has_only_outputs() && !it.is_trace(width, None))
        };
        if !needs_this(0) && !needs_this(1) {
            return Ok(None);
        }
        let read = |side: usize, precision| {
            let reader = readers[side].as_ref().with_context(|| {
                format!(
                    "{}: found no `logits` to compare with the outputs in {}; record them",
                    dumps[side].name,
                    dumps[1 - side].name
                )
            })?;
            reader.outputs(precision, None)
        };
        Ok(Some([read(0, None)?, read(1, precision)?]))
    }
}

pub(crate) struct Reader<'a> {
    dump: &'a Dump,
    /// The array of values.
    pub tensor: &'static str,
    scale: Scale,
    is_list: bool,
}

impl<'a> Reader<'a> {
    pub fn of(dump: &'a Dump) -> Option<Self> {
        Self::all(dump).next()
    }

    /// One for each of the dump's arrays of values.
    pub fn all(dump: &'a Dump) -> impl Iterator<Item = Self> {
        let found = VALUES.into_iter().filter(|(name, ..)| dump.names().any(|it| it == *name));
        found.map(move |(tensor, scale, is_list)| Self { dump, tensor, scale, is_list })
    }

    /// The arrays that it reads, but for the inputs.
    pub fn arrays(&self) -> impl Iterator<Item = &'static str> {
        let ids = self.first_of(&TOP_IDS).filter(|_| self.is_list);
        [self.tensor].into_iter().chain(ids).chain(self.first_of(&ROWS))
    }

    /// Whether it is raw `logits` that no array of rows goes with, which a trace can hold.
    pub fn can_be_a_hook(&self) -> bool {
        let Ok([count, width]) = self.size() else { return self.tensor == "logits" };
        let rows = self.first_of(&ROWS).and_then(|name| self.integers(name).ok());
        self.tensor == "logits"
            && rows.is_none_or(|rows| rows.len() != count)
            && !self.starts_normalised(width)
    }

    fn has_only_outputs(&self) -> bool {
        let is_output = |name: &str| VALUES.iter().any(|(known, ..)| *known == name);
        let is_activation = |name: &str| {
            !is_output(name)
                && ![&["tokens"][..], &TOP_IDS, &ROWS, &["attention_mask"]].concat().contains(&name)
                && self.dump.precision(name).is_some()
        };
        !self.dump.names().any(is_activation)
    }

    /// Whether it has raw `logits` for each of its tokens, and of this width if one is known.
    fn is_trace(&self, width: Option<usize>, given_tokens: Option<usize>) -> bool {
        let Ok(size) = self.size() else { return self.tensor == "logits" };
        let tokens = self.dump.tokens_name().and_then(|name| self.dump.shape(name));
        self.tensor == "logits"
            && tokens
                .and_then(|it| it.last().copied())
                .or(given_tokens)
                .is_none_or(|it| it == size[0])
            && self.dump.shape(self.tensor).is_some_and(|shape| shape.len() > 1)
            && width.is_none_or(|width| width == size[1])
            && self.first_of(&ROWS).is_none()
            && !self.starts_normalised(size[1])
    }

    pub fn outputs(
        &self,
        precision: Option<Precision>,
        tokens: Option<Vec<u32>>,
    ) -> Result<Outputs> {
        let Self { dump, tensor, scale, is_list } = *self;
        let read = || {
            let size @ [count, _] = self.size()?;
            let tokens = self.ids_in(dump.tokens_name())?.or(tokens).context(
                "found no token ids; save them as `tokens`, or give them to verify with --tokens",
            )?;
            let (sequence, indices) = self.sequence_and_rows(tokens, count)?;
            let rows_are_implied = indices.is_none();
            let indices =
                indices.unwrap_or_else(|| (sequence.len() - count..).take(count).collect());
            let mut rows: Vec<_> = indices.into_iter().zip(self.values(size)?).collect();
            rows.sort_by_key(|(row, _)| *row);
            let storage = dump.precision(tensor).unwrap_or(Precision::F32);
            let declared = dump.metadata().get("precision").filter(|_| precision.is_none());
            let declared = declared.map(|name| name.parse::<Precision>()).transpose();
            let declared = declared.map_err(|problem| anyhow!("{problem} with --precision"))?;
            let are_normalised = !is_list && self.starts_normalised(size[1]);
            anyhow::Ok(Outputs {
                name: dump.name.clone(),
                tensor: tensor.into(),
                sequence,
                prompt: dump.metadata().get("prompt").cloned(),
                precision: precision.or(declared).unwrap_or(storage),
                storage,
                scale: if are_normalised { Scale::Logprobs } else { scale },
                rows,
                rows_are_implied,
            })
        };
        read().map_err(|error| anyhow!("{}: {error:#}", dump.name))
    }

    fn size(&self) -> Result<[usize; 2]> {
        self.matrix(self.tensor)
    }

    fn shape(&self, name: &str) -> Result<&[usize]> {
        let problem = || anyhow!("{}", self.dump.problem(name).unwrap_or("an array is missing"));
        self.dump.shape(name).ok_or_else(problem)
    }

    /// The rows and the width of an array that may have a batch of one, or be a single row.
    fn matrix(&self, name: &str) -> Result<[usize; 2]> {
        let size = match *self.shape(name)? {
            [width] => [1, width],
            [rows, width] | [1, rows, width] | [rows, 1, width] => [rows, width],
            _ => [0, 0],
        };
        ensure!(
            (1..=MOST_VALUES).contains(&size[0].saturating_mul(size[1])),
            "`{name}` has shape {:?}, expected [rows, width] with 1 to {MOST_VALUES} values; save one sequence, or fewer rows",
            self.shape(name)?
        );
        Ok(size)
    }

    fn first_of(&self, names: &[&'static str]) -> Option<&'static str> {
        names.iter().copied().find(|name| self.dump.names().any(|found| found == *name))
    }

    fn integers(&self, name: &str) -> Result<Vec<i64>> {
        // A single index may be saved without any axis.
        if !self.shape(name)?.is_empty() {
            self.matrix(name)?;
        }
        let dtype = self.dump.dtype(name).unwrap_or_default();
        let problem = || format!("`{name}` has type {dtype}, expected an integer type");
        self.dump.integers(name).with_context(problem)
    }

    fn ids(&self, name: &str) -> Result<Vec<u32>> {
        let narrow = |id: i64| {
            u32::try_from(id)
                .map_err(|_| anyhow!("`{name}` holds {id}, expected 0 to {}", u32::MAX))
        };
        self.integers(name)?.into_iter().map(narrow).collect()
    }

    /// An array that has one id for each token.
    fn ids_in(&self, name: Option<&str>) -> Result<Option<Vec<u32>>> {
        let Some(name) = name else { return Ok(None) };
        let shape = self.shape(name)?;
        ensure!(matches!(shape, [_] | [1, _]), "`{name}` has shape {shape:?}, expected [T]");
        self.ids(name).map(Some)
    }

    /// The rows are `None` if nothing names them.
    fn sequence_and_rows(
        &self,
        tokens: Vec<u32>,
        count: usize,
    ) -> Result<(Sequence, Option<Vec<usize>>)> {
        let (tensor, len) = (self.tensor, tokens.len());
        let mut index = self.first_of(&ROWS);
        ensure!(
            count <= len,
            "`{tensor}` has {count} rows for {len} tokens; save the generated tokens in `tokens` too"
        );
        let mut sequence = Sequence::new(tokens);
        match self.ids_in(self.dump.positions_name())? {
            Some(positions) if positions.len() == len => sequence.positions = positions,
            Some(positions) if positions.len() == count => {
                index = index.or(self.dump.positions_name())
            }
            Some(other) => bail!("found {} positions, expected {len}: one a token", other.len()),
            None => {}
        }
        let Some(index) = index else { return Ok((sequence, None)) };
        let row = |stated: i64| {
            let row = if stated < 0 { stated + len as i64 } else { stated };
            let row = usize::try_from(row).ok().filter(|row| *row < len);
            row.with_context(|| format!("`{index}` holds {stated}, expected indices below {len}"))
        };
        let rows = self.integers(index)?.into_iter().map(row).collect::<Result<Vec<_>>>()?;
        ensure!(
            rows.len() == count && rows.iter().all_unique(),
            "`{index}` has {} indices, expected {count} different ones: one for each row of `{tensor}`",
            rows.len()
        );
        Ok((sequence, Some(rows)))
    }

    fn starts_normalised(&self, width: usize) -> bool {
        let Some(table) = self.dump.array(self.tensor).and_then(|array| array.flat()) else {
            return false;
        };
        let mut first = vec![0.0; width];
        table.read(0, &mut first);
        is_normalised(&first, table.precision())
    }

    fn values(&self, size: [usize; 2]) -> Result<Vec<Values>> {
        let name = self.tensor;
        let dtype = self.dump.dtype(name).unwrap_or_default();
        let problem = || format!("`{name}` has type {dtype}, expected F32, F16, BF16 or F64");
        let values = self.dump.floats(name).with_context(problem)?;
        let rows = values.chunks(size[1]).map(<[f32]>::to_vec);
        if !self.is_list {
            return Ok(rows.map(|values| Values { ids: None, values }).collect());
        }
        let ids = self.first_of(&TOP_IDS);
        let ids =
            ids.with_context(|| format!("found `{name}` but no ids; save them as `top_ids`"))?;
        let found = self.matrix(ids)?;
        ensure!(found == size, "`{ids}` has shape {found:?}, expected {size:?} like `{name}`");
        let ids = self.ids(ids)?;
        let rows = rows.zip(ids.chunks(size[1]));
        Ok(rows.map(|(values, ids)| Values { ids: Some(ids.to_vec()), values }).collect())
    }
}
