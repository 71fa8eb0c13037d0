//! Dumps and views, against what NumPy wrote and computed.

use std::path::{Path, PathBuf};

use tokscope_trace::dump::Dump;
use tokscope_trace::view::View;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/dumps").join(name)
}

fn viewed(text: &str, shape: &[usize]) -> Result<(Vec<usize>, Vec<f64>), String> {
    let gather = text.parse::<View>()?.on(shape)?;
    let len = gather.shape.iter().product();
    let values = (0..len).map(|index| gather.source(index) as f64 / gather.divisor);
    Ok((gather.shape.clone(), values.collect()))
}

#[test]
fn npz_files_are_read_in_their_order_and_fortran_arrays_by_rows() {
    for file in ["plain.npz", "compressed.npz"] {
        let dump = Dump::open(&fixture(file)).unwrap();
        assert!(dump.names().eq(["z", "fortran"]));
        for name in dump.names() {
            assert_eq!(dump.shape(name), Some(&[2, 4, 6][..]));
            assert!(dump.floats(name).unwrap().into_iter().eq((0..48).map(|it| it as f32)));
        }
    }
}

#[test]
fn an_npz_file_cut_or_changed_anywhere_never_panics() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["plain.npz", "compressed.npz"] {
        let bytes = std::fs::read(fixture(file)).unwrap();
        for at in (4..bytes.len()).step_by(3) {
            let path = folder.path().join(format!("{at}-{file}"));
            std::fs::write(&path, &bytes[..at]).unwrap();
            let error = Dump::open(&path).unwrap_err().to_string();
            assert!(error.contains(file) && error.contains("cut short"), "{error}");
            let mut changed = bytes.clone();
            changed[at] ^= 0xff;
            std::fs::write(&path, changed).unwrap();
            if let Ok(dump) = Dump::open(&path) {
                dump.names().for_each(|name| drop(dump.floats(name)));
            }
        }
    }
}

#[test]
fn views_select_what_numpy_selects_and_print_as_they_were_written() {
    for line in std::fs::read_to_string(fixture("views.jsonl")).unwrap().lines() {
        let (text, shape, values): (String, Vec<usize>, Vec<f64>) =
            serde_json::from_str(line).unwrap();
        assert_eq!(viewed(&text, &[2, 4, 6]), Ok((shape, values)), "{text}");
        assert_eq!(text.parse::<View>().unwrap().to_string(), text);
    }
}

#[test]
fn pairs_move_between_neighbours_and_halves() {
    let order = |text| viewed(text, &[1, 8]).unwrap().1;
    assert_eq!(order(".deinterleave(8, 6)"), [0., 2., 4., 1., 3., 5., 6., 7.]);
    assert_eq!(order(".deinterleave(8, -4)"), [0., 1., 2., 3., 4., 6., 5., 7.]);
    assert_eq!(order(".interleave(8)"), [0., 4., 1., 5., 2., 6., 3., 7.]);
    assert_eq!(order(".interleave(8, 6).deinterleave(8, 6)"), order(""));
}

#[test]
fn a_view_that_cannot_be_read_or_does_not_fit_says_so() {
    for text in ["[::0]", "[::-1]", ".flip(0)", "/ 0", "[0", ".reshape(a)", &"[:]".repeat(17)] {
        assert!(viewed(text, &[2, 4]).unwrap_err().contains("cannot read"), "{text}");
    }
    let huge = ".reshape(4294967296, 4294967296, -1)";
    for text in
        ["[2]", "[3:1]", "[:, :, 0]", ".reshape(3, -1)", ".transpose(0, 0)", ".interleave(3)", huge]
    {
        assert!(viewed(text, &[2, 4]).unwrap_err().contains("does not fit shape"), "{text}");
    }
}
