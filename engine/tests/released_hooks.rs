//! Every hook of every fixture keeps the bits that it had in release 0.1.0, on each kernel set.
//!
//! `fixtures/released/hooks/ARCH-SET.txt` has a line for each run, with four hex digits for each
//! hook in `names.txt`. With `RECORD_RELEASE=1`, this writes those files for the sets that can run.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use tokscope_engine::{Engine, EngineOptions, Feed, Hook, Kernels, Logits, Model};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

const FIXTURES: &str = "builtin/model.gguf llama-biased llama-odd llama-mixed.gguf \
    split/llama-mixed-00001-of-00002.gguf llama3 mistral qwen2 qwen3 phi3 gemma gemma2 gemma3 \
    gemma3-images mixtral qwen3-moe qwen3-moe-mixed mamba mamba-biased jamba";
/// Between them, they use every weight type that can be written.
const RECIPES: &str =
    "F32 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ4_NL IQ4_XS";
const KV_TYPES: &str = "f32 q8_0 tq1 tq2 tq3 tq4 tq1-ip tq2-ip tq3-ip tq4-ip";

/// Tokens in each step: prefill, small batches and decode, over more than two pages of the cache.
const LONG: &[usize] = &[96, 37, 3, 2, 1, 1];
const SHORT: &[usize] = &[17, 3, 1];
/// Of the last token. It lies beyond every fixture's original context.
const FAR_POSITION: u32 = 4000;

struct Case {
    fixture: &'static str,
    recipe: Option<&'static str>,
    steps: &'static [usize],
    /// `exact`, or the fast path's type of KV cache.
    modes: Vec<&'static str>,
}

fn cases() -> Vec<Case> {
    let case =
        |fixture, recipe, steps| Case { fixture, recipe, steps, modes: vec!["exact", "f16"] };
    let mut cases = Vec::new();
    for fixture in FIXTURES.split(' ') {
        let mut case = case(fixture, None, LONG);
        if fixture == "llama-biased" {
            case.modes.extend(KV_TYPES.split(' '));
        }
        cases.push(case);
    }
    cases.extend(RECIPES.split(' ').map(|recipe| case("builtin/model.gguf", Some(recipe), SHORT)));
    cases.extend(["mixtral", "jamba"].map(|fixture| case(fixture, Some("F16"), SHORT)));
    cases
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)
}

impl Case {
    fn open(&self, scratch: &Path) -> Model {
        let model = Model::open(fixture(self.fixture)).unwrap();
        let Some(recipe) = self.recipe else { return model };
        let path = scratch.join("quantized.gguf");
        model.write_gguf(recipe.parse().unwrap(), &path, |_, _| {}).unwrap();
        Model::open(path).unwrap()
    }

    fn name(&self, mode: &str) -> String {
        let recipe = self.recipe.map(|recipe| format!(":{recipe}")).unwrap_or_default();
        format!("{}{recipe} {mode}", self.fixture)
    }

    /// Each hook's name and hash, in the order of the pass.
    fn run(&self, model: &Model, set: Kernels, mode: &str, scratch: &Path) -> Vec<[String; 2]> {
        let mut options = EngineOptions::default();
        options.kernels = set;
        options.threads = 1;
        options.cache_dir = Some(scratch.into());
        match mode {
            "exact" => options.exact = true,
            kv_type => options.kv_type = kv_type.parse().unwrap(),
        }
        let mut engine = Engine::new(model, &options).unwrap();
        let mut cache = engine.new_cache();
        let total = self.steps.iter().sum::<usize>() as u32;
        let mut hashes = BTreeMap::<Hook, Xxh3>::new();
        for &count in self.steps {
            let indices = (cache.len() as u32..).take(count);
            let tokens: Vec<_> =
                indices.clone().map(|index| (index * index + 7 * index + 3) % 97).collect();
            let positions: Vec<_> = indices
                .map(|index| if index + 1 == total { FAR_POSITION } else { index })
                .collect();
            let feed = Feed::new(&mut cache, &tokens).positions(&positions).logits(Logits::All);
            let record = |hook, rows: &mut [f32]| {
                assert!(rows.iter().all(|value| value.is_finite()), "{} {hook}", self.name(mode));
                hashes.entry(hook).or_default().update(bytemuck::cast_slice(rows));
            };
            engine.step_with_hooks(&mut [feed], record).unwrap();
        }
        hashes
            .iter()
            .map(|(hook, hash)| [hook.to_string(), format!("{:04x}", hash.digest() as u16)])
            .collect()
    }

    /// The f32 functions of the system's C library that a run calls. The rotary angles come from it
    /// too, but in f64, where its last bit is lost in rounding to f32.
    fn library_functions(&self, set: Kernels) -> &'static [&'static str] {
        match (set.name(), self.fixture) {
            ("scalar", "gemma2") => &["exp", "tanh"],
            ("scalar", "mamba" | "mamba-biased" | "jamba") => &["exp", "ln_1p"],
            _ => &["exp"],
        }
    }
}

