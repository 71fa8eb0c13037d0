//! A sweep's two files of data.

use anyhow::Result;
use rayon::prelude::*;
use serde_json::Value;

use super::results::{Results, Row};
use crate::outputs::folder::{Entry, RESULTS_FILE, entry};
use crate::table::csv_text;

pub fn json(results: &Results) -> Result<Entry> {
    Ok(entry(RESULTS_FILE, serde_json::to_string_pretty(results)? + "\n"))
}

/// A column for each field of a row.
pub fn csv(results: &Results) -> Result<Entry> {
    let parts =
        results.rows.par_chunks(1000).enumerate().map(|(index, rows)| csv_part(rows, index == 0));
    Ok(entry("results.csv", parts.collect::<Result<Vec<_>>>()?.concat()))
}

fn csv_part(rows: &[Row], has_header: bool) -> Result<Vec<u8>> {
    fn cell(value: &Value) -> String {
        match value {
            Value::Null => String::new(),
            Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(";"),
            Value::String(text) => csv_text(text),
            other => other.to_string(),
        }
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (index, mut row) in rows.iter().cloned().enumerate() {
        // They are left out, and would take most of the time.
        (row.figures.profile, row.figures.conditions, row.origin.workload) = Default::default();
        row.figures.cluster = None;
        let Value::Object(mut fields) = serde_json::to_value(row)? else { continue };
        for name in ["profile", "conditions", "workload", "passage_bits_per_byte"] {
            fields.shift_remove(name);
        }
        if index == 0 && has_header {
            writer.write_record(fields.keys())?;
        }
        writer.write_record(fields.values().map(cell))?;
    }
    Ok(writer.into_inner()?)
}
