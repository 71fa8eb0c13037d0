//! Vocabularies of two sizes. Checkpoints pad their embedding, and converters may drop the padding.

use anyhow::{Result, bail};
use tokscope_engine::Model;
use tokscope_engine::internal::vocabulary_difference;

use crate::verdict::Report;

/// Notes sizes that differ by padding, and refuses those that differ by ordinary tokens.
pub fn compare_sizes(model: &Model, base: &Model, report: &mut Report) -> Result<()> {
    let rows = [model, base].map(|it| it.config().vocab_size);
    let [ours, theirs] = rows;
    if ours == theirs {
        return Ok(());
    }
    let sizes = format!("the model's embedding has {ours} rows and the base's has {theirs}");
    let larger = if ours > theirs { model } else { base };
    let Ok(tokenizer) = larger.tokenizer() else {
        report.leave_unchecked([format!(
            "{sizes}; the difference is taken for padding, though no tokenizer shows that it is"
        )]);
        return Ok(());
    };
    // A difference among the tokens that both have is blamed elsewhere.
    if let Some(difference) = vocabulary_difference([&tokenizer; 2], rows) {
        bail!(
            "{sizes}, and {difference}, which is no padding; name the model that this file was made from"
        );
    }
    report.notes.push(format!("{sizes}; the difference is padding"));
    Ok(())
}
