//! Reads another engine's dump as a trace: by its names, by a map, or by its values.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use globset::{Glob, GlobSet};
use tokscope_base::atomic_file::AtomicFile;
use tokscope_trace::dump::Dump;
use tokscope_trace::foreign::Known;
use tokscope_trace::names::NameMap;
use tokscope_trace::{Precision, Sequence, Trace};
use tokscope_verify::BesideHooks;
use tokscope_verify::Report;
use tokscope_verify::matching::{self, Matched};
use tokscope_verify::reference::{Reference, fill_tails};

use crate::console;

const AUTO: &str = "auto";

#[derive(clap::Args)]
pub struct OtherEngine {
    /// What another engine calls its tensors: auto matches them by their values; or transformers,
    /// llama.cpp, or a JSON name map [default: auto, unless some are named after a layer's hooks]
    #[arg(long, value_name = "PRESET_OR_FILE")]
    pub names: Option<String>,
    /// Write the map that auto finds, to edit it and give it to --names
    #[arg(long, value_name = "FILE")]
    save_names: Option<String>,
    /// Do not judge the hooks or tensors that match, such as '*.ffn_act'; may be repeated
    #[arg(long, value_name = "GLOB")]
    ignore: Vec<Glob>,
    /// How that engine rounds: f64, f32, tf32, f16, f16-accumulate, bf16, fp8, int8, int16,
    /// f16-cache or llama.cpp [default: as its trace's metadata or its tensors' type says]
    #[arg(long)]
    pub precision: Option<Precision>,
}

/// What a dump is read against.
pub struct Against<'a, R> {
    pub reference: &'a mut R,
    /// It is asked only about a dump that is not in our own format.
    pub known: &'a dyn Fn() -> Result<Known>,
    /// The presets lead to the engine's hooks, which other references do not have.
    pub has_our_hooks: bool,
}

struct Candidate {
    trace: Trace,
    matched: Option<Matched>,
}

impl OtherEngine {
    /// Whether any option about a dump's names is given.
    pub fn describes_names(&self) -> bool {
        self.names.is_some() || self.save_names.is_some() || !self.ignore.is_empty()
    }

    pub fn has_a_map(&self) -> bool {
        self.names.as_deref().is_some_and(|names| names != AUTO)
    }

    pub fn ignores(&self, name: &str) -> bool {
        self.ignore.iter().any(|glob| glob.compile_matcher().is_match(name))
    }

    /// The one that `--names` gives, or else one that changes no name.
    pub fn map(&self) -> Result<NameMap> {
        let names = self.names.as_deref().filter(|names| *names != AUTO);
        names.map_or_else(|| Ok(NameMap::default()), NameMap::load)
    }

