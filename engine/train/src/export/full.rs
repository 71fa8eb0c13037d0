//! A whole model, as f32: a checkpoint like the one that it came from, or else a GGUF file.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde_json::json;
use tokscope_base::Result;
use tokscope_base::bytes::Bytes;
use tokscope_engine::internal::{HfPlace, Slot};
use tokscope_engine::{Model, Node, NodeId, Quant, Tensor};

use super::{CONFIG, copy_settings, read_config, write_json};
use crate::parameters::{Parameters, Role};
use crate::tensor_file::{self, Entry};

const WEIGHTS: &str = "model.safetensors";

type Trained<'a> = &'a dyn Fn(&Node, Slot) -> Option<&'a [f32]>;

/// `model` is `given` with any adapter merged. `expert_biases` replace its own.
pub fn write(
    [given, model]: [&Model; 2],
    parameters: &Parameters,
    expert_biases: Option<&HashMap<NodeId, Vec<f32>>>,
    folder: &Path,
) -> Result<()> {
    let trained = |node: &Node, slot| {
        let parameter = parameters.get(node, Role::Stored(slot)).map(|it| &it.values);
        parameter.or_else(|| expert_biases?.get(&node.id)).map(Vec::as_slice)
    };
    match given.folder().filter(|_| given.tensors().all(|it| it.dtype().is_float())) {
        Some(source) => write_checkpoint(model, &trained, source, folder),
        None => {
            let tuned = model.with_tensors(|node, slot| {
                let own = node.tensor(slot);
                Some(Tensor::of_floats(own.name(), trained(node, slot)?, own.columns()))
            });
            tuned.write_gguf(Quant::F32, &folder.join("model.gguf"), |_, _| ()).map(drop)
        }
    }
}

/// With the source's own names and shapes. Tensors that were not trained are copied.
fn write_checkpoint(
    model: &Model,
    trained: Trained<'_>,
    source: &Path,
    folder: &Path,
) -> Result<()> {
    let mut parts = BTreeMap::<String, Vec<(HfPlace, &[f32])>>::new();
    for node in model.graph().nodes() {
        for (slot, values) in node.slots().filter_map(|slot| Some((slot, trained(node, slot)?))) {
            for place in model.hf_places(node, slot) {
                parts.entry(place.key().into()).or_default().push((place, values));
            }
        }
    }
    let files =
        model.files().map(|path| Ok((path, Bytes::map(path)?))).collect::<Result<Vec<_>>>()?;
    let mut entries = Vec::new();
    for (path, bytes) in &files {
        for (name, stored) in tensor_file::read(path, bytes)?.tensors() {
            let (shape, data) = (stored.shape().to_vec(), stored.data());
            let entry = match model.hf_key(&name).and_then(|key| parts.get(&key)) {
                Some(parts) => Entry::floats(&shape, || assembled(parts)),
                None => {
                    Entry { dtype: stored.dtype(), shape, bytes: Box::new(move || data.into()) }
                }
            };
            entries.push((name, entry));
        }
    }
    // An adapter on a tied output matrix has made it one of its own.
    let logits = model.graph().logits();
    let key = model.hf_places(logits, Slot::Weights(0))[0].key().to_owned();
    let is_stored = entries.iter().any(|(name, _)| model.hf_key(name).as_ref() == Some(&key));
    if let Some(parts) = parts.get(&key).filter(|_| !logits.is_tied && !is_stored) {
        let shape = [logits.weights[0].rows(), logits.weights[0].columns()];
        entries.push(("lm_head.weight".into(), Entry::floats(&shape, || assembled(parts))));
    }
    tensor_file::write(&folder.join(WEIGHTS), entries)?;
    copy_settings(source, folder)?;
    let mut config = read_config(source)?;
    for pointer in ["", "/text_config"] {
        let Some(settings) = config.pointer_mut(pointer).and_then(|it| it.as_object_mut()) else {
            continue;
        };
        settings.shift_remove("transformers_weights");
        // Loading in the original's type would round small updates away.
        for key in ["dtype", "torch_dtype"] {
            settings.entry(key).and_modify(|it| *it = json!("float32"));
        }
        if !logits.is_tied {
            settings.insert("tie_word_embeddings".into(), false.into());
        }
    }
    write_json(&folder.join(CONFIG), &config)
}

fn assembled<'a>(parts: &[(HfPlace, &[f32])]) -> Cow<'a, [f32]> {
    let mut whole = vec![0.0; parts[0].0.whole_len()];
    for (place, values) in parts {
        place
            .indices()
            .zip(*values)
            .for_each(|(index, value)| whole[index] = value - place.offset());
    }
    whole.into()
}
