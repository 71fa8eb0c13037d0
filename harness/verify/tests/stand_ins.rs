//! Weights that are converted for the kernels pass at the usual limits.

use std::path::Path;

use anyhow::Result;
use tokscope_engine::Model;
use tokscope_verify::{Verifier, oracle_trace};

#[test]
fn every_published_form_is_verified() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures/scaled");
    let paths = folder.read_dir()?.map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths.filter(|path| !path.ends_with("expected.json")).collect();
    assert!(paths.len() >= 18);
    for path in paths {
        let model = Model::open(&path)?;
        let report = Verifier::new(&model).check(&oracle_trace(&model, &[3, 1, 4, 1, 5], None)?)?;
        assert!(report.failed_hooks().is_empty(), "{}: {report}", path.display());
        let mut stand_ins = model.tensors().filter_map(|tensor| tensor.stand_in());
        let has_note = report.notes().iter().any(|note| note.contains("rounds weights"));
        assert_eq!(has_note, stand_ins.any(|it| it.rounds_codes), "{}", path.display());
    }
    Ok(())
}
