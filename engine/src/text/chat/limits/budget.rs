//! Measures a template's values, and counts what it holds and writes.

use std::collections::HashMap;
use std::sync::Arc;

use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use super::over_limit;

/// The largest value, besides twice the size of the messages and variables.
const VALUE_BYTES: usize = 8 << 20;
/// JSON that comes in has at most 128 levels.
const DEEPEST: usize = 200;
/// What each item counts for, besides its text.
pub(super) const ITEM_BYTES: usize = 32;
/// Smaller values are bounded by the fuel that it takes to make them.
const TRACKED_BYTES: usize = 64;
const SCANNED_BYTES_PER_STEP: usize = 256;
const ITEMS_PER_STEP: usize = 4;

/// The size of a value written out in full: what it holds twice counts twice.
#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    pub bytes: usize,
    pub items: usize,
    pub depth: usize,
    /// It holds a namespace or a loop, the only values that can change.
    is_mutable: bool,
}

impl Size {
    fn add(&mut self, value: &Value, depth: usize, most_bytes: usize) -> Result<(), Error> {
        self.bytes += ITEM_BYTES + value.as_str().map_or(0, str::len);
        self.items += 1;
        self.depth = self.depth.max(depth);
        if self.bytes > most_bytes {
            return Err(too_large(most_bytes));
        }
        if depth > DEEPEST {
            return Err(over_limit(format!("it builds a value over {DEEPEST} levels deep")));
        }
        let Some(object) = value.as_object() else { return Ok(()) };
        let mut add = |value: Value| self.add(&value, depth + 1, most_bytes);
        if value.kind() != ValueKind::Map {
            return object.try_iter().into_iter().flatten().try_for_each(add);
        }
        let mut pairs = object.try_iter_pairs().into_iter().flatten();
        pairs.try_for_each(|(key, value)| add(key).and_then(|()| add(value)))?;
        self.is_mutable |=
            ["::Namespace", "::Loop"].iter().any(|it| object.type_name().ends_with(it));
        Ok(())
    }
}

/// A string or list that the template has made.
struct Held {
    bytes: usize,
    is_in_use: Box<dyn Fn() -> bool + Send>,
}

pub(super) struct Budget {
    pub input_bytes: usize,
    value_bytes: usize,
    written_bytes: usize,
    /// By their addresses.
    held: HashMap<usize, Held>,
    held_bytes: usize,
    /// When `held_bytes` passes this, what is no longer in use is let go.
    next_sweep: usize,
}

impl Budget {
    pub fn for_input(context: &Value) -> Result<Self, Error> {
        let mut input = Size::default();
        input.add(context, 0, usize::MAX)?;
        Ok(Self {
            input_bytes: input.bytes,
            value_bytes: VALUE_BYTES + 2 * input.bytes,
            written_bytes: 0,
            held: HashMap::new(),
            held_bytes: 0,
            next_sweep: VALUE_BYTES,
        })
    }

    /// Pays for going through so many bytes.
    pub fn scan(&self, state: &State<'_, '_>, bytes: usize) -> Result<(), Error> {
        state.consume_fuel((bytes / SCANNED_BYTES_PER_STEP) as u64)
    }

    /// Refuses a value of this size before it is made.
    pub fn allow(&self, bytes: usize) -> Result<(), Error> {
        if bytes > self.value_bytes { Err(too_large(self.value_bytes)) } else { Ok(()) }
    }

    /// Measures a value, and pays for going through it.
    pub fn read(&self, state: &State<'_, '_>, value: &Value) -> Result<Size, Error> {
        let mut size = Size::default();
        size.add(value, 0, self.value_bytes)?;
        state.consume_fuel((size.items / ITEMS_PER_STEP) as u64)?;
        self.scan(state, size.bytes).map(|()| size)
    }

    /// A value that goes into a namespace or a loop. Holding neither, it can never hold itself.
    pub fn store(&self, state: &State<'_, '_>, value: &Value) -> Result<(), Error> {
        match self.read(state, value)?.is_mutable {
            true => {
                Err(over_limit("it assigns a namespace or a loop into another, or into itself"))
            }
            false => Ok(()),
        }
    }

    /// What a macro writes counts again when its caller writes it.
    pub fn write(&mut self, state: &State<'_, '_>, value: &Value) -> Result<(), Error> {
        self.written_bytes += self.read(state, value)?.bytes - ITEM_BYTES;
        match self.written_bytes > 2 * self.value_bytes {
            true => Err(ErrorKind::WriteFailure.into()),
            false => Ok(()),
        }
    }

    /// Counts a new value. A lazy one becomes a list, since it could hide any chain of others.
    pub fn keep(
        &mut self,
        state: &State<'_, '_>,
        value: &Value,
        may_be_deeper: bool,
    ) -> Result<Value, Error> {
        let value = match value.kind() {
            ValueKind::Iterable => {
                let items = value.try_iter()?.take(self.value_bytes / ITEM_BYTES + 1);
                let items: Vec<_> = items.collect();
                state.consume_fuel((items.len() / ITEMS_PER_STEP) as u64)?;
                Value::from(items)
            }
            _ => value.clone(),
        };
        let bytes = match value.as_str() {
            Some(text) => text.len(),
            None if may_be_deeper => self.read(state, &value)?.bytes,
            None => ITEM_BYTES * value.len().unwrap_or(0),
        };
        self.allow(bytes)?;
        if bytes >= TRACKED_BYTES {
            if let Some(list) = value.downcast_object::<Vec<Value>>() {
                self.hold(list, bytes)?;
            } else if let Some(text) = value.as_str().and_then(|_| value.to_str()) {
                self.hold(text, bytes)?;
            }
        }
        Ok(value)
    }

    fn hold<T>(&mut self, contents: Arc<T>, bytes: usize) -> Result<(), Error>
    where
        T: ?Sized + Send + Sync + 'static,
    {
        let address = Arc::as_ptr(&contents).addr();
        let contents = Arc::downgrade(&contents);
        let held = Held { bytes, is_in_use: Box::new(move || contents.strong_count() > 0) };
        if self.held.insert(address, held).is_none() {
            self.held_bytes += bytes;
        }
        if self.held_bytes > self.next_sweep {
            self.held.retain(|_, held| (held.is_in_use)());
            self.held_bytes = self.held.values().map(|held| held.bytes).sum();
            self.next_sweep = self.held_bytes + VALUE_BYTES;
            let most = 4 * self.value_bytes;
            if self.held_bytes > most {
                return Err(over_limit(format!("it holds over {} MiB of values", most >> 20)));
            }
        }
        Ok(())
    }
}

fn too_large(most_bytes: usize) -> Error {
    over_limit(format!("it builds a value of over {} MiB", most_bytes >> 20))
}
