//! DeepSeek-V4's table of each token's experts. Files hold it as integers, and the engine as f32,
//! like every choice of experts.

use tokscope_base::bytes::Bytes;

/// GGUF's number for 32-bit integers.
pub(crate) const GGUF_TYPE: u32 = 26;

pub(crate) fn is_named(name: &str) -> bool {
    name.trim_end_matches(".weight").ends_with("tid2eid")
}

/// An f32 copy of integers of `size` bytes, whose low four hold any expert's number.
pub(crate) fn to_floats(integers: &[u8], size: usize) -> Bytes {
    let float = |bytes: &[u8]| bytemuck::pod_read_unaligned::<i32>(&bytes[..4]) as f32;
    Bytes::aligned(integers.chunks_exact(size).map(float).flat_map(f32::to_le_bytes).collect())
}

pub(crate) fn to_integers(floats: &[f32]) -> Vec<u8> {
    floats.iter().flat_map(|&expert| (expert as i32).to_le_bytes()).collect()
}

pub(crate) fn check(table: &[f32], experts: usize) -> Result<(), String> {
    match table.iter().find(|&it| !(0.0..experts as f32).contains(it)) {
        None => Ok(()),
        Some(found) => Err(format!(
            "a `tid2eid` table names expert {found}, but there are {experts}; the file is damaged, or the configuration belongs to other weights"
        )),
    }
}
