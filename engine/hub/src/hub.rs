//! From a name to a model: fetch, convert, open, quantize.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tokscope_base::text::printable;
use tokscope_engine::internal::{AdapterConfig, Checksum};
use tokscope_engine::{Model, Quant, Tokenizer, default_cache_dir};

use crate::bundled::Bundled;
use crate::cache::{Cache, note_source};
use crate::download::Resolver;
use crate::download::store::Store;
use crate::events::{Event, Events, OnEvent};
use crate::located::Located;
use crate::pickle::{self, Converter};
use crate::repository::Repository;
use crate::selection::names::TOKENIZER;
use crate::spec::{BUILTIN_NAME, ModelSpec, Place};
use crate::{adapters, identity, selection};

/// Where a [`Hub`] keeps files, and whom it tells. Start from the default and set fields.
#[derive(Clone)]
#[non_exhaustive]
pub struct HubOptions {
    /// Where quantized and converted models are kept. The default is [`default_cache_dir`]. If it
    /// cannot be written, there is a warning, and a temporary folder lasts as long as the models do.
    pub cache_dir: PathBuf,
    /// Where downloads are kept, in the layout of `huggingface_hub`. The default, `None`, is that
    /// library's own folder.
    pub download_dir: Option<PathBuf>,
    /// Make no request, and use only what has been downloaded.
    pub offline: bool,
    /// Is told of progress and warnings. The default drops them.
    pub on_event: Option<OnEvent>,
    /// What errors call `offline`.
    #[doc(hidden)]
    pub offline_name: &'static str,
    /// The GGUF file that the name `built-in` stands for.
    #[doc(hidden)]
    pub builtin_model: Option<fn() -> &'static [u8]>,
    #[doc(hidden)]
    pub convert_pickles: Option<Converter>,
}

impl Default for HubOptions {
    fn default() -> Self {
        Self {
            cache_dir: default_cache_dir(),
            download_dir: None,
            offline: false,
            on_event: None,
            offline_name: "offline mode",
            builtin_model: None,
            convert_pickles: None,
        }
    }
}

/// Opens models and tokenizers by name. Threads and processes may share its folders.
#[derive(Clone)]
pub struct Hub {
    cache: Cache,
    store: Store,
    events: Events,
    builtin_model: Option<fn() -> &'static [u8]>,
    convert_pickles: Option<Converter>,
}

impl Hub {
    /// Touches no file and no network yet.
    pub fn new(options: HubOptions) -> Self {
        Self::with_cache(Cache::new(options.cache_dir.clone(), options.on_event.clone()), options)
    }

    /// `cache` takes the place of `options.cache_dir`.
    #[doc(hidden)]
    pub fn with_cache(cache: Cache, options: HubOptions) -> Self {
        let events = Events(options.on_event);
        let offline = options.offline.then_some(options.offline_name);
        Self {
            cache,
            store: Store { folder: options.download_dir, offline, events: events.clone() },
            events,
            builtin_model: options.builtin_model,
            convert_pickles: options.convert_pickles,
        }
    }

    /// Opens a path or a hub id, with any `@REVISION` and `:QUANT`. A model that is complete in the
    /// cache costs no request.
    pub fn open(&self, name: &str) -> Result<Located> {
        self.locate(&name.parse()?)
    }

    /// [`open`](Self::open) for a name that has been parsed.
    pub fn locate(&self, spec: &ModelSpec) -> Result<Located> {
        self.load(spec, self.fetch(spec)?)
    }

    /// Downloads what a hub id now stands for, even if an older commit is cached. For a path, or
    /// offline, it does nothing.
    pub fn update(&self, spec: &ModelSpec) -> Result<()> {
        spec.adapter().map_or(Ok(()), |adapter| self.update(adapter))?;
        match &spec.place {
            Place::Hub(id) => self.resolver(id).update(spec.quant()),
            _ => Ok(()),
        }
    }

    /// Opens the tokenizer of a file, a folder or a hub id, and downloads no weights.
    pub fn tokenizer(&self, name: &str) -> Result<Tokenizer> {
        Ok(Tokenizer::open(self.tokenizer_file(name)?)?)
    }

