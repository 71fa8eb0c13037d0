//! Gives each node of a graph its tensors from a model's files, with their shapes checked.

use std::collections::HashSet;

use tokscope_base::error::InFile;
use tokscope_base::{Error, Result};

use crate::arch::config::Config;
use crate::arch::hf::HfConfig;
use crate::arch::tensors::{Bias, Format, HfForm, Place, Slot, Tensors, dims_of, layer_of};
use crate::format::blocks::DType;
use crate::format::packed::{Matrix, damaged};
use crate::format::stored::{StoredTensor, StoredTensors};
use crate::format::tensor::{RowOrder, Tensor};
use crate::format::{expert_table, unsupported};
use crate::graph::{Graph, Node};

/// The model's graph with its weights. `hf` is `None` for a GGUF file. A tensor that no node claims
/// is an error.
pub(super) fn load(
    config: &Config,
    hf: Option<&HfConfig>,
    mut stored: StoredTensors,
) -> Result<Graph> {
    let mut graph = config.graph();
    let tensors = &config.family.architecture().tensors;
    stored.retain(|name| !(tensors.is_unused)(config, name));
    remove_prediction_layers(config, &mut stored);
    let mut loader =
        Loader { config, tensors, hf, stored, claimed: HashSet::new(), transposed: None };
    if hf.is_some_and(|hf| hf.tied) {
        let [output, embedding] = [graph.logits(), graph.token_embedding()]
            .map(|node| loader.place(&graph, node, Slot::Weights(0)).name);
        loader.stored.rename_if_missing(&output, &embedding);
    }
    for index in 0..graph.nodes.len() {
        let node = &graph.nodes[index];
        let parameters = 0..node.parameter_shapes.len();
        let parameters = parameters.map(|index| loader.take(&graph, node, Slot::Parameter(index)));
        graph.nodes[index].parameters = parameters.collect::<Result<_>>()?;
        let node = &graph.nodes[index];
        if let (Some(table), Some(experts)) = (node.parameter("table"), &config.experts) {
            expert_table::check(&table, experts.count).in_file(&loader.stored.origin)?;
        }
        let Some(shape) = node.shape else { continue };
        let is_tied = loader.is_tied(&graph, node);
        let weights = match is_tied {
            true => graph.token_embedding().weights.clone(),
            false => (0..shape.count())
                .map(|expert| loader.take(&graph, node, Slot::Weights(expert)))
                .collect::<Result<_>>()?,
        };
        let has_bias = node.op.takes_bias() && loader.has_bias(&graph, node)?;
        let bias = has_bias.then(|| loader.take(&graph, node, Slot::Bias)).transpose()?;
        let node = &mut graph.nodes[index];
        node.weights = weights;
        node.bias = bias;
        node.is_tied = is_tied;
    }
    match loader.stored.first_besides(&loader.claimed) {
        None => Ok(graph),
        Some(StoredTensor { name, file, .. }) => Err(Error::file(
            file,
            format!(
                "tensor {name:?} has no place in the model as configured, and ignoring it could \
                 give wrong results; the configuration belongs to other weights, or the model \
                 uses a feature that is not implemented"
            ),
        )),
    }
}

/// DeepSeek V3's checkpoints number the blocks that predict further tokens as more layers.
fn remove_prediction_layers(config: &Config, stored: &mut StoredTensors) {
    let predicts =
        |layer: &usize| stored.get(&format!("model.layers.{layer}.eh_proj.weight")).is_some();
    let extra: Vec<_> = (config.layers..).take_while(predicts).collect();
    stored.retain(|name| layer_of(name).is_none_or(|(layer, _)| !extra.contains(&layer)));
}

struct Loader<'a> {
    config: &'a Config,
    tensors: &'static Tensors,
    hf: Option<&'a HfConfig>,
    stored: StoredTensors,
    claimed: HashSet<String>,
    /// The last matrix that was transposed, for the other nodes that it stacks.
    transposed: Option<Tensor>,
}

