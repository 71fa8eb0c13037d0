//! Vocabularies of two sizes. Checkpoints pad their embedding, and converters may drop the padding.

use anyhow::{Result, bail};
use tokscope_engine::Model;
use tokscope_engine::internal::vocabulary_difference;

/// A note if the sizes differ by padding, and an error if they differ by ordinary tokens.
pub fn compare_sizes(model: &Model, base: &Model) -> Result<Option<String>> {
    let rows = [model, base].map(|it| it.config().vocab_size);
    let [ours, theirs] = rows;
    if ours == theirs {
        return Ok(None);
    }
    let sizes = format!("the model's embedding has {ours} rows and the base's has {theirs}");
    // Either side's tokenizer can stand for both. A difference between them is blamed elsewhere.
    let tokenizer = base.tokenizer().or_else(|_| model.tokenizer()).ok();
    if let Some(difference) = tokenizer.and_then(|it| vocabulary_difference([&it, &it], rows)) {
        bail!(
            "{sizes}, and {difference}, which is no padding; name the model that this file was made from"
        );
    }
    Ok(Some(format!("{sizes}; the difference is taken for padding")))
}