    /// The `tokenizer.json` that `name` stands for. If that is missing, the engine reads an older
    /// form beside it.
    #[doc(hidden)]
    pub fn tokenizer_file(&self, name: &str) -> Result<PathBuf> {
        let path = Path::new(name);
        if path.exists() {
            return Ok(if path.is_dir() { path.join(TOKENIZER) } else { path.to_owned() });
        }
        let id = Repository::parse(name).with_context(|| {
            format!(
                "{}: no such file; expected a tokenizer.json, its folder, or a hub id of the form owner/name",
                printable(name)
            )
        })?;
        Ok(self.resolver(&id).tokenizer()?.join(TOKENIZER))
    }

    /// The first half of [`locate`](Self::locate): the file or folder that `spec` starts from.
    /// `None` for the built-in model.
    #[doc(hidden)]
    pub fn fetch(&self, spec: &ModelSpec) -> Result<Option<PathBuf>> {
        let bundled = spec.bundled();
        let at = |quant| bundled.iter().find(|it| it.quant.as_deref() == quant);
        // A checkpoint is the source of every quantization, but a GGUF file may be one of many.
        let checkpoint = at(None).filter(|it| it.path().is_dir());
        if let Some(found) = at(spec.quant()).or(checkpoint) {
            return Ok(Some(found.path()));
        }
        self.fetch_unbundled(spec).or_else(|cause| {
            let titles: Vec<_> = bundled.iter().map(|it| printable(&it.title())).collect();
            match at(None) {
                Some(found) => Ok(Some(found.path())),
                None if titles.is_empty() => Err(cause),
                None => bail!("{cause:#}; a bundle has installed {}", titles.join(" and ")),
            }
        })
    }

    fn fetch_unbundled(&self, spec: &ModelSpec) -> Result<Option<PathBuf>> {
        let is_quantized_here = |folder: &Path| self.has_quantized(folder, spec.quant());
        Ok(Some(match &spec.place {
            Place::Builtin => return Ok(None),
            Place::Local(folder) if folder.is_dir() => {
                selection::in_folder(folder, spec.quant(), &self.events)?
            }
            Place::Local(file) => file.clone(),
            Place::Hub(id) => self.resolver(id).model(spec.quant(), is_quantized_here)?,
            Place::Bundled(name) => bail!("{}: no such file or folder", printable(name)),
        }))
    }

    /// The second half: opens what [`fetch`](Self::fetch) gave, converting and quantizing it as needed.
    #[doc(hidden)]
    pub fn load(&self, spec: &ModelSpec, fetched: Option<PathBuf>) -> Result<Located> {
        let located = match fetched.as_deref().filter(|path| adapters::is_alone(path)) {
            Some(folder) => {
                let fix = || {
                    let name = printable(&spec.without_adapter().name());
                    format!(
                        "{name} is an adapter, whose base cannot be opened (name it with -m, and the adapter with --lora)"
                    )
                };
                AdapterConfig::read(folder)?;
                adapters::adapted(
                    self.base_of(folder, spec.quant()).with_context(fix)?,
                    &spec.name(),
                    folder,
                )?
            }
            None => self.load_weights(&spec.without_adapter(), fetched)?,
        };
        let Some(adapter) = spec.adapter() else { return Ok(located) };
        let folder = match adapter.local_path() {
            Some(path) => Some(path.into()),
            None => self.fetch(adapter)?,
        };
        match folder {
            Some(folder) => adapters::adapted(located, &spec.name(), &folder),
            None => Ok(located),
        }
    }

    fn base_of(&self, adapter: &Path, quant: Option<&str>) -> Result<Located> {
        let base = adapters::base_of(adapter)?;
        let base = quant.map_or(base.clone(), |quant| base.with_quant(quant));
        let fetched = self.fetch(&base)?;
        ensure!(
            !fetched.as_deref().is_some_and(adapters::is_alone),
            "it names another adapter as its base"
        );
        self.load_weights(&base, fetched)
    }

    fn load_weights(&self, spec: &ModelSpec, fetched: Option<PathBuf>) -> Result<Located> {
        let located = self.open_fetched(spec, fetched)?;
        let name = match spec.local_path() {
            Some(path) => std::path::absolute(path)?.display().to_string(),
            None => spec.name(),
        };
        // PEFT knows no types, so one is named only where it chose the file.
        let chosen = spec.quant().filter(|_| located.base.is_none());
        let weights_name = chosen.map_or(name.clone(), |quant| format!("{name}:{quant}"));
        Ok(Located { weights_name, ..located })
    }

