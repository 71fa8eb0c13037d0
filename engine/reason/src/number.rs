//! Finds numbers in prose, and spells each in one way, so that equal ones are equal as text.

use crate::pattern::fixed;

/// Digits, with any commas between thousands and any decimals.
pub const DIGITS: &str =
    r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?-u:\b)(?:\.[0-9]+)?|[0-9]+(?:\.[0-9]+)?|\.[0-9]+)";

/// With LaTeX's fractions and separators as plain text has them.
pub fn without_latex(text: &str) -> String {
    let text = text.replace("{,}", ",").replace("\\,", "").replace("\\!", "");
    fixed!(r"([0-9]?)\\[dt]?frac\{(-?[0-9]+)\}\{([0-9]+)\}")
        .replace_all(&text, |it: &regex::Captures<'_>| {
            format!("{}{}{}/{}", &it[1], if it[1].is_empty() { "" } else { " " }, &it[2], &it[3])
        })
        .into()
}

/// Each with its place in the text. An exponent, as in m^2, is none.
fn found(text: &str) -> impl Iterator<Item = (std::ops::Range<usize>, String)> {
    let numbers = fixed!(&format!(
        r"([-−])?[$€£]?({DIGITS})(?:([eE][-+]?[0-9]{{1,2}})(?-u:\b)|(?: ([0-9]{{1,2}}))?/([1-9][0-9]*))?"
    ));
    numbers.captures_iter(text).filter_map(|parts| {
        let place = parts.get(0)?.range();
        let before = &text[..place.start];
        // The dash in "5-3" is no sign, and the stop in "end.5" no decimal point.
        let follows_word = before.ends_with(|c: char| c.is_alphanumeric() || ").".contains(c));
        let digits = if follows_word { parts[2].trim_start_matches('.') } else { &parts[2] };
        let size = match [3, 4, 5].map(|at| parts.get(at).map(|it| it.as_str())) {
            [Some(exponent), ..] => value(&format!("{digits}{exponent}")).to_string(),
            [_, Some(part), Some(divisor)] => {
                (value(digits) + value(part) / value(divisor)).to_string()
            }
            [.., Some(divisor)] => (value(digits) / value(divisor)).to_string(),
            _ => plain(digits),
        };
        let is_negative = parts.get(1).is_some() && !follows_word && size != "0";
        let is_exponent = before.ends_with('^') || before.ends_with("^{");
        (!is_exponent).then(|| (place, if is_negative { format!("-{size}") } else { size }))
    })
}

pub fn first(text: &str) -> Option<String> {
    found(text).next().map(|(_, number)| number)
}

/// Not the number of a list's item, or of a step.
pub fn last(text: &str) -> Option<String> {
    let text = fixed!(r"\n[ #*]*(?:Step [0-9]+|[0-9]{1,2}[.)] )").replace_all(text, "\n");
    found(&text).last().map(|(_, number)| number)
}

pub fn values(text: &str) -> impl Iterator<Item = f64> {
    found(text).map(|(_, number)| value(&number))
}

/// If the text is one number and nothing else.
pub fn whole(text: &str) -> Option<String> {
    found(text).next().filter(|(place, _)| place.len() == text.len()).map(|(_, number)| number)
}

/// Of what [`DIGITS`] matches.
fn value(digits: &str) -> f64 {
    digits.replace(',', "").parse().unwrap_or(f64::NAN)
}

/// It stays text, so that long integers keep every digit.
fn plain(digits: &str) -> String {
    let digits = digits.replace(',', "");
    let (whole, decimals) = digits.split_once('.').unwrap_or((&digits, ""));
    let whole = Some(whole.trim_start_matches('0')).filter(|it| !it.is_empty()).unwrap_or("0");
    match decimals.trim_end_matches('0') {
        "" => whole.into(),
        decimals => format!("{whole}.{decimals}"),
    }
}

/// A computed value, without the noise of binary fractions.
pub fn shown(value: f64) -> String {
    let size = plain(&format!("{:.9}", value.abs()));
    if value < 0.0 && size != "0" { format!("-{size}") } else { size }
}
