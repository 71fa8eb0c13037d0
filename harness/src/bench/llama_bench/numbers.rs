//! Numbers as spreadsheets write them in any language.

use anyhow::{Result, bail};

const MARKS: [char; 2] = ['.', ','];

/// `text` as a number, if `mark` is its decimal mark and other separators group its thousands.
fn read_with(text: &str, mark: char) -> Option<f64> {
    let (whole, fraction) = text.split_once(mark).unwrap_or((text, ""));
    let is_separator = |c: char| MARKS.contains(&c) || c.is_whitespace() || "'’".contains(c);
    let mut groups = whole.split(is_separator);
    let first = groups.next()?.trim_start_matches('-');
    let can_lead = (1..=3).contains(&first.len()) && !first.starts_with('0');
    if !groups.all(|group| can_lead && group.len() == 3 && !group.contains(['e', 'E'])) {
        return None;
    }
    let point = if fraction.is_empty() { "" } else { "." };
    [&whole.replace(is_separator, ""), point, fraction].concat().parse().ok()
}

/// The decimal mark that `text` shows, if it reads only one way.
pub fn decimal_mark(text: &str) -> Option<char> {
    match MARKS.map(|mark| read_with(text, mark).is_some()) {
        [true, false] => Some('.'),
        [false, true] => Some(','),
        _ => None,
    }
}

/// `mark` decides only where both readings are possible, as for 1,234.
pub fn read(text: &str, mark: Option<char>) -> Result<f64> {
    if let Ok(whole) = text.parse::<i64>() {
        return Ok(whole as f64);
    }
    match (MARKS.map(|mark| read_with(text, mark)), mark) {
        ([None, None], _) => bail!("found {text:?}, expected a number"),
        ([Some(number), None] | [None, Some(number)], _) => Ok(number),
        ([Some(number), _], Some('.')) | ([_, Some(number)], Some(_)) => Ok(number),
        ([Some(first), Some(second)], None) if first == second => Ok(first),
        ([Some(first), Some(second)], None) => bail!(
            "{text} is ambiguous: it may be {first} or {second}; save the file with more \
             decimals and no thousands separators, or give llama-bench's own output"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_decimal_mark_is_read_and_a_doubt_is_named() {
        for (text, expected) in [
            ("350,020585", 350.020585),
            ("0,125", 0.125),
            ("1.234,5", 1234.5),
            ("1,234.5", 1234.5),
            ("1\u{a0}234,5", 1234.5),
            ("134.515.008", 134515008.0),
            ("1,35E+11", 1.35e11),
            ("1E+3", 1000.0),
            ("-1", -1.0),
        ] {
            assert_eq!(read(text, None).unwrap(), expected, "{text}");
        }
        assert_eq!(MARKS.map(|mark| read("1,234", Some(mark)).unwrap()), [1234.0, 1.234]);
        assert!(read("1,234", None).unwrap_err().to_string().contains("1234 or 1.234"));
        assert!(["1,2,3", "12 t/s", "."].iter().all(|text| read(text, Some('.')).is_err()));
    }
}