    /// Those of a dump's outputs that no trace can hold, and that the options do not speak of.
    pub fn outputs_beside_hooks<'a>(&self, dump: &'a Dump) -> Result<BesideHooks<'a>> {
        let map = self.map()?;
        Ok(BesideHooks::of(dump, |name| self.ignores(name) || map.has_rule_for(name)))
    }

    /// Refuses the options that would do nothing for a dump of outputs alone.
    pub fn allow_only_outputs(&self) -> Result<()> {
        ensure!(
            self.save_names.is_none() && self.ignore.is_empty(),
            "only outputs are there to judge, and --save-names and --ignore are for hooks; leave them out"
        );
        Ok(())
    }

    /// By its names alone.
    pub fn open(&self, dump: &Dump, known: &dyn Fn() -> Result<Known>) -> Result<Trace> {
        let trace = match dump.is_trace() && !self.has_a_map() {
            true => Trace::of_own_dump(dump)?,
            false => Trace::of_dump(dump, &self.map()?, known()?)?,
        };
        Ok(match self.precision {
            Some(precision) => trace.with_precision(precision),
            None => trace,
        })
    }

    /// Reads the dump, and has `check` judge it. The sequence is the one that it was read with.
    pub fn judge<R: Reference>(
        &self,
        dump: &Dump,
        mut against: Against<'_, R>,
        mut check: impl FnMut(&mut R, &Trace) -> Result<Report>,
    ) -> Result<(Report, Sequence)> {
        let globs = GlobSet::new(&self.ignore).context("--ignore")?;
        let is_ignored = |trace: &Trace, hook: &str| {
            globs.is_match(hook) || trace.origins.get(hook).is_some_and(|it| globs.is_match(it))
        };
        let kept = dump.without(|name| globs.is_match(name));
        let mut candidate = self.read(&kept, &mut against)?;
        let trace = candidate.trace.without(|hook| is_ignored(&candidate.trace, hook));
        let has_ignored = kept.names().count() < dump.names().count()
            || trace.tables().len() < candidate.trace.tables().len();
        if !has_ignored && !self.ignore.is_empty() {
            console::warn("--ignore matches no hook and no tensor");
        }
        let mut report = check(against.reference, &trace)?;
        // An ignored hook may be known to differ, and then later ones follow only from its own values.
        if has_ignored
            && !report.passed()
            && against.reference.can_replace()
            && let Ok(whole) = self.read(dump, &mut against)
            && let Ok(mut other) = check(against.reference, &whole.trace)
        {
            other.pardon(|hook| is_ignored(&whole.trace, hook));
            if other.failures().len() < report.failures().len() {
                (candidate, report) = (whole, other);
            }
        }
        if let Some(matched) = &candidate.matched {
            matched.add_to(&mut report);
            self.save(dump, matched)?;
        }
        Ok((report, candidate.trace.sequence))
    }

    fn read<R: Reference>(&self, dump: &Dump, against: &mut Against<'_, R>) -> Result<Candidate> {
        let mut matched = None;
        if self.wants_matching(dump, against) {
            let inputs = matching::sequence_of(dump, || Ok((against.known)()?.tokens))?;
            let of_preset = self.names.as_deref().filter(|it| *it == "llama.cpp");
            let precision = self.precision.or(of_preset.map(|_| Precision::LlamaCpp));
            console::note(format_args!("matching the arrays of {} by their values", dump.name));
            matched = Some(matching::match_names(dump, &inputs, precision, against.reference)?);
        }
        // Unasked, matching gives way to the names that a dump does have, unless it finds more.
        let is_asked = self.names.is_some() || self.save_names.is_some();
        let has_hooks = |it: &Matched| it.matches.iter().any(|it| it.tensor == it.hook);
        let matched = matched.filter(|it| is_asked || it.adds_to_names() || !has_hooks(it));
        let mut trace = match &matched {
            Some(matched) => matched.trace.clone(),
            None => self.open(dump, against.known)?,
        };
        fill_tails(&mut trace, against.reference)?;
        Ok(Candidate { trace, matched })
    }

    fn wants_matching<R: Reference>(&self, dump: &Dump, against: &Against<'_, R>) -> bool {
        if let Some(names) = self.names.as_deref() {
            let is_preset = ["transformers", "llama.cpp"].contains(&names);
            return names == AUTO || (is_preset && !against.has_our_hooks);
        }
        let steps = against.reference.steps();
        let is_hook = |name: &&str| {
            steps.iter().any(|step| step.name == *name)
                || (against.has_our_hooks && tokscope_trace::order::is_own_name(name))
        };
        let floats = dump.names().filter(|name| dump.precision(name).is_some());
        let (hooks, others): (Vec<_>, Vec<_>) = floats.partition(is_hook);
        let tolerated = match (against.has_our_hooks, against.reference.can_replace()) {
            (true, true) if hooks.iter().any(|name| name.starts_with("layers.")) => usize::MAX,
            (true, true) | (false, _) => 0,
            // Two dumps that share names are compared by them, whatever else either holds.
            (true, false) if hooks.iter().any(|name| *name != "logits") => usize::MAX,
            (true, false) => 1,
        };
        self.save_names.is_some() || others.len() > tolerated
    }

    /// Refuses a bad map, or a file that would be lost, before any work is done.
    pub fn prepare(&self) -> Result<()> {
        let Some(path) = self.save_names.as_deref().map(PathBuf::from) else {
            return self.map().map(drop);
        };
        ensure!(
            !self.has_a_map(),
            "--save-names writes the map that --names auto finds; leave one of them out"
        );
        ensure!(
            !path.exists(),
            "{}: it exists, and may have been edited; remove it, or give --save-names another file",
            path.display()
        );
        AtomicFile::create(&path)?;
        Ok(())
    }

    fn save(&self, dump: &Dump, matched: &Matched) -> Result<()> {
        let Some(path) = &self.save_names else { return Ok(()) };
        let text = NameMap::json_of(&matched.rules(dump), Some(matched.trace.precision()?));
        let file = AtomicFile::create(Path::new(path))?;
        std::io::Write::write_all(&mut file.file(), text.as_bytes()).context(path.clone())?;
        file.commit()?;
        console::note(format_args!("wrote {path}"));
        Ok(())
    }
}
