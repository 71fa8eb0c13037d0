use approx::assert_abs_diff_eq;

use super::*;

const CHANCES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

fn frequencies(temperature: f32, top_k: usize, top_p: f32, min_p: f32) -> [f32; 5] {
    let mut sampler = Sampler::new(&Sampling {
        temperature,
        top_k,
        top_p,
        min_p,
        seed: 7,
        ..Sampling::default()
    })
    .unwrap();
    let mut seen = [0.0; 5];
    for _ in 0..40_000 {
        seen[sampler.sample(&CHANCES.map(f32::ln)).unwrap() as usize] += 1.0;
    }
    seen.map(|count| count / 40_000.0)
}

#[test]
fn picks_follow_the_filtered_distribution() {
    let cases = [
        ((1.0, 0, 1.0), CHANCES),
        ((0.5, 0, 1.0), CHANCES.map(|chance| chance * chance)),
        ((1.0, 2, 1.0), [0.0, 0.4, 0.0, 0.3, 0.0]),
        ((1.0, 0, 0.8), [0.0, 0.4, 0.0, 0.3, 0.15]),
        ((1.0, 3, 0.8), [0.0, 0.4, 0.0, 0.3, 0.0]),
        ((1.0, 99, 0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        ((0.0, 0, 1.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
    ];
    let with_min_p = [
        ((1.0, 0, 1.0, 0.3), [0.0, 0.4, 0.0, 0.3, 0.15]),
        ((0.5, 0, 1.0, 0.3), [0.0, 0.16, 0.0, 0.09, 0.0]),
    ];
    let cases = cases
        .map(|((temperature, top_k, top_p), weights)| ((temperature, top_k, top_p, 0.0), weights));
    for ((temperature, top_k, top_p, min_p), weights) in cases.into_iter().chain(with_min_p) {
        let expected = weights.map(|weight| weight / weights.iter().sum::<f32>());
        let found = frequencies(temperature, top_k, top_p, min_p);
        // Four standard errors.
        assert_abs_diff_eq!(found[..], expected[..], epsilon = 0.01);
        assert_eq!(found.map(|share| share == 0.0), expected.map(|share| share == 0.0));
    }
}

#[test]
fn unfiltered_picks_reach_the_unlikely_tokens_as_often_as_they_should() {
    // Four kinds of 100 tokens, so that the likeliest 128 end among equals.
    let shares = [0.1, 0.6, 0.0, 0.3f32];
    let logits: Vec<_> = (0..400).map(|token| shares[token % 4].ln()).collect();
    let settings = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, ..Sampling::default() };
    let mut sampler = Sampler::new(&settings).unwrap();
    let mut seen = [0.0; 4];
    for _ in 0..40_000 {
        seen[sampler.sample(&logits).unwrap() as usize % 4] += 1.0 / 40_000.0;
    }
    assert_abs_diff_eq!(seen[..], shares[..], epsilon = 0.01);
    assert_eq!(seen[2], 0.0);
}

#[test]
fn each_penalty_counts_its_own_tokens() {
    let picks = |change: fn(&mut Sampling), logits: [f32; 3]| {
        let mut settings = Sampling::greedy();
        change(&mut settings);
        let mut sampler = Sampler::new(&settings).unwrap();
        sampler.note_prompt(&[0, 0, 99]);
        [(); 4].map(|()| sampler.sample(&logits).unwrap())
    };
    assert_eq!(picks(|it| it.repetition_penalty = 2.0, [4.0, 3.0, 1.0]), [1, 0, 0, 0]);
    assert_eq!(picks(|it| it.repetition_penalty = 2.0, [-2.0, -3.0, -9.0]), [1, 0, 0, 0]);
    assert_eq!(
        picks(|it| (it.repetition_penalty, it.repetition_window) = (2.0, 1), [4.0, 3.0, 1.0]),
        [0, 1, 0, 1]
    );
    assert_eq!(picks(|it| it.presence_penalty = 1.5, [4.0, 3.0, 1.0]), [0, 1, 0, 0]);
    assert_eq!(picks(|it| it.frequency_penalty = 0.6, [4.0, 3.0, 1.0]), [0, 0, 1, 0]);
}

#[test]
fn the_seed_decides_the_picks() {
    let picks = |seed| {
        let mut sampler = Sampler::new(&Sampling { seed, ..Sampling::default() }).unwrap();
        [(); 30].map(|()| sampler.sample(&CHANCES).unwrap())
    };
    assert_eq!(picks(1), picks(1));
    assert_ne!(picks(1), picks(2));
}

#[test]
fn greedy_breaks_ties_towards_the_lower_id() {
    let mut sampler = Sampler::new(&Sampling::greedy()).unwrap();
    assert_eq!(sampler.sample(&[f32::NEG_INFINITY, 2.0, 1.0, 2.0]).unwrap(), 1);
}

#[test]
fn broken_logits_and_settings_are_errors() {
    let mut sampler = Sampler::new(&Sampling::greedy()).unwrap();
    for logits in [&[1.0, f32::NAN][..], &[f32::INFINITY], &[f32::NEG_INFINITY], &[]] {
        assert!(sampler.sample(logits).is_err());
    }
    assert!(Sampler::new(&Sampling { temperature: -1.0, ..Sampling::default() }).is_err());
    assert!(Sampler::new(&Sampling { top_p: f32::NAN, ..Sampling::default() }).is_err());
}
