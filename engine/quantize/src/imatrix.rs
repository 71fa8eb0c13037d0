//! Collects an importance matrix, and quantizes by one.

use std::path::{Path, PathBuf};

use tokscope_base::{Error, Result};
use tokscope_engine::internal::{FileTensor, GgufOutput, ImatrixFile, Importance};
use tokscope_engine::{Model, Node};

use crate::fit::Fit;
use crate::hessian::{Hessian, sums_of_squares};
use crate::layout::{Layout, weights_in};
use crate::progress::{Meter, Phase, Progress};
use crate::stream::{Stream, matmul_groups, not_finite, runner_for};
use crate::text::{Calibration, check_windows};

/// Windows that go through the model together, which bounds memory on a long text.
const BATCH_WINDOWS: usize = 32;

/// The mean square of each input of each matrix, in llama.cpp's format.
#[derive(Clone, Debug)]
pub struct Imatrix {
    file: ImatrixFile,
    /// For errors.
    path: PathBuf,
}

impl Imatrix {
    /// Reads the GGUF form, or the older `.dat` one.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { file: ImatrixFile::read(path)?, path: path.into() })
    }

    /// Writes atomically: the older form if the name ends in `.dat`, and otherwise GGUF.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        self.file.write(path.as_ref())
    }

    /// Runs the model on a text. The file will name it as `dataset`.
    pub fn collect(
        model: &Model,
        text: &Calibration,
        dataset: &str,
        mut progress: impl FnMut(Progress),
    ) -> Result<Self> {
        let graph = model.graph();
        check_windows(model, &text.windows)?;
        let tensors = FileTensor::all_of(model);
        let layout = Layout::new(graph, &tensors);
        let mut file = ImatrixFile {
            chunk_size: text.windows[0].len(),
            chunk_count: text.windows.len(),
            dataset: dataset.into(),
            ..Default::default()
        };
        let runner = runner_for(model)?;
        let mut meter = Meter::new(&mut progress);
        // As in llama.cpp, a tied output matrix has no entry: its name is the embedding's.
        let groups = || matmul_groups(graph).filter(|group| !group[0].is_tied);
        meter
            .start(Phase::Collecting, groups().map(weights_in).sum::<usize>() * text.windows.len());
        for windows in text.windows.chunks(BATCH_WINDOWS) {
            let mut stream = Stream::new(windows);
            for group in groups() {
                stream.go_to(&runner, graph.nodes(), group[0].id.index());
                let new = importance_at(model, &stream, &group[0])?;
                // A stack of several nodes' matrices has one entry.
                let slots = group.iter().filter_map(|node| layout.slot(node, 0));
                for slot in slots.filter(|slot| slot.part == 0) {
                    let entry = file.tensors.entry(tensors[slot.tensor].name.clone());
                    entry.and_modify(|sum| add(sum, &new)).or_insert_with(|| new.clone());
                }
                meter.advance(weights_in(group) * windows.len());
            }
        }
        Ok(Self { file, path: dataset.into() })
    }

    /// Fits and writes the file's quantized matrices.
    pub(crate) fn fit(
        &self,
        model: &Model,
        output: &mut GgufOutput,
        meter: &mut Meter<'_>,
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let graph = model.graph();
        let layout = Layout::new(graph, output.tensors());
        let nodes = graph.nodes().iter().filter(|node| !node.is_tied);
        let matrices = nodes.flat_map(|node| (0..node.weights.len()).map(move |it| (node, it)));
        let jobs: Vec<_> = matrices
            .filter_map(|(node, expert)| Some((node, expert, layout.to_fit(node, expert)?)))
            .collect();
        // llama-imatrix leaves the embedding and the output matrix out.
        let expected = jobs.iter().filter(|(node, _, slot)| node.layer.is_some() && slot.part == 0);
        let names = expected.map(|(.., slot)| &output.tensors()[slot.tensor].name);
        let missing: Vec<_> = names.filter(|it| !self.file.tensors.contains_key(*it)).collect();
        self.check_names(output, &missing, warnings)?;
        let work = |&(node, expert, _): &(&Node, usize, _)| node.weights[expert].size_bytes();
        meter.start(Phase::Writing, jobs.iter().map(work).sum());
        for job @ (node, expert, slot) in jobs {
            let hessian = self.hessian(&output.tensors()[slot.tensor].name, node, expert)?;
            let fitted = Fit::uncorrected(&hessian).matrix(&node.weights[expert], slot.dtype)?;
            output.put(slot.tensor, slot.part, &fitted)?;
            meter.advance(work(&job));
        }
        Ok(())
    }

    fn check_names(
        &self,
        output: &GgufOutput,
        missing: &[&String],
        warnings: &mut Vec<String>,
    ) -> Result<()> {
        let is_ours = |name: &&String| output.tensors().iter().any(|it| it.name == **name);
        if !self.file.tensors.keys().any(|name| is_ours(&name)) {
            return Err(self.mismatch("found none of this model's tensors".into()));
        }
        if let Some(name) = self.file.tensors.keys().find(|name| !is_ours(name)) {
            let path = self.path.display();
            warnings.push(format!(
                "{path} has {name:?}, which this model lacks; is it another model's?"
            ));
        }
        if let Some(name) = missing.first() {
            warnings.push(format!(
                "{} lacks {} of the matrices, such as {name}; there all columns count alike",
                self.path.display(),
                missing.len()
            ));
        }
        Ok(())
    }

    fn hessian(&self, name: &str, node: &Node, expert: usize) -> Result<Hessian> {
        let (experts, columns) = (node.weights.len(), node.weights[0].columns());
        let Some(Importance { sums, counts }) = self.file.tensors.get(name) else {
            return Ok(Hessian::identity(columns));
        };
        if sums.len() != experts * columns || ![1, experts].contains(&counts.len()) {
            let problem =
                format!("found {} values for {name}, expected {}", sums.len(), experts * columns);
            return Err(self.mismatch(problem));
        }
        let count = counts[expert % counts.len()];
        let means: Vec<_> =
            sums[expert * columns..][..columns].iter().map(|sum| sum / count.max(1.0)).collect();
        // The older form does not say how many tokens it saw.
        let tokens = if self.file.chunk_size == 0 { f32::INFINITY } else { count };
        Ok(Hessian::from_mean_squares(&means, tokens))
    }

    fn mismatch(&self, problem: String) -> Error {
        Error::file(&self.path, format!("{problem}; use an importance matrix of this model"))
    }
}

fn importance_at(model: &Model, stream: &Stream, node: &Node) -> Result<Importance> {
    let mut importance = Importance { sums: Vec::new(), counts: Vec::new() };
    for (expert, matrix) in node.weights.iter().enumerate() {
        let inputs = stream.inputs_of(model.graph(), node, expert);
        let sums = sums_of_squares(&inputs, matrix.columns());
        importance.sums.extend(sums.ok_or_else(|| not_finite(node))?);
        importance.counts.push(inputs.len() as f32);
    }
    Ok(importance)
}

fn add(sum: &mut Importance, new: &Importance) {
    let sums = sum.sums.iter_mut().chain(&mut sum.counts);
    sums.zip(new.sums.iter().chain(&new.counts)).for_each(|(sum, new)| *sum += new);
}
