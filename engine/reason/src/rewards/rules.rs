//! Rewards that need no model.

use std::path::Path;

use serde_json::Value;
use tokscope_base::bytes::Bytes;
use tokscope_base::{Error, Result};

use super::{Reward, Versioned, each, task_of};
use crate::extract::Extractor;
use crate::pattern::fixed;
use crate::steps::Combine;
use crate::wording::without_reasoning;
use crate::{arithmetic, pattern, steps};

/// For an answer with no equation: better than a wrong one, and worse than a right one.
const UNCHECKED: f64 = 0.5;
const LARGEST_SCHEMA: usize = 1 << 20;

pub fn answer(extractor: Extractor) -> impl Reward {
    each(move |it| Ok(task_of(it)?.is_right(&it.sample.text, &extractor).into()))
}

pub fn logprob() -> impl Reward {
    each(|it| Ok(it.sample.logprob().exp()))
}

pub fn format(source: &str) -> Result<impl Reward + use<>> {
    let whole =
        pattern::compile(source).and_then(|_| pattern::compile(&format!("^(?s:{source})$")));
    let whole = whole.map_err(Error::Argument)?;
    Ok(each(move |it| Ok(whole.is_match(it.sample.text.trim()).into())))
}

pub fn arithmetic(combine: Combine) -> impl Reward {
    each(move |it| {
        let text = &it.sample.text;
        let checked =
            steps::split(text).into_iter().filter_map(|step| arithmetic::check(&text[step]));
        Ok(combine.of(&Vec::from_iter(checked.map(f64::from))).unwrap_or(UNCHECKED))
    })
}

/// `source` is a schema, or its file's name.
pub fn schema(source: &str) -> Result<impl Reward + use<>> {
    let is_inline = source.trim_start().starts_with('{');
    let name = Path::new(if is_inline { "the schema" } else { source });
    let file = (!is_inline).then(|| Bytes::map(name)).transpose()?;
    let bytes = file.as_deref().unwrap_or(source.as_bytes());
    let refuse = |cause: &dyn std::fmt::Display| {
        Error::file(
            name,
            format!(r#"expected a JSON Schema in UTF-8, such as {{"type": "object"}}: {cause:#}"#),
        )
    };
    if bytes.len() > LARGEST_SCHEMA {
        return Err(refuse(&"it is over 1 MiB"));
    }
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let value: Value = serde_json::from_slice(bytes).map_err(|cause| refuse(&cause))?;
    let (mut schemas, mut compiler, url) =
        (boon::Schemas::new(), boon::Compiler::new(), "urn:reward");
    // With no scheme, a reference cannot read a file.
    compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
    compiler.enable_format_assertions();
    compiler.add_resource(url, value).map_err(|cause| refuse(&cause))?;
    let index = compiler.compile(url, &mut schemas).map_err(|cause| refuse(&cause))?;
    let reward = each(move |it| {
        let text = without_reasoning(&it.sample.text).trim();
        let fenced = fixed!(r"(?s)^```(?:json)?(.*)```$").captures(text);
        let value = serde_json::from_str::<Value>(fenced.as_ref().map_or(text, |it| &it[1]));
        Ok(value.is_ok_and(|value| schemas.validate(&value, index).is_ok()).into())
    });
    Ok(Versioned(reward, format!("{:016x}", xxhash_rust::xxh3::xxh3_64(bytes))))
}
