//! Recognises our files by their contents, in a folder that has no list of them.
//!
//! These are the forms that version 0.1.0 wrote. Later ones are listed, and need no entry here.

use std::fs::File;
use std::path::Path;

use serde::de::IgnoredAny;
use serde_json::Value;
use tokscope_engine::internal::Bytes;

use super::kind::{Kind, RESULTS_FILE};

const ROW_KEYS: &str = "engine board model quant threads phase tokens depth status";
const PAGE_STYLE: &str = "figure svg { max-width: 100%; min-width: 36rem; height: auto; }";
const DEVICE_COLUMNS: &str = "board|model|quant|engine|prefill, tok/s|prefill threads|decode, tok/s|\
    decode threads|first token, s|peak memory|J a token|KL|remarks";

/// A plain file's bytes. A link has none.
pub fn contents(path: &Path) -> Option<Bytes> {
    path.symlink_metadata().ok().filter(|found| found.is_file())?;
    Bytes::map_file(&File::open(path).ok()?).ok()
}

pub fn is_ours(folder: &Path, kind: Kind, name: &str, bytes: &[u8]) -> bool {
    if let Some(plot) = name.strip_suffix(".png") {
        let svg = contents(&folder.join(format!("{plot}.svg")));
        let height = svg.and_then(|svg| plot_height(str::from_utf8(&svg).ok()?));
        return height.is_some_and(|height| is_png_of_height(bytes, height));
    }
    let Ok(text) = str::from_utf8(bytes).map(str::trim_end) else { return false };
    // Text that was added at the end is the user's.
    let ends_with_line = |starts: &[&str]| {
        text.lines().last().is_some_and(|line| starts.iter().any(|it| line.starts_with(it)))
    };
    match (kind, name) {
        (Kind::Sweep, RESULTS_FILE) => is_results(text),
        (Kind::Sweep, "results.csv") => columns(text).is_some_and(|columns| {
            text.starts_with("engine,board,model,quant,kernels,exact,threads,phase,")
                && columns.iter().next_back() == Some("cell_id")
        }),
        (Kind::Sweep, "devices.csv") => columns(text).is_some_and(|columns| {
            let results = || contents(&folder.join(RESULTS_FILE));
            columns.iter().all(|column| DEVICE_COLUMNS.split('|').any(|known| known == column))
                && (text.contains(", tok/s\"")
                    || results().is_some_and(|it| str::from_utf8(&it).is_ok_and(is_results)))
        }),
        (Kind::Sweep, "results.md") => {
            text.starts_with("# Speed\n\ntokscope ")
                && text.contains(". Command: ")
                && ends_with_line(&["|", "![", "tokscope "])
        }
        (Kind::Sweep, _) if name.ends_with(".svg") => plot_height(text).is_some(),
        (Kind::Sweep | Kind::Verdict, "index.html") => {
            text.starts_with("<!doctype html>")
                && text.contains(PAGE_STYLE)
                && text.ends_with("</body>\n</html>")
                && text.contains("<title>Speed</title>") == (kind == Kind::Sweep)
        }
        (Kind::Verdict | Kind::Gate, "junit.xml") => {
            text.contains(r#"<testsuites name="tokscope""#)
                && text.ends_with("</testsuites>")
                && text.contains(r#"<testsuite name="gate""#) == (kind == Kind::Gate)
        }
        (Kind::Verdict, "report.json") => {
            has_keys(text, &["verdict", "first_failure", "failure_details", "token_count", "hooks"])
        }
        (Kind::Verdict, "report.md") => {
            let headline = text.lines().nth(2).unwrap_or_default();
            text.starts_with("## ")
                && headline.contains(" hooks, judged as ")
                && ends_with_line(&["|", "- ", "**PASS", "**FAIL"])
        }
        (Kind::Gate, "report.json") => {
            has_keys(text, &["verdict", "base", "head", "smallest_change", "kernels"])
        }
        (Kind::Gate, "report.md") => {
            text.starts_with("## Kernel speed\n\n**") && text.ends_with("</details>")
        }
        (Kind::Gate, "github-action-benchmark.json") => {
            let is_kernel =
                |it: &Value| it["extra"].as_str().is_some_and(|it| it.contains(" of the base ("));
            serde_json::from_str::<Vec<Value>>(text).is_ok_and(|all| all.iter().all(is_kernel))
        }
        (Kind::Gate, "bencher.json") => {
            let is_kernel =
                |it: &Value| it.get("time-ratio").or(it.get("instruction-ratio")).is_some();
            serde_json::from_str::<serde_json::Map<_, _>>(text)
                .is_ok_and(|all| !all.is_empty() && all.values().all(is_kernel))
        }
        _ => false,
    }
}

/// Also where they are cut short, or of a later version.
fn is_results(text: &str) -> bool {
    let is_named = text.lines().take(3).any(|line| line.starts_with(r#"  "tokscope_version": "#));
    let is_row = |row: &Value| ROW_KEYS.split(' ').all(|key| !row[key].is_null());
    let is_ours = |it: Value| {
        let has_version = it["tokscope_version"].as_str().is_some_and(|it| !it.is_empty());
        let rows = it["rows"].as_array().filter(|rows| rows.iter().all(is_row));
        it["version"].is_u64() && rows.is_some_and(|rows| has_version || !rows.is_empty())
    };
    is_named || serde_json::from_str(text.trim_start_matches('\u{feff}')).is_ok_and(is_ours)
}

fn has_keys(text: &str, keys: &[&str]) -> bool {
    serde_json::from_str::<std::collections::HashMap<String, IgnoredAny>>(text)
        .is_ok_and(|found| keys.iter().all(|key| found.contains_key(*key)))
}

/// A CSV file's header, if every row has as many fields.
fn columns(text: &str) -> Option<csv::StringRecord> {
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let columns = reader.headers().ok()?.clone();
    reader.records().all(|row| row.is_ok()).then_some(columns)
}

fn plot_height(svg: &str) -> Option<u32> {
    let (height, _) = svg.strip_prefix(r#"<svg width="900" height=""#)?.split_once('"')?;
    let has_title = svg.lines().nth(2)?.starts_with(r#"<text x="12" y="20" "#);
    height.parse().ok().filter(|_| has_title && svg.trim_end().ends_with("</svg>"))
}

/// Ours are 8-bit RGB, with no chunk between the header and the pixels.
fn is_png_of_height(bytes: &[u8], height: u32) -> bool {
    let size = [900, height].map(u32::to_be_bytes);
    let start = [b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR", size.as_flattened(), b"\x08\x02"].concat();
    bytes.starts_with(&start) && bytes.get(37..41) == Some(b"IDAT")
}
