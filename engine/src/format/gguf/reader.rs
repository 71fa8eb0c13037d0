//! Parses a GGUF file in place. Nothing is allocated on the word of a count in the file.

use std::path::{Path, PathBuf};

use tokscope_base::bytes::Bytes;
use tokscope_base::error::{Error, InFile, Result};

use super::value::{ARRAY, Metadata, STRING, Value, scalar_size};
use super::{DEFAULT_ALIGNMENT, MAGIC, dtype_of};
use crate::format::expert_table;
use crate::format::packed::{Packed, damaged, is_packed};
use crate::format::sniff::describe;
use crate::format::source_file::SourceFile;
use crate::format::stored::{StoredTensor, StoredTensors};

const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_ARRAY_ITEMS: u64 = 1 << 23;
const MAX_NESTING: usize = 8;
const MAX_NAME_BYTES: u64 = 1 << 9;
const MAX_DIMENSIONS: u64 = 4;

pub(crate) struct Gguf {
    pub metadata: Metadata,
    pub tensors: StoredTensors,
    pub files: Vec<SourceFile>,
}

/// Reads a file, packed or not, and, if it is the first part of a split model, the other parts beside it.
pub(crate) fn read(first: SourceFile) -> Result<Gguf> {
    let mut tensors = StoredTensors::new(&first.path);
    let metadata = read_part(&first, &mut tensors)?;
    let parts = metadata.count("split.count").in_file(&first.path)?.unwrap_or(1);
    let mut files = vec![first];
    for part in 2..=parts {
        let path = part_path(&files[0].path, part, parts)?;
        if !path.exists() {
            let problem =
                format!("part {part} of {parts} is missing; download it beside the first");
            return Err(Error::file(&path, problem));
        }
        let file = SourceFile::open(&path)?;
        read_part(&file, &mut tensors)?;
        files.push(file);
    }
    Ok(Gguf { metadata, tensors, files })
}

/// `None` for another kind of file. The tensors may be of any type, or absent.
pub(crate) fn metadata_of(path: &Path) -> Result<Option<Metadata>> {
    let mut bytes = Bytes::map(path)?;
    if is_packed(&bytes) {
        bytes = Packed::parse(&bytes).in_file(path)?.gguf_header().clone();
    }
    let read = || Ok::<_, String>(Cursor { bytes: &bytes, at: 0 }.start()?.0);
    bytes.starts_with(MAGIC).then(|| read().in_file(path)).transpose()
}

/// The metadata, and each tensor's name and type id. `None` if the header is cut short or damaged.
pub(crate) fn tensor_types(bytes: &Bytes) -> Parsed<Option<(Metadata, TensorTypes<'_>)>> {
    Cursor { bytes, at: 0 }.magic_and_version()?;
    let mut cursor = Cursor { bytes, at: 0 };
    let Ok((metadata, count)) = cursor.start() else { return Ok(None) };
    let types = (0..count).map(|_| cursor.entry().ok().map(|entry| (entry.name, entry.type_id)));
    Ok(types.collect::<Option<_>>().map(|types| (metadata, types)))
}

type TensorTypes<'a> = Vec<(&'a str, u32)>;

fn part_path(first: &Path, part: usize, parts: usize) -> Result<PathBuf> {
    let suffix = |part: usize| format!("-{part:05}-of-{parts:05}.gguf");
    let name = first.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.strip_suffix(&suffix(1)).ok_or_else(|| {
        let problem = format!("this is one of {parts} parts; name the first, NAME{}", suffix(1));
        Error::file(first, problem)
    })?;
    Ok(first.with_file_name(format!("{stem}{}", suffix(part))))
}

