//! Writes values of any size and sign for reading.

/// To so many significant digits, with an exponent only for the very large and the very small.
pub fn significant(value: f64, digits: usize) -> String {
    if value == 0.0 || !value.is_finite() {
        return value.to_string();
    }
    let scientific = format!("{value:.*e}", digits - 1);
    // The exponent after rounding, which may carry.
    match scientific.rsplit_once('e').and_then(|(_, exponent)| exponent.parse().ok()) {
        Some(exponent @ -3..=4) => {
            format!("{value:.*}", (digits as i32 - 1 - exponent).max(0) as usize)
        }
        _ => scientific,
    }
}
