//! Writes `NAME.z` for each gathered file, for `src/embedded.rs`.
//!
//! Its first byte is 0 if the file follows as it is. Otherwise that byte is a number of planes, and a
//! deflated stream follows: with 4 planes, bytes 0, 4, 8 and so on, then bytes 1, 5, 9, and so on.

use std::path::Path;

/// Only a build that is optimised for size takes the time to compress.
pub fn compress_all(folder: &Path) -> std::io::Result<()> {
    let is_small = std::env::var("OPT_LEVEL").is_ok_and(|level| level == "z" || level == "s");
    for entry in folder.read_dir()?.collect::<Result<Vec<_>, _>>()? {
        let path = entry.path();
        // Of a float, only the byte with the exponent compresses well.
        let has_floats = path.extension().is_some_and(|it| it == "gguf" || it == "safetensors");
        let planes = match (is_small, has_floats) {
            (false, _) => 0,
            (true, false) => 1,
            (true, true) => 4,
        };
        std::fs::write(path.with_added_extension("z"), encode(&std::fs::read(&path)?, planes))?;
    }
    Ok(())
}

pub fn encode(bytes: &[u8], planes: u8) -> Vec<u8> {
    if planes == 0 {
        return [&[0], bytes].concat();
    }
    let step = usize::from(planes);
    let plane = |start| bytes.iter().copied().skip(start).step_by(step);
    let split: Vec<_> = (0..step).flat_map(plane).collect();
    [vec![planes], miniz_oxide::deflate::compress_to_vec(&split, 9)].concat()
}
