//! A model's label and metadata in GGUF.

use tokscope_base::Result;
use tokscope_base::error::InFile;

use super::recipe::Quant;
use super::{Model, Origin};
use crate::format::blocks::DType;
use crate::format::gguf::value::{Metadata, Value};
use crate::format::tensor::Tensor;
use crate::text::tokenizer::stop_tokens;
use crate::{arch, text};

impl Model {
    /// The recipe that the file declares, or else the type that holds most of its weights.
    pub fn quant_label(&self) -> String {
        if let Origin::Gguf(metadata) = &self.0.origin
            && let Ok(Some(file_type)) = metadata.count("general.file_type")
            && let Some(quant) = Quant::from_file_type(file_type)
        {
            return quant.to_string();
        }
        let weights_of = |dtype| -> usize {
            let tensors = self.tensors().filter(|tensor| tensor.dtype() == dtype);
            tensors.map(|tensor| tensor.rows() * tensor.columns()).sum()
        };
        let dtypes: std::collections::BTreeSet<_> = self.tensors().map(Tensor::dtype).collect();
        dtypes.into_iter().max_by_key(|&dtype| weights_of(dtype)).unwrap_or(DType::F32).to_string()
    }

    pub(super) fn gguf_metadata(&self, warnings: &mut Vec<String>) -> Result<Metadata> {
        let mut metadata = Metadata::default();
        match &self.0.origin {
            Origin::Gguf(original) => {
                metadata.clone_from(original);
                metadata
                    .0
                    .retain(|key, _| !key.starts_with("split.") && key != "general.alignment");
            }
            Origin::Folder(folder) => {
                warnings.extend(arch::gguf::write(self.config(), &mut metadata).in_file(folder)?);
                warnings.extend(
                    self.bias_that_llama_cpp_lacks()
                        .map(|role| arch::gguf::refusal(&format!("a bias at {role}"))),
                );
                warnings.extend(text::write_gguf(folder, self.config().vocab_size, &mut metadata)?);
                stop_tokens::write(self.stop_tokens(), &mut metadata).in_file(folder)?;
                self.write_recommended_sampling(&mut metadata);
            }
        }
        metadata.set("general.quantization_version", Value::u32(2));
        Ok(metadata)
    }

    fn bias_that_llama_cpp_lacks(&self) -> Option<&str> {
        let config = self.config();
        let has_mamba2 = config.state_space.as_ref().is_some_and(|it| it.groups.is_some());
        let biased = self.graph().nodes().iter().filter(|node| node.bias.is_some());
        biased.map(|node| node.role()).find(|&role| match role {
            "ssm_out" => has_mamba2,
            "attn_out" => config.family == arch::Family::Gemma4,
            _ => role == "conv_out",
        })
    }
}
