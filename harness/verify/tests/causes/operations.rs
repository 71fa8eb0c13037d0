//! Faults inside the rotation, a matmul, a norm and the activation.

use half::f16;

use crate::*;

#[track_caller]
fn rotated_at(words: &[&str], position: impl Fn(usize, u32) -> u32) {
    let trace = Recording::healthy();
    trace.explains("layers.0.k_rope", words, |token, _| {
        rotated(&trace.row("layers.0.k", token), position(token, trace.file.positions()[token]))
    });
}

#[test]
fn the_positions_that_were_used_are_measured() {
    let start = |token| chunk_of(token).start as u32;
    rotated_at(&["restart from 0", "tokens 7, 16 to 19"], |token, _| token as u32 - start(token));
    rotated_at(&["stuck at 15", "from token 16 on"], |_, right| right.min(15));
    rotated_at(&["off by +3", "from token 7 on"], |token, right| right + 3 * u32::from(token >= 7));
    rotated_at(&["the previous token's"], |token, right| right - u32::from(is_decoded(token)));
    rotated_at(&["modulo 8"], |_, right| right % 8);
    rotated_at(
        &["stuck within each chunk"],
        |it, right| if is_decoded(it) { right } else { start(it) },
    );
}

/// The first layer's last matmul, with `add` to sum each output's terms.
fn down_projection() -> impl Fn(&[f32], &dyn Fn(Vec<f32>) -> f32) -> Vec<f32> {
    let model = Model::open(fixture("llama-biased")).unwrap();
    let node = model.graph().node("layers.0.ffn_out").unwrap();
    let (weights, bias) = (node.weights[0].to_vec(), node.bias.as_ref().unwrap().to_vec());
    move |input, add| {
        let terms = |row: &[f32]| row.iter().zip(input).map(|(weight, x)| weight * x).collect();
        sum(&Vec::from_iter(weights.chunks(input.len()).map(|row| add(terms(row)))), &bias)
    }
}

#[test]
fn faults_in_a_matmuls_sum_and_input_are_named() {
    let (trace, project, hook) = (Recording::healthy(), down_projection(), "layers.0.ffn_out");
    let input = |token| trace.row("layers.0.ffn_act", token);
    let plain = |terms: Vec<f32>| terms.iter().sum();
    trace.explains(hook, &["last 32 input channels", "tail", "from token 16 on"], |token, _| {
        project(&input(token), &|terms| {
            terms[..if is_decoded(token) { 128 } else { 160 }].iter().sum()
        })
    });
    trace.explains(hook, &["accumulator is rounded to f16 after every term"], |token, _| {
        let add = |total: f32, term: &f32| f16::from_f32(total + term).to_f32();
        project(&input(token), &|terms| terms.iter().fold(0.0, add))
    });
    trace.explains(hook, &["wrong or stale buffer", "layers.0.ffn_up"], |token, _| {
        project(&trace.row("layers.0.ffn_up", token), &plain)
    });
    trace.explains(hook, &["clamped to ±0.3"], |token, _| {
        project(&Vec::from_iter(input(token).iter().map(|it| it.clamp(-0.3, 0.3))), &plain)
    });
    trace.explains(
        "layers.0.ffn_gate",
        &["fused", "channel 1 holds channel 0 of layers.0.ffn_up"],
        |token, gate| {
            let up = trace.row("layers.0.ffn_up", token);
            (0..gate.len()).map(|at| [&gate, &up][at % 2][at / 2]).collect()
        },
    );
}

#[test]
fn a_residual_from_another_token_is_named() {
    let trace = Recording::healthy();
    trace.explains(
        "layers.1.resid_mid",
        &["layers.0.resid_post", "the previous token"],
        |token, _| {
            let stream = trace.row("layers.0.resid_post", token - usize::from(is_decoded(token)));
            sum(&stream, &trace.row("layers.1.attn_out", token))
        },
    );
}

#[test]
fn what_a_norm_summed_is_named() {
    let (trace, hook) = (Recording::healthy(), "layers.0.attn_norm");
    let mean_square = |token, end: usize| {
        let row = trace.row("embed", token);
        dot(&row[..end], &row[..end]) / 96.0
    };
    let divided_by = |token, row: Vec<f32>, other: f32| {
        scaled(&row, ((mean_square(token, 96) + 1e-4) / (other + 1e-4)).sqrt())
    };
    trace.explains(hook, &["first 64 of 96 channels"], |it, row| {
        divided_by(it, row, mean_square(it, 64))
    });
    trace.explains(hook, &["over all tokens of a chunk"], |token, row| {
        let total: f32 = chunk_of(token).map(|it| mean_square(it, 96)).sum();
        divided_by(token, row, total / chunk_of(token).len() as f32)
    });
}

#[test]
fn overflow_inside_an_operation_is_named() {
    let loud = |hook| {
        Recording::healthy()
            .with(hook, |token, row| scaled(&row, if token == 5 { 1e4 } else { 1.0 }))
    };
    let words = ["sum of squares overflows f16", "zero", "token 5"];
    loud("embed")
        .explains("layers.0.attn_norm", &words, |it, row| scaled(&row, f32::from(it != 5)));

    let trace = loud("layers.0.ffn_gate");
    trace.explains("layers.0.ffn_act", &["exp overflows f32", "token 5"], |token, _| {
        let pairs = trace
            .row("layers.0.ffn_gate", token)
            .into_iter()
            .zip(trace.row("layers.0.ffn_up", token));
        pairs.map(|(gate, up)| gate * gate.exp() / (1.0 + gate.exp()) * up).collect()
    });
}
