//! GGUF's metadata values. They stay in the mapped file until they are asked for.

use std::collections::BTreeMap;

use tokscope_base::bytes::Bytes;

pub(crate) const STRING: u32 = 8;
pub(crate) const ARRAY: u32 = 9;
const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
const F64: u32 = 12;

/// Bytes in a value of a numeric or boolean kind.
pub(crate) fn scalar_size(kind: u32) -> Option<usize> {
    match kind {
        0 | 1 | BOOL => Some(1),
        2 | 3 => Some(2),
        U32 | I32 | F32 => Some(4),
        10 | 11 | F64 => Some(8),
        _ => None,
    }
}

/// A kind, and an encoding that is known to be complete.
#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub kind: u32,
    pub encoded: Bytes,
}

impl Value {
    pub fn u32(value: usize) -> Self {
        Self { kind: U32, encoded: (value as u32).to_le_bytes().to_vec().into() }
    }

    pub fn f32(value: f32) -> Self {
        Self { kind: F32, encoded: value.to_le_bytes().to_vec().into() }
    }

    pub fn bool(value: bool) -> Self {
        Self { kind: BOOL, encoded: vec![u8::from(value)].into() }
    }

    pub fn string(text: &str) -> Self {
        let mut encoded = Vec::new();
        push_string(text, &mut encoded);
        Self { kind: STRING, encoded: encoded.into() }
    }

    pub fn strings(items: &[String]) -> Self {
        Self::array(STRING, items, |item, out| push_string(item, out))
    }

    pub fn i32s(items: &[i32]) -> Self {
        Self::array(I32, items, |item, out| out.extend(item.to_le_bytes()))
    }

    pub fn f32s(items: &[f32]) -> Self {
        Self::array(F32, items, |item, out| out.extend(item.to_le_bytes()))
    }

    pub fn bools(items: &[bool]) -> Self {
        Self::array(BOOL, items, |item, out| out.push(u8::from(*item)))
    }

    fn array<T>(kind: u32, items: &[T], push: impl Fn(&T, &mut Vec<u8>)) -> Self {
        let mut encoded = [&kind.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
        items.iter().for_each(|item| push(item, &mut encoded));
        Self { kind: ARRAY, encoded: encoded.into() }
    }

    /// Any number or boolean. Integers above 2⁵³ lose their last digits.
    pub fn as_number(&self) -> Option<f64> {
        number(self.kind, &self.encoded)
    }

    pub fn as_str(&self) -> Option<&str> {
        (self.kind == STRING).then(|| str::from_utf8(&self.encoded[8..]).ok())?
    }

    /// The kind of an array's items, and their encodings.
    fn items(&self) -> Option<(u32, &[u8])> {
        let (kind, rest) = self.encoded.split_first_chunk().filter(|_| self.kind == ARRAY)?;
        Some((u32::from_le_bytes(*kind), &rest[8..]))
    }

    pub fn each_string(&self) -> Option<impl Iterator<Item = &[u8]>> {
        let (_, mut rest) = self.items().filter(|(kind, _)| *kind == STRING)?;
        Some(std::iter::from_fn(move || {
            let text;
            let (len, after) = rest.split_first_chunk()?;
            (text, rest) = after.split_at(u64::from_le_bytes(*len) as usize);
            Some(text)
        }))
    }

    pub fn as_strings(&self) -> Option<Vec<&str>> {
        self.each_string()?.map(|text| str::from_utf8(text).ok()).collect()
    }

    /// The first `kept` items, if it is a list of `len` numbers or flags.
    pub fn shortened(&self, len: usize, kept: usize) -> Option<Self> {
        let (kind, bytes) = self.items()?;
        let items: Vec<_> = bytes.chunks_exact(scalar_size(kind)?).collect();
        (items.len() == len)
            .then(|| Self::array(kind, &items[..kept], |item, out| out.extend(*item)))
    }

    pub fn as_numbers(&self) -> Option<Vec<f64>> {
        let (kind, items) = self.items()?;
        items.chunks_exact(scalar_size(kind)?).map(|item| number(kind, item)).collect()
    }
}

impl std::fmt::Display for Value {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.as_number(), self.as_str()) {
            (Some(number), _) => write!(f, "{number}"),
            (_, Some(text)) => write!(f, "{:?}", text.chars().take(60).collect::<String>()),
            _ if self.kind == ARRAY => f.write_str("a list"),
            _ => f.write_str("text that is not UTF-8"),
        }
    }
}

pub(crate) fn push_string(text: &str, out: &mut Vec<u8>) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.as_bytes());
}

fn number(kind: u32, bytes: &[u8]) -> Option<f64> {
    let size = scalar_size(kind)?;
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let unused = 64 - 8 * size;
    Some(match kind {
        F32 => f64::from(f32::from_bits(bits as u32)),
        F64 => f64::from_bits(bits),
        1 | 3 | I32 | 11 => ((bits << unused) as i64 >> unused) as f64,
        _ => bits as f64,
    })
}

/// A file's keys and values. The getters give `None` for a missing key, and an error for a value
/// of the wrong kind.
#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata(pub BTreeMap<String, Value>);

type Found<T> = Result<Option<T>, String>;

impl Metadata {
    pub fn set(&mut self, key: &str, value: Value) {
        self.0.insert(key.to_owned(), value);
    }

    fn get<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Found<T> {
        let wrong =
            |value| format!("`{key}` is {value}, expected {expected}; convert the model again");
        self.0.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn number(&self, key: &str) -> Found<f64> {
        self.get(key, "a number", Value::as_number)
    }

    /// A count may also be given once for each layer, if all are the same.
    pub fn count(&self, key: &str) -> Found<usize> {
        self.get(key, "a whole number, the same in every layer", |value| {
            let numbers = value.as_numbers().or_else(|| Some(vec![value.as_number()?]))?;
            let first = *numbers.first()?;
            let whole = first >= 0.0 && first.fract() == 0.0;
            (whole && numbers.iter().all(|&number| number == first)).then_some(first as usize)
        })
    }

    pub fn flag(&self, key: &str) -> Found<bool> {
        self.get(key, "true or false", |value| Some(value.as_number()? != 0.0))
    }

    pub fn text(&self, key: &str) -> Found<&str> {
        self.get(key, "text", Value::as_str)
    }

    pub fn strings(&self, key: &str) -> Found<Vec<&str>> {
        self.get(key, "a list of UTF-8 strings", Value::as_strings)
    }

    pub fn numbers(&self, key: &str) -> Found<Vec<f64>> {
        self.get(key, "a list of numbers", Value::as_numbers)
    }

    /// Calls one of the getters, for a key that must be there.
    pub fn need<'a, T>(
        &'a self,
        key: &str,
        get: impl Fn(&'a Self, &str) -> Found<T>,
    ) -> Result<T, String> {
        get(self, key)?
            .ok_or_else(|| format!("`{key}` is missing from the metadata; convert the model again"))
    }
}
