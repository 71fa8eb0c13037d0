//! Runs a whole graph in f64, with no engine.

use anyhow::{Result, ensure};
use tokscope_engine::Model;
use tokscope_trace::{Precision, Sequence, Trace, TraceWriter};

use super::{Inputs, Rows, Site};

/// The trace of a model on these tokens, by the verifier's own f64 arithmetic. It shares the model's
/// graph and weights with the engine, and none of its kernels, caches or buffers.
///
/// `positions` has one for each token, if they are not 0, 1, 2 and so on. The result is stored as
/// f32. It is many times slower than the engine.
///
/// ```
/// use tokscope_verify::engine::Model;
/// use tokscope_verify::{Verifier, oracle_trace};
///
/// # let fixtures = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../fixtures");
/// let model = Model::open(fixtures.join("jamba"))?;
/// let trace = oracle_trace(&model, &[3, 1, 4, 1, 5], None)?;
/// Verifier::new(&model).assert_passes(&trace);
/// # anyhow::Ok(())
/// ```
pub fn oracle_trace(model: &Model, tokens: &[u32], positions: Option<&[u32]>) -> Result<Trace> {
    let config = model.config();
    let mut sequence = Sequence::new(tokens.to_vec());
    ensure!(!tokens.is_empty(), "found no tokens, expected at least one");
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= config.vocab_size) {
        anyhow::bail!("found token {token}, expected ids below {}", config.vocab_size);
    }
    if let Some(positions) = positions {
        ensure!(
            positions.len() == tokens.len(),
            "found {} positions for {} tokens",
            positions.len(),
            tokens.len()
        );
        sequence.positions = positions.to_vec();
    }
    ensure!(
        !config.context_is_capped || sequence.reach() <= config.context_length,
        "found a context of {} tokens, expected at most {}",
        sequence.reach(),
        config.context_length
    );

    let nodes = model.graph().nodes();
    let mut readers_left = vec![0; nodes.len()];
    nodes.iter().flat_map(|node| &node.inputs).for_each(|input| readers_left[input.index()] += 1);
    let all_tokens: Vec<_> = (0..tokens.len()).collect();
    let mut writer = TraceWriter::scratch(&sequence, Precision::F64)?;
    let mut outputs = Vec::<Rows>::new();
    for node in nodes {
        let output =
            Site::new(model, node, Inputs::Computed(&sequence, &outputs)).evaluate(&all_tokens);
        let narrowed: Vec<_> = output.iter().map(|&value| value as f32).collect();
        writer.append_named(&node.name, node.width, &narrowed)?;
        outputs.push(output);
        for input in node.inputs.iter().map(|input| input.index()) {
            readers_left[input] -= 1;
            if readers_left[input] == 0 {
                outputs[input] = Rows::default((0, 0));
            }
        }
    }
    writer.into_trace("the oracle")
}