fn read_part(file: &SourceFile, tensors: &mut StoredTensors) -> Result<Metadata> {
    let packed = is_packed(&file.bytes).then(|| Packed::parse(&file.bytes).in_file(&file.path));
    let packed = packed.transpose()?;
    let mut cursor =
        Cursor { bytes: packed.as_ref().map_or(&file.bytes, Packed::gguf_header), at: 0 };
    let (metadata, found) = cursor.file(&file.path, packed.as_ref()).in_file(&file.path)?;
    found.into_iter().try_for_each(|tensor| tensors.insert(tensor))?;
    Ok(metadata)
}

type Parsed<T> = std::result::Result<T, String>;

struct Cursor<'a> {
    bytes: &'a Bytes,
    at: usize,
}

impl<'a> Cursor<'a> {
    /// The metadata, and the number of tensors.
    fn start(&mut self) -> Parsed<(Metadata, u64)> {
        self.magic_and_version()?;
        let tensor_count = self.count("tensors", MAX_TENSORS)?;
        let mut metadata = Metadata::default();
        for _ in 0..self.count("metadata keys", MAX_KEYS)? {
            let (key, value) = (self.name()?, self.value()?);
            if metadata.0.insert(key.to_owned(), value).is_some() {
                return Err(format!("the key {key:?} appears twice; convert the model again"));
            }
        }
        Ok((metadata, tensor_count))
    }

    fn file(
        &mut self,
        path: &Path,
        packed: Option<&Packed>,
    ) -> Parsed<(Metadata, Vec<StoredTensor>)> {
        let (metadata, tensor_count) = self.start()?;
        let alignment = metadata.count("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() || alignment > 1 << 30 {
            return Err(format!("the alignment is {alignment}, expected a power of two"));
        }
        let mut entries = Vec::new();
        for _ in 0..tensor_count {
            entries.push(self.entry()?);
        }
        let data_start = self.at.next_multiple_of(alignment);
        entries.retain(|entry| !is_encoder_tensor(entry.name));
        let tensors = entries.into_iter().map(|entry| self.locate(entry, data_start, path, packed));
        Ok((metadata, tensors.collect::<Parsed<_>>()?))
    }

    fn magic_and_version(&mut self) -> Parsed<()> {
        if !self.bytes.starts_with(MAGIC) {
            return Err(describe(self.bytes, "a GGUF file"));
        }
        self.take(4)?;
        match self.u32()? {
            2 | 3 => Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => {
                Err("found a big-endian GGUF file; download the little-endian one".into())
            }
            version => Err(format!(
                "found GGUF version {version}, expected 2 or 3; convert the model again"
            )),
        }
    }

    fn value(&mut self) -> Parsed<Value> {
        let kind = self.u32()?;
        let start = self.at;
        self.skip_value(kind, 0)?;
        let encoded = self.bytes.slice(start, self.at - start).expect("it was just read");
        Ok(Value { kind, encoded })
    }

    fn skip_value(&mut self, kind: u32, depth: usize) -> Parsed<()> {
        let size = match kind {
            STRING => self.u64()?,
            ARRAY if depth == MAX_NESTING => {
                return Err(format!(
                    "lists are nested over {MAX_NESTING} deep; the file is damaged"
                ));
            }
            ARRAY => {
                let (item, count) = (self.u32()?, self.count("list items", MAX_ARRAY_ITEMS)?);
                match scalar_size(item) {
                    Some(size) => count * size as u64,
                    None => return (0..count).try_for_each(|_| self.skip_value(item, depth + 1)),
                }
            }
            _ => scalar_size(kind).ok_or_else(|| {
                format!(
                    "found value type {kind} at byte {}, expected 0 to 12; the file is damaged",
                    self.at
                )
            })? as u64,
        };
        self.take(size).map(drop)
    }

