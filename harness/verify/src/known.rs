//! What a model, or a trace of it, can tell the reader of another engine's dump.

use tokscope_engine::internal::{Factor, Op};
use tokscope_engine::{Family, Model, Tensor};
use tokscope_trace::Trace;
use tokscope_trace::foreign::{Known, RowOfToken};

/// `tokens` are for a dump that has none.
pub fn known_of_model(model: &Model, tokens: Option<Vec<u32>>) -> Known {
    let config = model.config();
    let is_scaled_later = matches!(config.family, Family::Gemma | Family::Gemma2);
    let embedding = model.graph().token_embedding().weights.first().filter(|_| is_scaled_later);
    let logit_divisor = match model.graph().node("final_scaled").map(|node| &node.op) {
        Some(&Op::Scale(Factor::Fixed(factor))) => Some(f64::from(factor).recip()),
        _ => None,
    };
    Known {
        hooks: model.graph().nodes().iter().map(|node| node.name.clone()).collect(),
        tokens,
        head_dim: Some(config.head_dim),
        family: Some(config.family.name()),
        interleaves_heads: Some(config.family.interleaves_heads()),
        logit_cap: config.logit_cap.map(f64::from),
        logit_divisor,
        embedding_scaled_later: embedding.cloned().map(row_of_token),
        ..Known::default()
    }
}

/// From another trace of the same model.
pub fn known_of_trace(trace: &Trace) -> Known {
    let settings = trace.declared_settings();
    let family = settings.get("family").and_then(|name| name.as_str());
    let interleaves =
        |name| Family::ALL.iter().any(|it| it.name() == name && it.interleaves_heads());
    Known {
        peer_names: trace.names().map(str::to_owned).collect(),
        family: family.map(str::to_owned),
        interleaves_heads: family.map(interleaves),
        has_unknown_cap: family == Some("gemma2") && !settings.contains_key("logit_cap"),
        logit_cap: settings.get("logit_cap").and_then(|cap| cap.as_f64()),
        ..Known::default()
    }
}

fn row_of_token(matrix: Tensor) -> RowOfToken {
    Box::new(move |token| {
        ((token as usize) < matrix.rows()).then(|| {
            let mut row = vec![0.0; matrix.columns()];
            matrix.read_row(token as usize, &mut row);
            row
        })
    })
}