    fn open_fetched(&self, spec: &ModelSpec, fetched: Option<PathBuf>) -> Result<Located> {
        let convert =
            |path| pickle::readable(path, &self.cache, self.convert_pickles, &self.events);
        let readable = fetched.as_deref().map(convert).transpose()?;
        let found = self.open_path(spec.name(), readable.clone());
        let found = match fetched.filter(|path| Some(path) != readable.as_ref()) {
            Some(source) => found.with_context(|| format!("{}, once converted", source.display())),
            None => found,
        };
        let is_it = |it: &Bundled| it.quant.as_deref() == spec.quant();
        if let Some(bundled) = spec.bundled().into_iter().find(is_it) {
            let found = found.context("a bundled model is damaged, and its bundle repairs it")?;
            let reference = Some(bundled.folder.join(Bundled::REFERENCE));
            return Ok(Located { reference, ..found });
        }
        let found = found?;
        match spec.quant() {
            Some(label) if !found.is_gguf_of(label) => self.quantized(found, label.parse()?),
            _ => Ok(found),
        }
    }

    /// [`Model::write_gguf`], with its progress and warnings as events.
    #[doc(hidden)]
    pub fn write_gguf(&self, model: &Model, quant: Quant, path: &Path) -> Result<()> {
        let progress = self.events.start(Event::Quantizing(quant));
        let warnings =
            model.write_gguf(quant, path, |done, total| progress.set(done as u64, total as u64))?;
        drop(progress);
        warnings.iter().for_each(|warning| self.events.warn(warning));
        Ok(())
    }

    /// A hash of all that a file made from `model` depends on.
    #[doc(hidden)]
    pub fn source_id(&self, model: &Model) -> String {
        identity::source_id(model, self.cache.configured())
    }

    /// Lists the data set `owner/name`, at any `@revision`.
    #[cfg(feature = "hub")]
    #[doc(hidden)]
    pub fn dataset(&self, id: &str) -> Result<crate::download::dataset::Dataset> {
        crate::download::dataset::Dataset::list(&self.store, id)
    }

    /// The folder of downloads.
    #[doc(hidden)]
    pub fn download_dir(&self) -> Result<PathBuf> {
        self.store.root()
    }

    /// The id and the folder of each repository that has been downloaded from.
    #[doc(hidden)]
    pub fn downloads(&self) -> Result<Vec<(String, PathBuf)>> {
        let repositories = self.store.repositories()?;
        Ok(repositories.into_iter().map(|(id, folder)| (id.to_string(), folder)).collect())
    }

    fn resolver<'a>(&'a self, id: &'a Repository) -> Resolver<'a> {
        Resolver { store: &self.store, id }
    }

    fn open_path(&self, name: String, path: Option<PathBuf>) -> Result<Located> {
        let model = match (&path, self.builtin_model) {
            (Some(path), _) => Model::open(path)?,
            (None, Some(bytes)) => Model::from_gguf_bytes(BUILTIN_NAME, bytes())?,
            (None, None) => bail!(
                "only the tokscope command and its Python package have a built-in model; name a file, a folder or a hub id"
            ),
        };
        Ok(Located {
            model,
            weights_name: name.clone(),
            name,
            base: None,
            reference: None,
            path,
            _cache: self.cache.clone(),
        })
    }

    fn quantized(&self, base: Located, quant: Quant) -> Result<Located> {
        let file = self.quantized_file(&base.model, quant)?;
        let path = file.path().to_owned();
        if file.verified().is_none() || Model::open(&path).is_err() {
            self.events.note(format_args!("quantizing {} to {quant}, once", base.name));
            self.write_gguf(&base.model, quant, &path)?;
            file.record()?;
            note_source(&path, &format!("{}:{quant}", base.name));
        } else if base.model.tensors().any(|tensor| !tensor.dtype().is_float()) {
            let source = base.title();
            self.events
                .warn(format_args!("this {quant} was made from {source}, whose losses stay"));
        }
        let quantized = self.open_path(base.name.clone(), Some(path))?;
        Ok(Located { base: Some(Box::new(base)), ..quantized })
    }

    fn quantized_file(&self, model: &Model, quant: Quant) -> Result<Checksum> {
        self.cache.file(&format!("models/{}-{quant}.gguf", self.source_id(model)))
    }

    fn has_quantized(&self, folder: &Path, label: Option<&str>) -> bool {
        let Some(quant) = label.and_then(|label| label.parse().ok()) else { return false };
        let Ok(model) = Model::open(folder) else { return false };
        self.quantized_file(&model, quant).is_ok_and(|file| file.path().exists())
    }
}
