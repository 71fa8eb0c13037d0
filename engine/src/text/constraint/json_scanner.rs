//! Follows JSON a byte at a time, for what a grammar cannot say.

use std::ops::RangeInclusive;
use std::sync::Arc;

/// A double holds any number of this many digits, so reading it cannot round it across a bound.
const MOST_DIGITS: usize = 15;
/// In a whole number, or with the zeros that lead a fraction.
const LONGEST_NUMBER: usize = 20;
/// One more would let a number overflow.
const LONGEST_EXPONENT: usize = 2;
const LONGEST_WATCHED_KEY: usize = 64;

/// It expects text that is JSON so far. Anything outside of brackets and strings is passed by.
#[derive(Clone, Debug, Default)]
pub(crate) struct JsonScanner {
    /// For each open bracket, where its keys start; `None` for an array.
    brackets: Vec<Option<usize>>,
    /// The keys of the open objects, as they were written.
    keys: Vec<Arc<[u8]>>,
    expects_key: bool,
    string: Option<Text>,
    number: Number,
}

#[derive(Clone, Debug, Default)]
struct Text {
    /// Empty unless it is a key.
    key: Vec<u8>,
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
            text.key.extend(self.expects_key.then_some(byte));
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
        let key = self.string.take().unwrap_or_default().key;
        if !std::mem::take(&mut self.expects_key) {
            return true;
        }
        let is_new = self.used_keys().iter().all(|used| **used != key);
        self.keys.push(key.into());
        is_new
    }

    fn used_keys(&self) -> &[Arc<[u8]>] {
        self.brackets.last().copied().flatten().map_or(&[], |first| &self.keys[first..])
    }

    /// While the key that comes next may still turn out to be an earlier one, the bytes that could
    /// go on with it.
    pub fn undecided_key(&self) -> Option<RangeInclusive<u8>> {
        let start = self.string.as_ref().map_or(&[][..], |text| &text.key);
        let may_repeat = self.expects_key
            && start.len() < LONGEST_WATCHED_KEY
            && self.used_keys().iter().any(|used| used.starts_with(start));
        may_repeat.then_some(if self.string.is_some() { b' '..=0xf4 } else { b'"'..=b'"' })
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
