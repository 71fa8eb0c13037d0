//! llama-bench's output, as JSON, JSON lines or CSV.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::figures::Figures;
use super::results::{OK, Origin, PEER, Phase, Row};

/// Fields that some builds or formats lack have defaults.
#[derive(Deserialize)]
pub struct Test {
    #[serde(default)]
    build_commit: String,
    build_number: Option<u64>,
    #[serde(default)]
    cpu_info: String,
    #[serde(default)]
    gpu_info: String,
    #[serde(default)]
    model_filename: String,
    #[serde(default)]
    model_type: String,
    model_n_params: Option<usize>,
    n_batch: Option<i64>,
    n_ubatch: Option<i64>,
    n_gpu_layers: Option<i64>,
    type_k: Option<String>,
    type_v: Option<String>,
    #[serde(default)]
    flash_attn: Value,
    pub n_prompt: usize,
    pub n_gen: usize,
    #[serde(default)]
    pub n_depth: usize,
    pub n_threads: usize,
    pub avg_ts: f64,
    #[serde(default)]
    stddev_ts: f64,
    #[serde(default)]
    samples_ts: Vec<f64>,
}

pub fn parse(text: &str) -> Result<Vec<Test>> {
    let tests: Vec<Test> = match text.trim_start().chars().next() {
        Some('[') => serde_json::from_str(text)?,
        Some('{') => {
            serde_json::Deserializer::from_str(text).into_iter().collect::<Result<_, _>>()?
        }
        _ => {
            // Output appended from several runs repeats its header.
            let header = text.trim_start().lines().next().context("it is empty")?;
            ensure!(header.contains("avg_ts"), "its first line names no `avg_ts` column");
            let lines = text.lines().filter(|line| *line != header);
            let table = [header].into_iter().chain(lines).collect::<Vec<_>>().join("\n");
            csv::Reader::from_reader(table.as_bytes()).deserialize().collect::<Result<_, _>>()?
        }
    };
    let speeds = tests.iter().flat_map(|test| test.samples_ts.iter().chain([&test.avg_ts]));
    let absurd = speeds.copied().find(|speed| !(speed.is_finite() && *speed > 0.0));
    if let Some(speed) = absurd {
        anyhow::bail!("it reports {speed} tokens a second");
    }
    Ok(tests)
}

impl Test {
    pub fn build(&self) -> String {
        let number = self.build_number.map(|number| format!(" (build {number})"));
        let cpu = self.cpu_info.trim_end_matches([' ', '|']).replace(" = 1 |", ",");
        let cpu = cpu.trim_end_matches(" = 1").replace("CPU : ", "");
        let cpu = if cpu.is_empty() { cpu } else { format!(", for {}", cpu.trim()) };
        format!("{}{}{cpu}", self.build_commit, number.unwrap_or_default())
    }

    /// `llama 1B Q4_K - Medium` is Q4_K_M.
    fn quant(&self) -> String {
        let (name, size) = self.model_type.split_once(" - ").unwrap_or((&self.model_type, ""));
        let name = name.trim_end_matches(" (guessed)").rsplit(' ').next().unwrap_or_default();
        match size.chars().next() {
            Some(letter @ ('S' | 'M' | 'L')) if name != "Q2_K" || letter == 'S' => {
                format!("{name}_{letter}")
            }
            _ => name.into(),
        }
    }

    /// Those that can differ between rows of one model, and are not at their defaults.
    fn settings(&self) -> String {
        let flash = match &self.flash_attn {
            Value::Bool(on) => Some(u8::from(*on).to_string()),
            Value::Number(number) if number.as_i64() == Some(-1) => Some("auto".into()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        };
        let unless = |value: Option<i64>, usual| {
            value.filter(|&value| value != usual).map(|value| value.to_string())
        };
        let flags = [
            ("-fa", flash),
            ("-b", unless(self.n_batch, 2048)),
            ("-ub", unless(self.n_ubatch, 512)),
            ("-ctk", self.type_k.clone().filter(|name| name != "f16")),
            ("-ctv", self.type_v.clone().filter(|name| name != "f16")),
            ("-ngl", unless(self.n_gpu_layers, 0).filter(|_| !self.gpu_info.is_empty())),
        ];
        flags
            .into_iter()
            .filter_map(|(flag, value)| Some(format!("{flag} {}", value?)))
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// `None` for a test that times a prompt and generation together.
    pub fn row(&self, board: Option<&str>) -> Option<Row> {
        let (phase, tokens) = match (self.n_prompt, self.n_gen) {
            (tokens @ 1.., 0) => (Phase::Prefill, tokens),
            (0, tokens @ 1..) => (Phase::Decode, tokens),
            _ => return None,
        };
        let mut figures = Figures::of_speeds(self.samples_ts.clone());
        if self.samples_ts.is_empty() {
            let spread = self.stddev_ts.max(0.0).min(self.avg_ts);
            figures.tok_s = Some(self.avg_ts);
            (figures.tok_s_low, figures.tok_s_high) =
                (Some(self.avg_ts - spread), Some(self.avg_ts + spread));
            figures.warnings.push("a mean and one standard deviation".into());
        }
        if !self.gpu_info.is_empty() && self.n_gpu_layers != Some(0) {
            figures.warnings.push(format!("on a GPU: {}", self.gpu_info));
        }
        let machine = Some(self.cpu_info.trim().to_owned()).filter(|name| !name.is_empty());
        let file = self.model_filename.rsplit(['/', '\\']).next().unwrap_or_default();
        Some(Row {
            concurrency: None,
            variant: Default::default(),
            engine: PEER.into(),
            board: board.or(machine.as_deref()).unwrap_or("unknown").into(),
            model: file.into(),
            quant: self.quant(),
            kernels: self.settings(),
            exact: false,
            threads: self.n_threads,
            phase,
            tokens,
            depth: self.n_depth,
            status: OK.into(),
            figures: Figures { build: Some(self.build()), ..figures },
            origin: Origin { machine, parameters: self.model_n_params, ..Origin::default() },
        })
    }
}
