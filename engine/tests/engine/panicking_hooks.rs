use std::panic::{AssertUnwindSafe, catch_unwind};

use tokscope_engine::{Engine, Feed, Hook, Kernels, KvCache};

use crate::{engine, open};

fn step(
    engine: &mut Engine,
    caches: &mut [KvCache; 2],
    tokens: &[u32],
    hooks: impl FnMut(Hook, &mut [f32]),
) -> Vec<f32> {
    let mut feeds = caches.each_mut().map(|cache| Feed::new(cache, tokens));
    engine.step_with_hooks(&mut feeds, hooks).unwrap().to_vec()
}

/// The first step's hook changes what is cached, so computing the cache again would not do.
#[test]
fn a_panic_at_any_hook_leaves_every_cache_as_it_was() {
    // They cross a page's end, and LongRoPE's original context.
    let abandoned: Vec<u32> = (0..70).collect();
    for name in ["llama3", "phi3", "mixtral", "mamba", "jamba"] {
        let model = open(name);
        let mut engine = engine(&model, Kernels::default(), 2, false);
        let start = |engine: &mut Engine| {
            let mut caches = [(); 2].map(|()| engine.new_cache().with_limit(100));
            step(engine, &mut caches, &[3, 1, 4], |hook, rows| {
                if hook == Hook::EMBED {
                    rows.reverse();
                }
            });
            caches
        };
        let mut undisturbed = start(&mut engine);
        let expected = step(&mut engine, &mut undisturbed, &[1, 5], |_, _| {});
        for faulty in model.config().hooks() {
            let mut caches = start(&mut engine);
            let outcome = catch_unwind(AssertUnwindSafe(|| {
                step(&mut engine, &mut caches, &abandoned, |hook, rows| {
                    if hook == faulty {
                        std::panic::resume_unwind(Box::new("the hook's own"));
                    }
                    rows.fill(f32::NAN);
                })
            }));
            assert_eq!(outcome.unwrap_err().downcast_ref(), Some(&"the hook's own"));
            assert_eq!(caches.each_ref().map(KvCache::tokens), [[3, 1, 4]; 2]);
            let found = step(&mut engine, &mut caches, &[1, 5], |_, _| {});
            assert!(found == expected, "{name}, after a panic at {faulty}");
        }
    }
}
