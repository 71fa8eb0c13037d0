//! Any bytes are refused, or give a model that runs and a tokenizer that answers.
#![no_main]

use tokscope_engine::{Engine, EngineOptions, Model};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(model) = Model::from_gguf_bytes("fuzz", bytes.to_vec()) else { return };
    let _ = (model.quant_label(), model.chat_template());
    if let Ok(tokenizer) = model.tokenizer() {
        let _ = tokenizer.encode("a <s>é 12").map(|tokens| tokenizer.decode(&tokens));
    }
    let mut options = EngineOptions::default();
    (options.threads, options.cache_dir) = (1, None);
    let mut engine = Engine::new(&model, &options).expect("one thread always starts");
    let mut cache = engine.new_cache().with_limit(2);
    engine.forward(&mut cache, &[0, 0]).expect("every model has token 0");
});
