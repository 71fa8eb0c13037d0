//! Bounds and multiples, in the forms that llguidance gets right.

use serde_json::Value;

/// Beyond this, floats skip whole numbers.
pub(super) const LARGEST: f64 = ((1_u64 << 53) - 1) as f64;
/// Bounds are spelt out digit by digit, so none is nearer to 0 than this.
const SMALLEST: f64 = 1e-18;

/// The inclusive bound that stands for `keyword` in `schema`: llguidance lets an exclusive one
/// itself through if the other bound is near. `None` if no number within [`LARGEST`] meets it.
pub(super) fn bound(schema: &Value, keyword: &str) -> Option<(&'static str, f64)> {
    let (name, exclusive, inward) = match keyword {
        "minimum" | "exclusiveMinimum" => ("minimum", "exclusiveMinimum", 1.0),
        _ => ("maximum", "exclusiveMaximum", -1.0),
    };
    // From here on it is a lower bound.
    let mut lowest = (inward * schema[keyword].as_f64()?).max(-LARGEST);
    // In draft 4, the exclusive keyword is a flag.
    if keyword == exclusive || schema[exclusive] == true {
        let scale = ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"].iter();
        let scale = scale.filter_map(|it| Some((inward * schema[it].as_f64()? - lowest).abs()));
        let range = scale.filter(|&range| range > 0.0).fold(1.0, f64::min);
        let step = 10_f64.powf(range.log10().floor() - 9.0).max(lowest.abs() * 1e-13);
        lowest = decimal(lowest + step).max(lowest.next_up());
    }
    // With more digits than the multiples have, it may allow none of them.
    if let Some(unit) = schema["multipleOf"].as_f64().filter(|_| lowest.abs() < 1e12) {
        let mut multiples = [0.0, 1.0, 2.0]
            .map(|more| decimal(((lowest / unit).floor() + more) * unit))
            .into_iter();
        lowest = multiples.find(|&multiple| multiple >= lowest).unwrap_or(lowest);
    }
    if lowest != 0.0 && lowest.abs() < SMALLEST {
        lowest = if lowest > 0.0 { SMALLEST } else { 0.0 };
    }
    // Adding zero turns -0 into 0.
    (lowest <= LARGEST).then_some((name, inward * lowest + 0.0))
}

/// Without the error of a sum or a product.
fn decimal(number: f64) -> f64 {
    format!("{number:.14e}").parse().unwrap_or(number)
}

/// Whether it has at most so many digits, around or after its point. llguidance's remainders have
/// 32 bits.
pub(super) fn is_short_multiple(value: &Value, digits: usize) -> bool {
    value.as_f64().filter(|&it| it > 0.0).is_some_and(|number| {
        number.to_string().trim_start_matches('0').replace('.', "").len() <= digits
    })
}
