//! llama.cpp's importance matrices: for each weight matrix, how large each of its inputs is.
//!
//! The GGUF form has the tensors `NAME.in_sum2` and `NAME.counts`, with a row for each expert. The
//! older form is little-endian, with counts as i32: the number of entries; for each a name, a number
//! of calls, and its mean squares times that number; then the number of windows and the text's name.

use std::collections::BTreeMap;
use std::path::Path;

use tokscope_base::atomic_file::AtomicFile;
use tokscope_base::error::InFile;
use tokscope_base::{Error, Result};

use super::blocks::DType;
use super::gguf::MAGIC;
use super::gguf::reader::{self, Gguf};
use super::gguf::value::{Metadata, Value};
use super::gguf::writer::{self, TensorEntry};
use super::source_file::SourceFile;
use super::tensor::Tensor;

const MAX_ENTRIES: usize = 1 << 16;
const MAX_NAME_BYTES: usize = 1 << 9;
const MAKE_ONE: &str = "make one with `tokscope imatrix` or llama-imatrix";

/// What is known of one tensor's inputs.
#[derive(Clone, Debug, PartialEq)]
pub struct Importance {
    /// The sum of each input channel's squares, expert after expert.
    pub sums: Vec<f32>,
    /// The tokens in each expert's sums. The older form has one number for all, which is of calls.
    pub counts: Vec<f32>,
}

/// A whole file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ImatrixFile {
    /// By the tensor's name in GGUF.
    pub tensors: BTreeMap<String, Importance>,
    /// Tokens in a window. It is 0 if the file is of the older form, which counts no tokens.
    pub chunk_size: usize,
    /// The number of windows.
    pub chunk_count: usize,
    /// The text's name. It is written and not read.
    pub dataset: String,
}

impl ImatrixFile {
    /// Reads either form.
    pub fn read(path: &Path) -> Result<Self> {
        let file = SourceFile::open(path)?;
        let imatrix = match file.bytes.starts_with(MAGIC) {
            true => from_gguf(&reader::read(file)?),
            false => from_dat(&file.bytes).ok_or_else(|| {
                format!("found no importance matrix, or one that is cut short; {MAKE_ONE}")
            }),
        };
        let imatrix = imatrix.in_file(path)?;
        let is_sound = |value: &f32| value.is_finite() && *value >= 0.0;
        let is_damaged = |it: &Importance| !it.sums.iter().chain(&it.counts).all(is_sound);
        match imatrix.tensors.iter().find(|(_, importance)| is_damaged(importance)) {
            None => Ok(imatrix),
            Some((name, _)) => Err(Error::file(
                path,
                format!("found a negative number, NaN or infinity for {name:?}; {MAKE_ONE}"),
            )),
        }
    }

    /// Writes the older form if the name ends in `.dat`, and otherwise GGUF.
    pub fn write(&self, path: &Path) -> Result<()> {
        let is_dat = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("dat"));
        AtomicFile::write(path, if is_dat { self.to_dat() } else { self.to_gguf() })
    }

    fn to_gguf(&self) -> Vec<u8> {
        let mut metadata = Metadata::default();
        metadata.set("general.type", Value::string("imatrix"));
        metadata.set("imatrix.datasets", Value::strings(std::slice::from_ref(&self.dataset)));
        metadata.set("imatrix.chunk_count", Value::u32(self.chunk_count));
        metadata.set("imatrix.chunk_size", Value::u32(self.chunk_size));
        let mut entries = Vec::new();
        let mut data = Vec::new();
        for (name, Importance { sums, counts }) in &self.tensors {
            for (suffix, values) in [("in_sum2", sums), ("counts", counts)] {
                let shape = vec![counts.len(), values.len() / counts.len()];
                entries.push(TensorEntry {
                    name: format!("{name}.{suffix}"),
                    dtype: DType::F32,
                    shape,
                });
                data.extend_from_slice(bytemuck::cast_slice(values));
                data.extend(writer::padding(data.len()));
            }
        }
        [writer::header(&metadata, &entries), data].concat()
    }

    fn to_dat(&self) -> Vec<u8> {
        let number = |value: usize| (value as i32).to_le_bytes();
        let text = |text: &str| [&number(text.len())[..], text.as_bytes()].concat();
        let calls = self.chunk_count.max(1);
        let mut out = number(self.tensors.len()).to_vec();
        for (name, Importance { sums, counts }) in &self.tensors {
            out.extend(text(name));
            out.extend([calls, sums.len()].into_iter().flat_map(number));
            for (sums, &count) in sums.chunks(sums.len() / counts.len()).zip(counts) {
                // An expert that saw no token gets even importance.
                let means = sums.iter().map(|sum| if count > 0.0 { sum / count } else { 1.0 });
                out.extend(means.flat_map(|mean| (mean * calls as f32).to_le_bytes()));
            }
        }
        out.extend(number(self.chunk_count));
        out.extend(text(&self.dataset));
        out
    }
}

fn from_gguf(Gguf { metadata, tensors, .. }: &Gguf) -> std::result::Result<ImatrixFile, String> {
    let values = |name: &str| {
        let stored =
            tensors.get(name).filter(|it| it.dtype == Ok(DType::F32) && !it.data.is_empty());
        let data =
            &stored.ok_or(format!("tensor {name:?} is missing or not F32; {MAKE_ONE}"))?.data;
        Ok::<_, String>(Tensor::new(name, DType::F32, 1, data.len() / 4, data.clone()).to_vec())
    };
    let mut imatrix = ImatrixFile::default();
    for stored in tensors.iter() {
        let Some(name) = stored.name.strip_suffix(".in_sum2") else { continue };
        let (sums, counts) = (values(&stored.name)?, values(&format!("{name}.counts"))?);
        imatrix.tensors.insert(name.into(), Importance { sums, counts });
    }
    if imatrix.tensors.is_empty() {
        return Err(format!("found a GGUF file that is no importance matrix; {MAKE_ONE}"));
    }
    imatrix.chunk_size = metadata.count("imatrix.chunk_size")?.unwrap_or(0);
    imatrix.chunk_count = metadata.count("imatrix.chunk_count")?.unwrap_or(0);
    Ok(imatrix)
}

fn from_dat(mut bytes: &[u8]) -> Option<ImatrixFile> {
    fn count(bytes: &mut &[u8], most: usize) -> Option<usize> {
        let value = i32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
        usize::try_from(value).ok().filter(|&value| value <= most)
    }
    let mut imatrix = ImatrixFile::default();
    for _ in 0..count(&mut bytes, MAX_ENTRIES)? {
        let name_len = count(&mut bytes, MAX_NAME_BYTES)?;
        let name = str::from_utf8(bytes.split_off(..name_len)?).ok()?;
        let calls = count(&mut bytes, usize::MAX)?;
        let len = count(&mut bytes, usize::MAX).filter(|&len| len > 0)?;
        let sums = bytemuck::pod_collect_to_vec(bytes.split_off(..len * size_of::<f32>())?);
        imatrix.tensors.insert(name.into(), Importance { sums, counts: vec![calls.max(1) as f32] });
    }
    // The oldest files end here.
    imatrix.chunk_count = count(&mut bytes, usize::MAX).unwrap_or(0);
    (!imatrix.tensors.is_empty()).then_some(imatrix)
}
