use tokscope_engine::{Error, Feed, Kernels, Logits, Model, Quant};

use crate::{all_logits, engine, families, open};

/// Long enough to cross a page of the cache and a segment of attention.
fn tokens(seed: u32) -> Vec<u32> {
    (0..140).map(|i| (i * i + seed * i + seed) % 97).collect()
}

#[test]
fn logits_do_not_depend_on_threads_or_chunks() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("k.gguf");
    open("builtin/model.gguf").write_gguf(Quant::Q4_K_M, &path, |_, _| {}).unwrap();
    for model in [open("llama-mixed.gguf"), open("llama-odd"), Model::open(&path).unwrap()] {
        for (kernels, exact) in
            Kernels::available().into_iter().flat_map(|k| [(k, false), (k, true)])
        {
            let whole = all_logits(&mut engine(&model, kernels, 1, exact), &tokens(1), 999);
            for (threads, chunk) in [(2, 1), (3, 13), (5, 65)] {
                let mut engine = engine(&model, kernels, threads, exact);
                assert!(
                    whole == all_logits(&mut engine, &tokens(1), chunk),
                    "{model:?} {kernels:?} {chunk}"
                );
                assert!(
                    whole.ends_with(engine.forward(&mut engine.new_cache(), &tokens(1)).unwrap())
                );
            }
        }
    }
}

#[test]
fn logits_do_not_depend_on_batch_mates() {
    for name in ["llama-mixed.gguf", "jamba"] {
        let mut engine = engine(&open(name), Kernels::default(), 2, false);
        let (long, short, silent) = (tokens(1), &tokens(2)[..9], &tokens(3)[..4]);
        let last_of_long = engine.forward(&mut engine.new_cache(), &long).unwrap().to_vec();
        let all_of_short = all_logits(&mut engine, short, 9);

        let [mut a, mut b, mut c] = [(); 3].map(|()| engine.new_cache());
        engine.forward(&mut a, &long[..139]).unwrap();
        let batch = &mut [
            Feed::new(&mut c, silent).logits(Logits::None),
            Feed::new(&mut a, &long[139..]),
            Feed::new(&mut b, short).logits(Logits::All),
        ];
        assert!(engine.step(batch).unwrap() == [last_of_long, all_of_short].concat());
    }
}

#[test]
fn skipping_the_tokens_without_logits_changes_none_in_any_family() {
    for name in families() {
        let mut engine = engine(&open(&name), Kernels::default(), 2, false);
        let width = engine.model().config().vocab_size;
        let (silent, last, all) = ([5, 6, 7], [3, 1, 4, 1, 5, 9], [2, 7, 1, 8]);
        let of_last = all_logits(&mut engine, &last, last.len());
        let of_all = all_logits(&mut engine, &all, all.len());

        let [mut a, mut b, mut c] = [(); 3].map(|()| engine.new_cache());
        let batch = &mut [
            Feed::new(&mut a, &silent).logits(Logits::None),
            Feed::new(&mut b, &last),
            Feed::new(&mut c, &all).logits(Logits::All),
        ];
        let expected = [&of_last[of_last.len() - width..], &of_all].concat();
        assert!(engine.step(batch).unwrap() == expected, "{name}");
    }
}

#[test]
fn forked_and_truncated_caches_behave_like_fresh_ones() {
    for name in ["llama-biased", "mamba", "jamba"] {
        let mut engine = engine(&open(name), Kernels::default(), 1, false);
        let (first, second) = (tokens(1), [&tokens(1)[..70], &tokens(2)[..5]].concat());
        let expected = [&first, &second]
            .map(|all| engine.forward(&mut engine.new_cache(), all).unwrap().to_vec());

        let mut original = engine.new_cache();
        engine.forward(&mut original, &first[..139]).unwrap();
        let mut fork = original.clone();
        fork.truncate(70);
        assert_eq!(engine.forward(&mut fork, &second[70..]).unwrap(), expected[1]);
        assert_eq!(engine.forward(&mut original, &first[139..]).unwrap(), expected[0]);
    }
}

#[test]
fn a_refused_step_leaves_the_cache_alone() {
    let mut small = engine(&open("llama-odd"), Kernels::default(), 1, false);
    let mut cache = small.new_cache().with_limit(4);
    small.forward(&mut cache, &[1, 2, 3]).unwrap();
    assert!(matches!(
        small.forward(&mut cache, &[1, 2]),
        Err(Error::ContextFull { needed: 5, limit: 4 })
    ));
    assert!(small.forward(&mut cache, &[97]).unwrap_err().to_string().contains("0 to 96"));
    assert!(small.forward(&mut cache, &[]).is_err());
    assert!(small.step(&mut [Feed::new(&mut cache, &[1]).positions(&[1, 2])]).is_err());
    assert!(
        engine(&open("llama-biased"), Kernels::default(), 1, false)
            .forward(&mut cache, &[1])
            .is_err()
    );
    assert_eq!(cache.len(), 3);
}
