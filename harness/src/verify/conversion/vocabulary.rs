//! Vocabularies of two sizes. Checkpoints pad their embedding, and converters may drop the padding.

use anyhow::{Result, ensure};
use tokscope_engine::Model;

/// A note if the sizes differ by padding, and an error if they differ by ordinary tokens.
pub fn compare_sizes(model: &Model, base: &Model) -> Result<Option<String>> {
    let [ours, theirs] = [model, base].map(|it| it.config().vocab_size);
    if ours == theirs {
        return Ok(None);
    }
    let extra = ours.min(theirs) as u32..ours.max(theirs) as u32;
    let sizes = format!("the model's embedding has {ours} rows and the base's has {theirs}");
    // Only the base's tokenizer is asked: converters give padding names of their own.
    let tokenizer = base.tokenizer().ok();
    let spelt = |id: &u32| tokenizer.as_ref().is_some_and(|it| !it.bytes_of(*id).is_empty());
    let is_text = |id: &u32| {
        tokenizer.as_ref().and_then(|it| it.decode(&[*id]).ok()).is_some_and(|it| !it.is_empty())
    };
    let lost = extra.clone().filter(|_| ours < theirs).find(is_text);
    ensure!(
        lost.is_none(),
        "{sizes}, so the model lacks token {}, which is no padding; name the model that this file was made from",
        lost.unwrap_or_default()
    );
    Ok(Some(match extra.clone().filter(spelt).count() {
        0 => format!("{sizes}; the difference is taken for padding"),
        count => format!("{sizes}; the difference is padding and {count} reserved tokens"),
    }))
}
