//! The list of embeddings.

use axum::response::sse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Value, json};

use super::Writer;
use super::progress::{News, Usage};
use crate::refusal::Result;
use crate::shared::Shared;

#[derive(Serialize)]
pub struct Embeddings {
    object: &'static str,
    data: Vec<Option<Entry>>,
    model: String,
    usage: Value,
    #[serde(skip)]
    is_base64: bool,
    #[serde(skip)]
    dimensions: usize,
}

#[derive(Clone, Serialize)]
struct Entry {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

impl Embeddings {
    pub fn new(shared: &Shared, count: usize, is_base64: bool, dimensions: usize) -> Self {
        let model = shared.settings.name.clone();
        Self {
            object: "list",
            data: vec![None; count],
            model,
            usage: Value::Null,
            is_base64,
            dimensions,
        }
    }
}

impl Writer for Embeddings {
    fn start(&mut self) -> Vec<sse::Event> {
        Vec::new()
    }

    fn push(&mut self, index: usize, news: News) -> Vec<sse::Event> {
        let News::Finished(_, Some(mut values)) = news else { return Vec::new() };
        if self.dimensions < values.len() {
            values.truncate(self.dimensions);
            let length = values.iter().map(|value| value * value).sum::<f32>().sqrt();
            values.iter_mut().for_each(|value| *value /= length.max(f32::MIN_POSITIVE));
        }
        let embedding = match self.is_base64 {
            true => {
                let bytes: Vec<_> = values.into_iter().flat_map(f32::to_le_bytes).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
            false => Vector::Floats(values),
        };
        self.data[index] = Some(Entry { object: "embedding", index, embedding });
        Vec::new()
    }

    fn end(&mut self, _: Result<&Usage>) -> Vec<sse::Event> {
        Vec::new()
    }

    fn whole(&mut self, usage: &Usage) -> String {
        self.usage = json!({"prompt_tokens": usage.prompt, "total_tokens": usage.prompt});
        serde_json::to_string(self).expect("every key is a text")
    }
}
