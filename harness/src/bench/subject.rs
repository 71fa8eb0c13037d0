//! A model of a sweep, with all that its rows say about it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use itertools::Itertools;
use tokscope_engine::{Quant, default_cache_dir};

use super::quality::{self, Quality};
use super::variant::Variant;
use crate::board::files::Parcel;
use crate::console;
use crate::models::{self, Located, ModelSpec};

/// A model as the sweep names it. There may be no such model.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub quant: Option<String>,
    spec: Result<ModelSpec, String>,
}

impl Named {
    pub fn parse(text: &str) -> Self {
        match text.parse::<ModelSpec>() {
            Ok(spec) => {
                Self { name: spec.name(), quant: spec.quant().map(Into::into), spec: Ok(spec) }
            }
            Err(cause) => {
                let parts =
                    text.rsplit_once(':').filter(|(_, quant)| quant.parse::<Quant>().is_ok());
                let (name, quant) = parts.map_or((text, None), |(name, quant)| (name, Some(quant)));
                Self {
                    name: name.into(),
                    quant: quant.map(str::to_ascii_uppercase),
                    spec: Err(format!("{cause:#}")),
                }
            }
        }
    }

    pub fn with_quant(&self, quant: &str) -> Self {
        let spec = self.spec.clone().map(|spec| spec.with_quant(quant));
        Self { name: self.name.clone(), quant: Some(quant.to_ascii_uppercase()), spec }
    }
}

impl PartialEq for Named {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.quant) == (&other.name, &other.quant)
    }
}

impl Eq for Named {}

impl Hash for Named {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, &self.quant).hash(state);
    }
}

/// Each model of a sweep, or why it cannot be had.
pub struct Subjects<'a>(IndexMap<&'a Named, Result<Subject, String>>);

impl<'a> Subjects<'a> {
    /// Downloads and quantizes as needed.
    pub fn locate(models: impl Iterator<Item = &'a Named>) -> Self {
        let locate = |model: &Named| {
            Subject::locate(model.spec.as_ref()?).map_err(|cause| format!("{cause:#}"))
        };
        Self(models.unique().map(|model| (model, locate(model))).collect())
    }

    pub fn get(&self, model: &Named) -> Result<&Subject> {
        self.0[model].as_ref().map_err(|reason| anyhow!("{reason}"))
    }

    pub fn has_failed(&self, model: &Named) -> bool {
        self.0.get(model).is_some_and(Result::is_err)
    }

    pub fn failures(&self) -> Vec<&String> {
        self.0.values().filter_map(|found| found.as_ref().err()).unique().collect_vec()
    }

    /// `bases` are the originals that the user named, for files that came quantized.
    pub fn measure_quality(
        &mut self,
        models: &[&Named],
        variants: &[&Variant],
        bases: &[Located],
        wants_kl: bool,
    ) {
        for model in models {
            if let Ok(subject) = &mut self.0[*model] {
                subject.original = quality::original(&subject.located, bases);
                let measure = |variant: &&Variant| {
                    let found = quality::measure(
                        &subject.located,
                        subject.original.as_ref(),
                        variant,
                        wants_kl,
                    );
                    ((*variant).clone(), found)
                };
                subject.quality = variants.iter().map(measure).collect();
                // A cell with several ranks has this process as its rank 0, and counts its memory.
                let models = [&subject.located].into_iter().chain(&subject.original);
                models.for_each(|it| it.model.release_all());
            }
        }
        let originals = || self.0.values().flatten().filter_map(|it| it.original.as_ref());
        for base in bases.iter().filter(|base| originals().all(|it| it.name != base.name)) {
            console::warn(format_args!(
                "--base {}: no quantized file of this sweep is smaller, with its shape and its tokens",
                base.name
            ));
        }
    }
}

pub struct Subject {
    pub located: Located,
    pub quant: String,
    pub hash: String,
    /// Covers its settings as well as its weights.
    pub source_id: String,
    /// What it was quantized from, or itself if it is not quantized.
    pub original: Option<Located>,
    pub quality: HashMap<Variant, Quality>,
    parcel: OnceLock<Result<Parcel>>,
}

impl Subject {
    fn locate(spec: &ModelSpec) -> Result<Self> {
        let located = models::locate(spec)?;
        Ok(Self {
            quant: spec.quant().map_or_else(|| located.model.quant_label(), str::to_owned),
            hash: located.model.content_id(Some(&default_cache_dir())),
            source_id: models::source_id(&located.model),
            original: None,
            quality: HashMap::new(),
            parcel: OnceLock::new(),
            located,
        })
    }

    pub fn parcel(&self) -> Result<&Parcel> {
        let parcel = self.parcel.get_or_init(|| Parcel::of_model(&self.located));
        parcel.as_ref().map_err(|cause| anyhow!("{cause:#}"))
    }
}
