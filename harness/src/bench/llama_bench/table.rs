//! llama-bench's CSV, as it wrote it or as a spreadsheet saved it again.

use std::io::Cursor;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use csv::StringRecord;
use serde_json::{Map, Value};

use super::{Output, line_at, numbers};

const SPEED: &str = "avg_ts";
const DECIMALS: [&str; 2] = [SPEED, "stddev_ts"];
const INTEGERS: [&str; 9] = [
    "build_number",
    "model_n_params",
    "n_batch",
    "n_ubatch",
    "n_gpu_layers",
    "n_prompt",
    "n_gen",
    "n_depth",
    "n_threads",
];
const FLAGS: [&str; 4] = ["flash_attn", "no_op_offload", "metal", "gpu_blas"];
const TEXTS: [&str; 9] = [
    "build_commit",
    "cpu_info",
    "gpu_info",
    "backends",
    "devices",
    "model_filename",
    "model_type",
    "type_k",
    "type_v",
];

/// A header, and the rows up to the next one. Another build's run may have other columns.
struct Run {
    place: Range<usize>,
    delimiter: u8,
}

pub fn parse(text: &str) -> Result<Output> {
    let runs = runs(text);
    let mut output = Output::default();
    let first = runs.first().with_context(|| format!("no line names an `{SPEED}` column"))?;
    match text[..first.place.start].lines().find(|line| !is_blank(line)) {
        Some(line) if text[first.place.start..].starts_with(line) => output.cuts.add(0),
        Some(_) => output.other_text.add(0),
        None => {}
    }
    for run in &runs {
        run.read(text, &mut output)?;
    }
    Ok(output)
}

pub fn has_header(text: &str) -> bool {
    // In JSON, a colon follows the name.
    let mut after_name = text.split(SPEED).skip(1).map(|rest| rest.trim_start_matches('"'));
    after_name.any(|rest| !rest.starts_with(':')) && !runs(text).is_empty()
}

/// Nothing but delimiters, or the line that tells Excel which one is used.
fn is_blank(line: &str) -> bool {
    let line = line.trim_matches(|c: char| c.is_whitespace() || ",;\"\u{feff}".contains(c));
    line.is_empty() || line.eq_ignore_ascii_case("sep=")
}

fn runs(text: &str) -> Vec<Run> {
    let mut runs = Vec::<Run>::new();
    let mut offset = 0;
    let mut last_header = "";
    for line in text.split_inclusive(['\n', '\r']) {
        if let Some(delimiter) = header_delimiter(line) {
            let start = header_start(line, last_header);
            last_header = line[start..].trim_end();
            if let Some(earlier) = runs.last_mut() {
                earlier.place.end = offset + start;
            }
            runs.push(Run { place: offset + start..text.len(), delimiter });
        }
        offset += line.len();
    }
    runs
}

fn header_delimiter(line: &str) -> Option<u8> {
    let names_speed = |delimiter: &u8| {
        let mut names = line.split(char::from(*delimiter));
        line.contains(char::from(*delimiter))
            && names.any(|name| name.trim().trim_matches('"') == SPEED)
    };
    line.contains(SPEED).then(|| b",;\t".iter().copied().find(names_speed))?
}

/// A run that was appended to a cut one starts in the middle of a line.
fn header_start(line: &str, last_header: &str) -> usize {
    const FIRST_NAME: &str = "build_commit,";
    let repeated = line.trim_end().strip_suffix(last_header).filter(|_| !last_header.is_empty());
    let own = line.rfind(FIRST_NAME).filter(|&start| {
        let before = &line[..start];
        // Otherwise it follows columns that the user added.
        !before.ends_with(',') || before.starts_with('"') || before.starts_with(FIRST_NAME)
    });
    repeated.map(str::len).or(own).unwrap_or(0)
}

