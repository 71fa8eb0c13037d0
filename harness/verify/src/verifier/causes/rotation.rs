//! Hypotheses about the rotary embedding.

use std::f64::consts::TAU;

use tokscope_engine::RopeScaling;

use super::positions::turn_of;
use super::{Evidence, Freedom, Hypothesis, tidy};
use crate::verifier::oracle::Operation;
use crate::verifier::oracle::rotation::{
    LEAST_FREQUENCY, Rotation, frequencies, scaled_frequencies,
};
use crate::verifier::oracle::rounding::Rounding;

pub(super) fn hypotheses<'a>(evidence: &Evidence<'a>, right: &Rotation) -> Vec<Hypothesis<'a>> {
    let changed =
        |text: &str, rotation: Rotation| evidence.changed(text, Operation::Rotate(rotation));
    let at = |text: &str, frequencies: Vec<f64>| {
        changed(text, Rotation { frequencies, ..right.clone() })
    };
    let scaled =
        |factor: f64| right.frequencies.iter().map(|frequency| frequency * factor).collect();
    let (base, pairs) = (f64::from(right.declared.base), right.frequencies.len());
    let mut all = vec![
        changed(
            match right.neighbours {
                false => "neighbouring channels are rotated instead of halves",
                true => "halves are rotated instead of neighbouring channels",
            },
            Rotation { neighbours: !right.neighbours, ..right.clone() },
        ),
        changed(
            "the first channels of each head are rotated instead of the last",
            Rotation { first: 0, ..right.clone() },
        ),
        changed(
            "halves are rotated, though the channels are interleaved and neighbours should be",
            Rotation { halves_of_interleaved: true, ..right.clone() },
        ),
        at("the rotation turns the wrong way", scaled(-1.0)),
        at("the rotation is applied twice, as if every position were doubled", scaled(2.0)),
        at("no rotation is applied, as if every position were 0", scaled(0.0)),
        at("only the first half of each head is rotated", frequencies(base, pairs / 2)),
        at("only the first quarter of each head is rotated", frequencies(base, pairs / 4)),
    ];
    all.extend(of_family(evidence, right));
    all.push(in_place(evidence, right.clone()));
    for position_offset in [-1.0, 1.0, 2.0] {
        all.push(changed(
            &format!("every position is off by {position_offset:+}"),
            Rotation { position_offset, ..right.clone() },
        ));
    }
    for rounding in [Rounding::BF16, Rounding::F16] {
        let text = format!("the angles are computed in {rounding}");
        // Which of the frequency, the position and their product is rounded.
        for chosen in 1..8 {
            let pick = |bit: u32| if chosen >> bit & 1 == 1 { rounding } else { Rounding::None };
            let frequencies =
                right.frequencies.iter().map(|&frequency| pick(0).value(frequency)).collect();
            all.push(changed(
                &text,
                Rotation {
                    frequencies,
                    position_rounding: pick(1),
                    angle_rounding: pick(2),
                    ..right.clone()
                },
            ));
        }
    }

    let measured = measured_frequencies(evidence, right);
    // An angle is measured to the same absolute precision in every pair, so fast ones say more.
    let fit = |slope: &dyn Fn(usize) -> f64| {
        let usable = (0..pairs).filter(|&pair| measured[pair] > 0.0).map(|pair| {
            (measured[pair].powi(2), slope(pair), (measured[pair] / right.frequencies[pair]).ln())
        });
        let (sum, total) = usable.fold((0.0, 0.0), |(sum, total), (weight, x, y)| {
            (sum + weight * x * y, total + weight * x * x)
        });
        (sum / total).exp()
    };
    let (factor, other_base) = (fit(&|_| 1.0), base * fit(&|pair| -(pair as f64) / pairs as f64));
    let linear = format!(
        "positions are divided by {}, as linear RoPE scaling does",
        tidy(factor.recip(), 4)
    );
    all.push(at(&linear, scaled(factor)).fitted(Freedom::OneNumber));
    let rebased = format!("the RoPE base is {} instead of {}", tidy(other_base, 3), tidy(base, 6));
    all.push(at(&rebased, frequencies(other_base, pairs)).fitted(Freedom::OneNumber));
    let first_changed =
        (0..pairs).find(|&pair| (measured[pair] / right.frequencies[pair] - 1.0).abs() > 0.01);
    if let Some(first) = first_changed {
        let text = format!(
            "the frequencies from pair {first} on are changed, as when RoPE scaling is applied on one side only"
        );
        all.push(at(&text, measured).fitted(Freedom::PerChannel));
    }
    all
}