    fn entry(&mut self) -> Parsed<Entry<'a>> {
        let name = self.name()?;
        let dimensions = within("dimensions", self.u32()?.into(), MAX_DIMENSIONS)?;
        let mut shape = Vec::new();
        for _ in 0..dimensions {
            // GGUF lists the fastest-moving dimension first.
            shape.insert(0, usize::try_from(self.u64()?).unwrap_or(usize::MAX));
        }
        Ok(Entry { name, shape, type_id: self.u32()?, offset: self.u64()? })
    }

    fn locate(
        &self,
        entry: Entry<'_>,
        data_start: usize,
        path: &Path,
        packed: Option<&Packed>,
    ) -> Parsed<StoredTensor> {
        let Entry { name, shape, type_id, offset } = entry;
        let dtype = dtype_of(name, type_id)?;
        let (columns, block) = (shape.last().copied().unwrap_or(1), dtype.block_len());
        if !columns.is_multiple_of(block) {
            return Err(format!(
                "tensor {name:?} has rows of {columns}, but {dtype} needs a multiple of {block}; \
                 convert the model again"
            ));
        }
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        let len = (count / block).saturating_mul(dtype.block_bytes());
        let start = data_start.saturating_add(usize::try_from(offset).unwrap_or(usize::MAX));
        let plain = packed.map_or_else(|| self.bytes.slice(start, len), |it| it.plain(start, len));
        let (data, packed) = match (plain, packed) {
            (Some(data), _) if type_id == expert_table::GGUF_TYPE => {
                (expert_table::to_floats(&data, size_of::<i32>()), Vec::new())
            }
            (Some(data), _) => (data, Vec::new()),
            (None, Some(packed)) => {
                let matrices = packed.matrices(start, len).filter(|_| shape.len() > 1);
                let lost = || damaged(format_args!("tensor {name:?} is not among the pieces"));
                (Vec::new().into(), matrices.ok_or_else(lost)?)
            }
            (None, None) => {
                let end = start.saturating_add(len) as u64;
                return Err(self.cut_short(&format!("tensor {name:?}"), end));
            }
        };
        Ok(StoredTensor {
            name: name.to_owned(),
            file: path.to_owned(),
            dtype: Ok(dtype),
            shape,
            data,
            packed,
            scaled: None,
        })
    }

    fn name(&mut self) -> Parsed<&'a str> {
        let len = self.count("bytes in a name", MAX_NAME_BYTES)?;
        let at = self.at;
        str::from_utf8(self.take(len)?)
            .map_err(|_| format!("the name at byte {at} is not UTF-8; the file is damaged"))
    }

    fn count(&mut self, what: &str, limit: u64) -> Parsed<u64> {
        within(what, self.u64()?, limit)
    }

    fn u32(&mut self) -> Parsed<u32> {
        Ok(u32::from_le_bytes(bytemuck::pod_read_unaligned(self.take(4)?)))
    }

    fn u64(&mut self) -> Parsed<u64> {
        Ok(u64::from_le_bytes(bytemuck::pod_read_unaligned(self.take(8)?)))
    }

    fn take(&mut self, len: u64) -> Parsed<&'a [u8]> {
        let end = len.saturating_add(self.at as u64);
        let all: &'a [u8] = self.bytes;
        let taken = usize::try_from(end).ok().and_then(|end| all.get(self.at..end));
        let taken = taken.ok_or_else(|| self.cut_short("the header", end))?;
        self.at += taken.len();
        Ok(taken)
    }

    fn cut_short(&self, what: &str, needed: u64) -> String {
        let len = self.bytes.len();
        format!(
            "the file has {len} bytes but {what} needs {needed}; it is cut short or damaged, so download it again"
        )
    }
}

fn within(what: &str, count: u64, limit: u64) -> Parsed<u64> {
    if count > limit {
        return Err(format!(
            "found a count of {count} {what}, expected at most {limit}; the file is damaged"
        ));
    }
    Ok(count)
}

struct Entry<'a> {
    name: &'a str,
    shape: Vec<usize>,
    type_id: u32,
    offset: u64,
}

/// Whether a tensor belongs to an image or audio encoder, which text never passes through.
fn is_encoder_tensor(name: &str) -> bool {
    ["v.", "mm.", "a."].iter().any(|prefix| name.starts_with(prefix))
}