/// C libraries round these differently, and so do versions of one.
fn library_fingerprints() -> [(&'static str, String); 3] {
    let fingerprint = |function: fn(f32) -> f32, from: f32, to: f32| {
        let inputs = (0..65_536).map(|index| from + (to - from) * index as f32 / 65_536.0);
        let outputs: Vec<_> = inputs.map(|input| function(std::hint::black_box(input))).collect();
        format!("{:016x}", xxh3_64(bytemuck::cast_slice(&outputs)))
    };
    [
        ("exp", fingerprint(f32::exp, -20.0, 20.0)),
        ("tanh", fingerprint(f32::tanh, -4.0, 4.0)),
        ("ln_1p", fingerprint(f32::ln_1p, 0.0, 1.0)),
    ]
}

/// Whether the CPU has what each set needs. The engine is not asked, as it may have lost a set.
fn sets() -> Vec<(&'static str, bool)> {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("fma") && has!("f16c");
        let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512vl") && has!("avx512dq");
        vec![("scalar", true), ("avx2", avx2), ("avx512", avx2 && avx512 && has!("avx512vnni"))]
    }
    #[cfg(target_arch = "aarch64")]
    {
        use std::arch::is_aarch64_feature_detected as has;
        vec![("scalar", true), ("neon", true), ("dotprod", has!("dotprod")), ("i8mm", has!("i8mm"))]
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    vec![("scalar", false)]
}

/// Written past the test runner, which would hide it.
fn skipped(what: &str) {
    let line = format!("\nSKIPPED the released hook hashes of {what}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// A file of `key = value` lines.
struct Table {
    path: PathBuf,
    lines: BTreeMap<String, String>,
}

impl Table {
    fn open(name: &str, is_recording: bool) -> Self {
        let path = fixture(&format!("released/hooks/{name}.txt"));
        let text =
            if is_recording { String::new() } else { std::fs::read_to_string(&path).unwrap() };
        let lines = text.lines().map(|line| line.split_once(" = ").unwrap());
        Self { path, lines: lines.map(|(key, value)| (key.into(), value.into())).collect() }
    }

    fn save(&self) {
        let lines = self.lines.iter().map(|(key, value)| format!("{key} = {value}\n"));
        std::fs::write(&self.path, lines.collect::<String>()).unwrap();
    }
}

/// Hooks that came after the release are ignored.
fn first_difference<'a>(names: &'a str, hashes: &str, found: &[[String; 2]]) -> Option<&'a str> {
    assert_eq!(names.split(' ').count() * 4, hashes.len());
    let mut stored = names
        .split(' ')
        .enumerate()
        .map(|(at, name)| [name, &hashes[4 * at..][..4]].map(String::from));
    let at = stored.position(|pair| !found.contains(&pair))?;
    names.split(' ').nth(at)
}

#[test]
fn every_hook_keeps_its_bits() {
    let is_recording = std::env::var_os("RECORD_RELEASE").is_some();
    let mut names = Table::open("names", is_recording);
    let mut tables = Vec::new();
    for (name, can_run) in sets() {
        let file = format!("{}-{name}", std::env::consts::ARCH);
        match can_run {
            true => {
                tables.push((name.parse::<Kernels>().unwrap(), Table::open(&file, is_recording)))
            }
            false => skipped(&format!("{name}: this CPU cannot run it as it was recorded")),
        }
    }
    let library = library_fingerprints();
    let mut failures = Vec::new();
    for case in cases() {
        let scratch = tempfile::tempdir().unwrap();
        let model = case.open(scratch.path());
        for (set, table) in &mut tables {
            for mode in &case.modes {
                let (run, found) = (case.name(mode), case.run(&model, *set, mode, scratch.path()));
                if is_recording {
                    let (hooks, hashes): (Vec<_>, String) =
                        found.into_iter().map(|[hook, hash]| (hook, hash)).unzip();
                    names.lines.insert(case.fixture.into(), hooks.join(" "));
                    table.lines.insert(run, hashes);
                    continue;
                }
                let Some(hook) =
                    first_difference(&names.lines[case.fixture], &table.lines[&run], &found)
                else {
                    continue;
                };
                let excuse = library.iter().find(|(function, fingerprint)| {
                    case.library_functions(*set).contains(function)
                        && table.lines[*function] != *fingerprint
                });
                let run = format!("{run} on {}", set.name());
                match excuse {
                    Some((function, _)) => skipped(&format!(
                        "{run} from {hook} on: this C library rounds {function} differently"
                    )),
                    None => failures.push(format!("{run}: first differs at {hook}")),
                }
            }
        }
    }
    assert!(failures.is_empty(), "{} runs changed:\n{}", failures.len(), failures.join("\n"));
    if is_recording {
        names.save();
        for (_, table) in &mut tables {
            table.lines.extend(library.clone().map(|(function, hash)| (function.into(), hash)));
            table.save();
        }
    }
}
