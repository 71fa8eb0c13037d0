//! Follows JSON a byte at a time, for what a grammar cannot say.

/// A double holds any number of this many digits, so reading it cannot round it across a bound.
const MOST_DIGITS: usize = 15;
/// In a whole number, or with the zeros that lead a fraction.
const LONGEST_NUMBER: usize = 20;
/// One more would let a number overflow.
const LONGEST_EXPONENT: usize = 2;

/// It expects text that is JSON so far. Anything outside of brackets and strings is passed by.
#[derive(Clone, Debug, Default)]
pub(crate) struct JsonScanner {
    /// For each open bracket, where its keys start; `None` for an array.
    brackets: Vec<Option<usize>>,
    /// Hashes of the keys of the open objects.
    keys: Vec<u64>,
    expects_key: bool,
    string: Option<Text>,
    number: Number,
}

#[derive(Clone, Debug, Default)]
struct Text {
    hash: u64,
    is_escaped: bool,
}

#[derive(Clone, Debug, Default)]
struct Number {
    digits: usize,
    significant: usize,
    has_point: bool,
    exponent: Option<usize>,
}

impl JsonScanner {
    /// Whether it is inside a string, an array or an object.
    pub fn is_inside(&self) -> bool {
        self.string.is_some() || !self.brackets.is_empty()
    }

    /// False if this byte repeats or disguises a key, or makes a number longer than programs read exactly.
    pub fn push(&mut self, byte: u8) -> bool {
        if let Some(text) = &mut self.string {
            if byte == b'"' && !text.is_escaped {
                return self.end_string();
            }
            // A key that is spelt with these slips past `patternProperties`, and past the check here.
            let is_disguise = self.expects_key && text.is_escaped && matches!(byte, b'u' | b'/');
            text.is_escaped = byte == b'\\' && !text.is_escaped;
            text.hash = (text.hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3).rotate_left(5);
            return !is_disguise;
        }
        if self.number.takes(byte) {
            return self.number.is_short();
        }
        self.number = Number::default();
        match byte {
            b'"' => self.string = Some(Text::default()),
            b'{' => self.brackets.push(Some(self.keys.len())),
            b'[' => self.brackets.push(None),
            b'}' | b']' => self.keys.truncate(self.brackets.pop().flatten().unwrap_or(usize::MAX)),
            _ => {}
        }
        if matches!(byte, b'{' | b'[' | b',' | b'}') {
            self.expects_key = byte != b'}' && matches!(self.brackets.last(), Some(Some(_)));
        }
        true
    }

    fn end_string(&mut self) -> bool {
        let hash = self.string.take().unwrap_or_default().hash;
        let first = self.brackets.last().copied().flatten();
        let Some(first) = first.filter(|_| std::mem::take(&mut self.expects_key)) else {
            return true;
        };
        let is_new = !self.keys[first..].contains(&hash);
        self.keys.push(hash);
        is_new
    }
}

impl Number {
    fn takes(&mut self, byte: u8) -> bool {
        match (byte, &mut self.exponent) {
            (b'0'..=b'9', Some(digits)) => *digits += 1,
            (b'0'..=b'9', None) => {
                self.digits += 1;
                self.significant += usize::from(self.significant > 0 || byte != b'0');
            }
            (b'.', None) if self.digits > 0 => self.has_point = true,
            (b'e' | b'E', None) if self.digits > 0 => self.exponent = Some(0),
            (b'+' | b'-', Some(0)) => {}
            _ => return false,
        }
        true
    }

    fn is_short(&self) -> bool {
        self.digits <= LONGEST_NUMBER
            && (self.significant <= MOST_DIGITS || !self.has_point)
            && self.exponent <= Some(LONGEST_EXPONENT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_keys_and_long_numbers_are_found_at_their_byte() {
        for (text, fault) in [
            (r#"{"a": {"a": ["a", "a"], "b": "b"}, "b": [{"a": 1}, {"a": 2}]}"#, None),
            (r#"{"a\"": 1, "a": "1e999", "\\": 0.000123456789012345e-99}"#, None),
            (r#"{"a": {}, "b": [], "a": 1}"#, Some(21)),
            ("[0.9999999999999999]", Some(18)),
            ("1e999", Some(4)),
            (r#"{"a": "\u0061", "\u0061": 1}"#, Some(18)),
        ] {
            let mut scanner = JsonScanner::default();
            assert_eq!(text.bytes().position(|byte| !scanner.push(byte)), fault, "{text}");
            assert!(fault.is_some() || !scanner.is_inside());
        }
    }
}
