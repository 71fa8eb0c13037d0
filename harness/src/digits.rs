//! Writes values of any size and sign for reading.

/// To so many significant digits, with an exponent only where that is shorter.
pub fn significant(value: f64, digits: usize) -> String {
    if value == 0.0 || !value.is_finite() {
        return value.to_string();
    }
    match value.abs().log10().floor() as i32 {
        exponent @ -3..=4 => {
            format!("{value:.*}", (digits as i32 - 1 - exponent).max(0) as usize)
        }
        _ => format!("{value:.*e}", digits - 1),
    }
}