fn in_place<'a>(evidence: &Evidence<'a>, right: Rotation) -> Hypothesis<'a> {
    let site = evidence.site;
    let text =
        "the rotation is done in place, so each pair's second channel reads the overwritten first";
    Hypothesis::predicting(text, move |tokens, mut rows| {
        let input = site.input(0, tokens);
        for (row, position) in site.positions(tokens).into_iter().enumerate() {
            for (pair, frequency) in right.frequencies.iter().enumerate() {
                let sin = (position * frequency).sin() * right.direction * right.amplitude;
                for (x, y) in right.channels(pair, input.ncols()) {
                    rows[(row, y)] += (rows[(row, x)] - input[(row, x)]) * sin;
                }
            }
        }
        rows
    })
}

/// Settings that only some models have, left out or mixed up.
fn of_family<'a>(evidence: &Evidence<'a>, right: &Rotation) -> Vec<Hypothesis<'a>> {
    let site = evidence.site;
    let config = site.model.config();
    let reach = site.values.sequence().reach();
    let rope = &right.declared;
    let mut all = Vec::new();
    let mut add = |text: &str, frequencies: Vec<f64>, amplitude: f64| {
        if (&frequencies, amplitude) != (&right.frequencies, right.amplitude) {
            let rotation = Rotation { frequencies, amplitude, ..right.clone() };
            all.push(evidence.changed(text, Operation::Rotate(rotation)));
        }
    };
    let (base, pairs) = (f64::from(rope.base), rope.channels / 2);
    if rope.scaling != RopeScaling::None {
        add("the model's RoPE scaling is not applied", frequencies(base, pairs), 1.0);
        add("the attention factor of the RoPE scaling is left out", right.frequencies.clone(), 1.0);
        add(
            "the attention factor of the RoPE scaling is applied twice",
            right.frequencies.clone(),
            right.amplitude.powi(2),
        );
        add(
            "LongRoPE's short factors are used for a long sequence",
            scaled_frequencies(rope, 0),
            right.amplitude,
        );
        add(
            "LongRoPE's long factors are used for a short sequence",
            scaled_frequencies(rope, usize::MAX),
            right.amplitude,
        );
    }
    let turning =
        right.frequencies.iter().take_while(|&&frequency| frequency > LEAST_FREQUENCY).count();
    if turning < pairs {
        let mut partial = frequencies(base, turning);
        partial.resize(pairs, 0.0);
        let text = "the frequencies are spread over the channels that turn, as in partial RoPE, not over the whole head";
        add(text, partial, right.amplitude);
        add(
            "every pair turns, though the slowest should not",
            frequencies(base, pairs),
            right.amplitude,
        );
    }
    if let Some(window) = config.window.as_ref().filter(|window| window.rope != config.rope) {
        let (other, kind) =
            if *rope == config.rope { (&window.rope, "local") } else { (&config.rope, "global") };
        let text = format!(
            "the RoPE base of the {kind} layers, {}, is used in this one too",
            tidy(other.base.into(), 6)
        );
        add(&text, frequencies(other.base.into(), pairs), 1.0);
        add(&text, scaled_frequencies(other, reach), other.amplitude.into());
        let mut mixed = other.clone();
        mixed.base = rope.base;
        if kind == "global" {
            add(
                "the RoPE scaling of the global layers is applied in a local one",
                scaled_frequencies(&mixed, reach),
                mixed.amplitude.into(),
            );
        }
    }
    if rope.channels < right.head_dim {
        let end = if right.first == 0 { "first" } else { "last" };
        let text = format!("all of each head is rotated, not its {end} {} channels", rope.channels);
        let frequencies = frequencies(base, right.head_dim / 2);
        all.push(
            evidence.changed(
                text,
                Operation::Rotate(Rotation { frequencies, first: 0, ..right.clone() }),
            ),
        );
    }
    if let Some(norm) = site.inputs.first().filter(|input| input.op.is_norm()) {
        all.push(evidence.fed_by(
            "the heads are rotated without their norm",
            site.graph().inputs(norm).collect(),
        ));
    }
    all
}

/// Each pair's turn per position. Near positions settle the number of whole turns at far ones.
fn measured_frequencies(evidence: &Evidence<'_>, right: &Rotation) -> Vec<f64> {
    let (input, positions) =
        (evidence.site.input(0, evidence.tokens), evidence.site.positions(evidence.tokens));
    let mut rows: Vec<usize> = (0..positions.len()).filter(|&row| positions[row] > 0.0).collect();
    rows.sort_by(|&a, &b| positions[a].total_cmp(&positions[b]));
    let measure = |(pair, &guess): (usize, &f64)| {
        let (mut frequency, mut sum, mut total) = (guess, 0.0, 0.0);
        for &row in &rows {
            let (angle, _) = turn_of(right, pair, input.row(row), evidence.observed.row(row));
            let angle = angle + TAU * ((frequency * positions[row] - angle) / TAU).round();
            (sum, total) = (sum + angle * positions[row], total + positions[row].powi(2));
            frequency = sum / total;
        }
        frequency
    };
    right.frequencies.iter().enumerate().map(measure).collect()
}