impl Run {
    fn read(&self, text: &str, output: &mut Output) -> Result<()> {
        let own = &text[self.place.clone()];
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(self.delimiter).flexible(true);
        let mut reader = builder.from_reader(Cursor::new(own));
        let names: Vec<_> = reader.headers()?.iter().map(|name| name.trim().to_owned()).collect();
        let width = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let speed_column = names.iter().position(|name| name == SPEED).unwrap_or(0);
        let first_row = reader.position().clone();
        if !own.contains(['\n', '\r']) {
            output.cuts.add(self.place.start);
        }

        let mut record = StringRecord::new();
        let mut marks = Vec::new();
        while reader.read_record(&mut record)? {
            let decimals =
                names.iter().zip(&record).filter(|(name, _)| DECIMALS.contains(&&***name));
            for mark in decimals.filter_map(|(_, cell)| numbers::decimal_mark(cell.trim())) {
                marks.extend((!marks.contains(&mark)).then_some(mark));
            }
        }
        reader.seek(first_row)?;

        let mut start = reader.position().byte() as usize;
        while reader.read_record(&mut record)? {
            let end = reader.position().byte() as usize;
            let line = own[start..end].trim_start_matches(['\n', '\r']);
            let offset = self.place.start + end - line.len();
            start = end;
            if is_blank(line) && line.matches('"').count().is_multiple_of(2) {
                continue;
            }
            let is_closed = line.ends_with(['\n', '\r', '"']);
            let is_cut = record.len() < width
                || record[speed_column].trim().is_empty()
                || (end == own.len() && line.matches('"').count() % 2 == 1)
                || (!is_closed
                    && record.len() == width
                    && record[width - 1].is_empty()
                    && line.starts_with('"'))
                || (!is_closed && self.place.end < text.len());
            if is_cut {
                output.cuts.add(offset);
                continue;
            }
            output.is_open_ended = !is_closed;
            self.fields(&names, &record, &marks)
                .and_then(|fields| output.push(fields))
                .with_context(|| format!("line {}", line_at(text, offset)))?;
        }
        Ok(())
    }

    /// The row as llama-bench's JSON has it. `marks` are the decimal marks that the run shows.
    fn fields(&self, names: &[String], record: &StringRecord, marks: &[char]) -> Result<Value> {
        ensure!(
            record.iter().skip(names.len()).all(|cell| cell.trim().is_empty()),
            "found {} values under {} names; put values that hold the delimiter in quotes",
            record.len(),
            names.len()
        );
        let mut fields = Map::new();
        for (name, cell) in names.iter().zip(record).map(|(name, cell)| (&**name, cell.trim())) {
            let mark = match marks {
                [mark] => Some(*mark),
                // As llama-bench writes it.
                [] if self.delimiter == b',' && cell.contains('.') => Some('.'),
                _ => None,
            };
            let number = || numbers::read(cell, mark).with_context(|| name.to_owned());
            let value = match name {
                _ if cell.is_empty() => continue,
                _ if TEXTS.contains(&name) => cell.into(),
                _ if FLAGS.contains(&name) => {
                    serde_json::from_str(&cell.to_lowercase()).unwrap_or(cell.into())
                }
                _ if DECIMALS.contains(&name) || INTEGERS.contains(&name) => match number()? {
                    whole if whole.fract() == 0.0 => (whole as i64).into(),
                    number => number.into(),
                },
                "avg_ns" => number().ok().into(),
                _ => continue,
            };
            fields.insert(name.into(), value);
        }
        refuse_lost_point(&fields)?;
        Ok(fields.into())
    }
}

/// A spreadsheet that expects decimal commas opens 350.020585 as 350020585. The time shows it.
fn refuse_lost_point(fields: &Map<String, Value>) -> Result<()> {
    let number = |name| fields.get(name).and_then(Value::as_f64);
    let tokens = number("n_prompt").unwrap_or(0.0) + number("n_gen").unwrap_or(0.0);
    let timed = number("avg_ns").map(|nanoseconds| 1e9 * tokens / nanoseconds);
    if let Some((stated, timed)) = fields.get(SPEED).and_then(Value::as_u64).zip(timed) {
        ensure!(
            (stated as f64) < 1e5 * timed.max(1.0),
            "{SPEED} is {stated}, but avg_ns gives {timed:.1} tokens a second, so a spreadsheet took \
             the decimal point for a thousands separator; give llama-bench's own output"
        );
    }
    Ok(())
}