impl Loader<'_> {
    /// The first place that the file has, or else the usual one.
    fn place(&self, graph: &Graph, node: &Node, slot: Slot) -> Place {
        let format = if self.hf.is_some() { Format::Hf } else { Format::Gguf };
        let mut places = self.tensors.places(self.config, format, graph, node, slot);
        let usual = places.next().expect("each format has a name for each tensor");
        if self.holds(&usual) {
            usual
        } else {
            places.find(|place| self.holds(place)).unwrap_or(usual)
        }
    }

    fn holds(&self, place: &Place) -> bool {
        self.stored.get(&place.name).is_some()
    }

    /// transformers does not tie weights when the checkpoint has both.
    fn is_tied(&self, graph: &Graph, node: &Node) -> bool {
        node.id == graph.logits().id
            && self.hf.is_none_or(|hf| hf.tied)
            && !self.holds(&self.place(graph, node, Slot::Weights(0)))
    }

    fn has_bias(&self, graph: &Graph, node: &Node) -> Result<bool> {
        let place = self.place(graph, node, Slot::Bias);
        match (place.row.bias, self.hf) {
            (Bias::Required, _) | (Bias::InHf, Some(_)) => Ok(true),
            (_, None) => Ok(self.holds(&place)),
            (Bias::NotInHf, Some(_)) => Ok(false),
            (Bias::InHfUnless(object, key), Some(hf)) => Ok(hf
                .settings
                .all
                .get(object)
                .and_then(|it| it.get(key))
                .is_none_or(|it| it != false)),
            (Bias::InHfIf(key), Some(hf)) => hf.settings.flag(key).in_file(&hf.path),
        }
    }

    fn take(&mut self, graph: &Graph, node: &Node, slot: Slot) -> Result<Tensor> {
        let place = self.place(graph, node, slot);
        let form = match (self.hf, slot) {
            (Some(_), Slot::Weights(_) | Slot::Parameter(_)) => place.row.hf_form,
            _ => HfForm::Plain,
        };
        let is_output = node.id == graph.logits().id;
        let (stored, dtype) = match form {
            HfForm::Transposed
                if self.stored.get(&place.name).is_some_and(|it| it.scaled.is_some()) =>
            {
                let how = format!("tensor {:?} is both quantized and transposed", place.name);
                return Err(Error::file(&self.stored.origin, unsupported::quantized(&how)));
            }
            HfForm::Transposed => self.find(&place.name, &reversed(&place.shape), false)?,
            _ => self.find(&place.name, &place.shape, is_output)?,
        };
        let dims = dims_of(node, slot);
        let dims = if place.is_transposed { reversed(&dims) } else { dims };
        let Place { first, order, .. } = place;
        let count = dims[0];
        let name = match dims.iter().product::<usize>() < place.shape.iter().product() {
            true if matches!(order, RowOrder::Spaced { .. }) => {
                format!("{}[{}]", stored.name, node.role())
            }
            true => format!("{}[{first}:{}]", stored.name, first + count),
            false => stored.name.clone(),
        };
        let part = if stored.packed.is_empty() {
            let whole = match form {
                HfForm::Transposed => {
                    let stored = whole(stored, dtype, &reversed(&place.shape));
                    self.transposed.take_if(|last| last.name() != stored.name());
                    self.transposed.get_or_insert_with(|| stored.transposed()).clone()
                }
                _ => whole(stored, dtype, &place.shape),
            };
            match dims[..] {
                [_] => whole.elements(&name, first, count, order),
                _ => whole.part(&name, first, count, order),
            }
        } else {
            let matrix = Matrix { dtype, rows: count, columns: dims[dims.len() - 1], order };
            packed_part(stored, &name, first, matrix).in_file(&stored.file)?
        };
        self.claimed.insert(place.name);
        let part = if place.is_transposed { part.as_floats().transposed() } else { part };
        let part = part.with_columns_in(place.node_columns);
        Ok(match form {
            HfForm::LessOne => part.mapped(|weight| 1.0 + weight),
            HfForm::LogOfNegative => part.mapped(|log| -log.exp()),
            HfForm::Plain | HfForm::Transposed | HfForm::HeadByHead => part,
        })
    }

    /// A tensor, once its type and shape are known to be right.
    fn find(
        &self,
        key: &str,
        expected: &[usize],
        is_output: bool,
    ) -> Result<(&StoredTensor, DType)> {
        let Some(stored @ StoredTensor { name, file, dtype, shape, .. }) = self.stored.get(key)
        else {
            return Err(self.missing(key, is_output));
        };
        let dtype = dtype.clone().map_err(|found| {
            let how = format!("tensor {name:?} has type {found}");
            Error::file(file, unsupported::quantized(&how))
        })?;
        let significant =
            |shape: &[usize]| shape.iter().copied().filter(|&n| n != 1).collect::<Vec<_>>();
        let columns = expected.last().expect("shapes are not empty");
        if significant(shape) != significant(expected) || !columns.is_multiple_of(dtype.block_len())
        {
            let problem = format!(
                "tensor {name:?} has shape {shape:?}, but the configuration calls for {expected:?}; \
                 check that both are from the same model"
            );
            return Err(Error::file(file, problem));
        }
        Ok((stored, dtype))
    }

    fn missing(&self, name: &str, is_output: bool) -> Error {
        let prefixed = self.stored.iter().find(|it| it.name.ends_with(&format!(".{name}")));
        let fix = match prefixed {
            Some(it) => format!("found {:.200?}, so save it without that prefix", it.name),
            None if is_output => {
                "save the model with its output layer, as AutoModelForCausalLM has it".into()
            }
            None => {
                "check that the download is complete and the configuration is this model's".into()
            }
        };
        let problem =
            format!("tensor {name:?} is missing, though the configuration calls for it; {fix}");
        Error::file(&self.stored.origin, problem)
    }
}

fn reversed(shape: &[usize]) -> Vec<usize> {
    shape.iter().rev().copied().collect()
}

/// As rows of its last dimension.
fn whole(stored: &StoredTensor, dtype: DType, shape: &[usize]) -> Tensor {
    let (&columns, rows) = shape.split_last().expect("shapes are not empty");
    stored.matrix(dtype, rows.iter().product(), columns)
}

/// The panels of `matrix`, which starts at row `first` of a packed tensor.
fn packed_part(
    stored: &StoredTensor,
    name: &str,
    first: usize,
    matrix: Matrix,
) -> std::result::Result<Tensor, String> {
    let start = first * matrix.dtype.bytes_for(matrix.columns);
    match stored.packed.iter().find(|piece| piece.start == start && piece.matrix == Some(matrix)) {
        Some(piece) => Tensor::from_panels(name, matrix, &piece.bytes),
        None => Err(damaged(format_args!("tensor {name:?} is packed in another shape"))),
    }
}
