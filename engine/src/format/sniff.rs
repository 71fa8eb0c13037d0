//! Says what a file is when it is not what was expected.

/// The message for `bytes` that are not `expected`, with the likely fix.
pub fn describe(bytes: &[u8], expected: &str) -> String {
    let start = bytes[..bytes.len().min(256)].trim_ascii_start().to_ascii_lowercase();
    let (found, fix) = if bytes.is_empty() {
        ("an empty file".into(), "download it again")
    } else if start.starts_with(b"version https://git-lfs") {
        ("a Git LFS pointer".into(), "run `git lfs pull` to get the real file")
    } else if start.starts_with(b"<!doctype") || start.starts_with(b"<html") {
        ("a web page".into(), "download it again from the file's direct link")
    } else if [b"lmgg", b"fmgg", b"tjgg"].iter().any(|magic| bytes.starts_with(*magic)) {
        ("the GGML format that came before GGUF".into(), "download a GGUF copy")
    } else if bytes.starts_with(b"PK\x03\x04") {
        (
            "a zip archive, such as a PyTorch checkpoint".into(),
            "if it is one, name it pytorch_model.bin",
        )
    } else {
        let first = bytes[..bytes.len().min(16)].escape_ascii();
        (format!("a file that starts with \"{first}\""), "check the path, or download it again")
    };
    format!("found {found}, expected {expected}; {fix}")
}
