//! Faults that any operation's output can show.

use crate::*;

const HOOK: &str = "layers.1.attn_out";

fn zero_from(mut row: Vec<f32>, channel: usize) -> Vec<f32> {
    row[channel..].fill(0.0);
    row
}

#[test]
fn zeros_are_called_zeros() {
    let trace = Recording::healthy();
    trace.explains(HOOK, &["zero in channels 64 to 95", "tail"], |_, row| zero_from(row, 64));
    trace.explains(HOOK, &["all zeros", "for tokens 4 to 6, 15"], |token, row| {
        zero_from(row, if [4, 5, 6, 15].contains(&token) { 0 } else { 96 })
    });
    trace.explains("layers.0.q", &["zero in head 5", "from token 16 on"], |token, row| {
        zero_from(row, if is_decoded(token) { 5 * HEAD } else { 6 * HEAD })
    });
}

#[test]
fn stale_rows_are_traced_to_their_token_and_tensor() {
    let trace = Recording::healthy();
    trace.explains(HOOK, &["stale", "the previous token", "from token 16 on"], |token, _| {
        trace.row(HOOK, token - usize::from(is_decoded(token)))
    });
    trace.explains(
        HOOK,
        &["stale", "layers.0.attn_out of the same token", "tail"],
        |token, row| [&row[..80], &trace.row("layers.0.attn_out", token)[80..]].concat(),
    );
    trace.explains(
        HOOK,
        &["layers.0.ffn_out of the same token is added", "not cleared"],
        |token, row| sum(&row, &trace.row("layers.0.ffn_out", token)),
    );
    trace.explains(HOOK, &["the token 7 earlier", "accumulator"], |token, row| match token {
        7..14 => sum(&row, &trace.row(HOOK, token - 7)),
        _ => row,
    });
}

#[test]
fn layouts_are_found_chunk_by_chunk() {
    let (trace, hook) = (Recording::healthy(), "layers.0.attn");
    let words = ["[heads, tokens, d] is read as [tokens, heads, d]", "chunks of 7 and 9"];
    trace.explains(hook, &words, |token, row| {
        let (chunk, rows) = (chunk_of(token), &trace.hooks[hook]);
        let head =
            |head: usize| rows[chunk.clone()].iter().flat_map(move |it| &it[head * HEAD..][..HEAD]);
        (0..6)
            .flat_map(head)
            .skip((token - chunk.start) * row.len())
            .take(row.len())
            .copied()
            .collect()
    });
    trace.explains(HOOK, &["stride of 96 instead of 128"], |token, _| {
        let padded = chunk_of(token).flat_map(|it| [trace.row(HOOK, it), vec![0.0; 32]].concat());
        padded.skip((token - chunk_of(token).start) * 96).take(96).collect()
    });
    trace.explains(
        hook,
        &["heads are permuted", "head 0 holds 1", "for token 18"],
        |token, mut row| {
            row.rotate_left(if token == 18 { HEAD } else { 0 });
            row
        },
    );
}

#[test]
fn saturation_is_named_with_its_bounds() {
    let words = ["clamped to between -0.25 and 0.25"];
    Recording::healthy()
        .explains(HOOK, &words, |_, row| row.iter().map(|it| it.clamp(-0.25, 0.25)).collect());
}

#[test]
fn noise_in_a_few_rows_gets_no_cause() {
    for hook in
        ["layers.0.attn_norm", "layers.0.q_rope", "layers.0.attn", "layers.1.resid_mid", "logits"]
    {
        for rows in [9..10, 9..11, 16..20] {
            let noisy = Recording::healthy().with(hook, |token, row| {
                let size = if rows.contains(&token) { 0.2 } else { 0.0 };
                row.iter()
                    .enumerate()
                    .map(|(at, it)| it * (1.0 + size * noise(token, at)))
                    .collect()
            });
            assert_eq!(noisy.failure(hook).cause, None, "{hook}");
        }
    }
}

#[test]
fn an_outlier_channel_does_not_hide_that_all_are_wrong() {
    let with_outlier = |_, mut row: Vec<f32>| {
        row[3] += 1e4;
        row
    };
    let (trace, hook) = (Recording::healthy().with(HOOK, with_outlier), "layers.1.resid_mid");
    let wrong = trace.with(hook, |token, row| {
        let row = with_outlier(token, row).into_iter().enumerate();
        row.map(|(at, value)| value * (1.0 + 0.1 * noise(token, at))).collect()
    });
    let detail = wrong.failure(hook).detail;
    assert!(detail.ends_with("most channels"), "{detail}");
}
