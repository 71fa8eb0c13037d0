//! Reads any safetensors file, whether or not it is a trace.

use safetensors::{SafeTensorError, SafeTensors};
use tokscope_base::bytes::Bytes;

use crate::format::{Metadata, check_rank};
use crate::table::RawTensor;

/// The hooks of a hundred layers take 200 KB.
const LONGEST_HEADER: u64 = 16 << 20;

pub(crate) fn read_safetensors(bytes: &Bytes) -> Result<(Vec<RawTensor>, Metadata), String> {
    if let Some((stated, [b'{', ..])) = bytes.split_first_chunk()
        && let stated = u64::from_le_bytes(*stated)
        && stated > LONGEST_HEADER
    {
        return Err(format!(
            "the header has {stated} bytes, expected at most {LONGEST_HEADER}; it is damaged, or its metadata is too long, so make the trace again"
        ));
    }
    let (header_len, header) = SafeTensors::read_metadata(bytes).map_err(|cause| match cause {
        _ if bytes.get(8) != Some(&b'{') => format!(
            "found {} bytes that start with \"{}\", expected a safetensors file; check the path, or make the trace again",
            bytes.len(),
            bytes[..bytes.len().min(16)].escape_ascii()
        ),
        SafeTensorError::MetadataIncompleteBuffer | SafeTensorError::InvalidHeaderLength => {
            format!("the file has {} bytes, which is not what its header says; it is cut short or damaged, so make it again", bytes.len())
        }
        _ => format!("the safetensors header is damaged ({cause}); make the trace again"),
    })?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        check_rank(info.shape.len()).map_err(|problem| format!("{name:.200?} {problem}"))?;
        let (start, end) = info.data_offsets;
        let data =
            bytes.slice(8 + header_len + start, end - start).expect("the header was checked");
        Ok(RawTensor { name, dtype: info.dtype, shape: info.shape.clone(), data })
    });
    let mut tensors = tensors.collect::<Result<Vec<_>, String>>()?;
    tensors.sort_by(|a, b| a.name.cmp(&b.name));
    Ok((tensors, header.metadata().clone().unwrap_or_default().into_iter().collect()))
}
