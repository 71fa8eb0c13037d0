//! Reads how a checkpoint is quantized from its settings, and refuses what is not implemented.

use std::path::Path;

use serde_json::Value;
use tokscope_base::error::{self, InFile};

use crate::format::json::Fields;
use crate::format::unsupported::quantized;

const KEY: &str = "quantization_config";
const BITS: [usize; 4] = [2, 3, 4, 8];
/// A block or a group that spans its dimension.
pub(super) const WHOLE: usize = usize::MAX;

/// What the tensors' own names and shapes do not tell.
#[derive(Clone, Debug, Default)]
pub(crate) struct Method {
    /// The rows and columns that may share a scale, besides a whole row or matrix.
    pub(super) blocks: Vec<[usize; 2]>,
    /// The widths that packed integers may have.
    pub(super) bits: Vec<usize>,
    pub(super) qweight: Option<QWeight>,
    /// Whether a tensor of I8 holds integers. In `fp8` checkpoints it holds pairs of FP4.
    pub(super) bytes: Option<ByteCodes>,
    /// Without these, a missing tensor would pass for the plainer form.
    pub(super) needs_g_idx: bool,
    pub(super) needs_zero_points: bool,
    pub(super) has_activation_scheme: bool,
}

/// How `qweight` and `qzeros` are packed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum QWeight {
    GptqV1,
    GptqV2,
    Awq,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ByteCodes {
    Integers,
    Fp4Pairs,
}

type Read<T> = Result<T, String>;

impl Method {
    /// From the fields of `config.json`. `None` if they have no `quantization_config`.
    pub fn of_config(config: &Fields) -> Read<Option<Self>> {
        let Some(settings) = config.object(KEY)?.filter(|it| !it.0.is_empty()) else {
            return Ok(None);
        };
        let is_bitsandbytes =
            ["load_in_4bit", "load_in_8bit"].iter().any(|it| settings.get(it).is_some());
        let name = match settings.text("quant_method")? {
            Some(name) => name.to_lowercase(),
            None if settings.get("quant_algo").is_some() => "modelopt".into(),
            None if is_bitsandbytes => "bitsandbytes".into(),
            None => "an unnamed method".into(),
        };
        let method = match &*name {
            "fp8" => fp8(&settings),
            "fbgemm_fp8" => Ok(Self { has_activation_scheme: true, ..Self::default() }),
            "modelopt" => modelopt(&settings),
            "gptq" => gptq(&settings),
            "awq" => awq(&settings),
            "compressed-tensors" => compressed_tensors(&settings),
            _ => {
                Err(quantized(&format!("{:.60}, as `{KEY}` says", name.escape_debug().to_string())))
            }
        };
        method.map(Some)
    }

    /// From the file that AutoGPTQ and AutoAWQ wrote before `config.json` had these settings.
    pub(super) fn of_older_files(folder: &Path) -> error::Result<Option<Self>> {
        let paths = ["quantize_config.json", "quant_config.json"].map(|it| folder.join(it));
        let Some(path) = paths.iter().find(|path| path.exists()) else { return Ok(None) };
        let settings = Fields::read_optional(path)?;
        let is_awq = settings.get("w_bit").is_some()
            || settings.get("quant_method").is_some_and(|name| name == "awq");
        if is_awq { awq(&settings) } else { gptq(&settings) }.map(Some).in_file(path)
    }
}

fn refuse<T>(method: &str, key: &str, value: &Value) -> Read<T> {
    Err(quantized(&format!("{method} whose `{key}` is {:.60}", value.to_string())))
}

/// The text at `key` in lower case, if there is any and it is among the `known`.
fn one_of(method: &str, settings: &Fields, key: &str, known: &[&str]) -> Read<Option<String>> {
    match settings.text(key)?.map(str::to_lowercase) {
        Some(text) if !known.contains(&&*text) => refuse(method, key, &settings.0[key]),
        text => Ok(text),
    }
}

/// Refuses each of these settings that is switched on.
fn none_of(method: &str, settings: &Fields, keys: &[&str]) -> Read<()> {
    let is_off =
        |value: &Value| value == false || value.as_object().is_some_and(|it| it.is_empty());
    match keys.iter().find(|key| settings.get(key).is_some_and(|value| !is_off(value))) {
        Some(key) => refuse(method, key, &settings.0[*key]),
        None => Ok(()),
    }
}

fn block_at(settings: &Fields, key: &str) -> Read<Option<[usize; 2]>> {
    let read = |value: &Value| {
        // compressed-tensors once wrote "128x128".
        let from_text = |text: &str| {
            let (rows, columns) = text.split_once('x')?;
            Some([rows.parse().ok()?, columns.parse().ok()?])
        };
        let block = serde_json::from_value(value.clone()).ok();
        block.or_else(|| from_text(value.as_str()?)).filter(|it| !it.contains(&0)).ok_or_else(
            || {
                format!(
                    "`{key}` is {:.60}, expected two sizes, such as [128, 128]",
                    value.to_string()
                )
            },
        )
    };
    settings.get(key).map(read).transpose()
}

fn group_at(settings: &Fields, key: &str, default: usize) -> Read<[usize; 2]> {
    match settings.get(key) {
        None => Ok([1, default]),
        Some(value) if value == -1 => Ok([1, WHOLE]),
        Some(value) => match value.as_u64().filter(|&len| len > 0) {
            Some(len) => Ok([1, len as usize]),
            None => Err(format!("`{key}` is {:.60}, expected -1 or a size", value.to_string())),
        },
    }
}

fn bits_at(method: &str, settings: &Fields, key: &str, known: &[usize]) -> Read<usize> {
    match settings.count(key)? {
        Some(bits) if known.contains(&bits) => Ok(bits),
        Some(_) => refuse(method, key, &settings.0[key]),
        None => Err(format!(
            "found a quantized checkpoint ({method}) whose settings lack `{key}`; download them again"
        )),
    }
}

fn fp8(settings: &Fields) -> Read<Method> {
    one_of("FP8", settings, "scale_fmt", &["float", "ue8m0"])?;
    one_of("FP8", settings, "expert_dtype", &["fp8", "fp4"])?;
    Ok(Method {
        blocks: vec![block_at(settings, "weight_block_size")?.unwrap_or([128, 128])],
        bytes: Some(ByteCodes::Fp4Pairs),
        has_activation_scheme: true,
        ..Method::default()
    })
}

fn modelopt(settings: &Fields) -> Read<Method> {
    one_of("ModelOpt", settings, "quant_algo", &["fp8", "fp8_per_channel_per_token"])?;
    Ok(Method { has_activation_scheme: true, ..Method::default() })
}

fn gptq(settings: &Fields) -> Read<Method> {
    const NAME: &str = "GPTQ";
    let format = |key| one_of(NAME, settings, key, &["gptq", "gptq_v2"]);
    let is_v2 =
        format("checkpoint_format")?.or(format("format")?).is_some_and(|it| it == "gptq_v2");
    one_of(NAME, settings, "quant_method", &["gptq"])?;
    one_of(NAME, settings, "pack_dtype", &["int32"])?;
    none_of(NAME, settings, &["is_marlin_format", "rotation", "adapter"])?;
    // A pattern that starts with `-:` only leaves modules unquantized.
    let overrides = settings.object("dynamic")?.unwrap_or_default();
    if overrides.0.keys().any(|pattern| !pattern.starts_with("-:")) {
        return refuse(NAME, "dynamic", &settings.0["dynamic"]);
    }
    let group = group_at(settings, "group_size", 128)?;
    Ok(Method {
        blocks: vec![group],
        needs_g_idx: settings.flag("desc_act")? == Some(true) && group[1] != WHOLE,
        bits: vec![bits_at(NAME, settings, "bits", &BITS)?],
        qweight: Some(if is_v2 { QWeight::GptqV2 } else { QWeight::GptqV1 }),
        ..Method::default()
    })
}

fn awq(settings: &Fields) -> Read<Method> {
    const NAME: &str = "AWQ";
    for key in ["version", "format", "checkpoint_format"] {
        one_of(NAME, settings, key, &["gemm"])?;
    }
    for (key, other_layout) in [("backend", Value::from("llm-awq")), ("zero_point", false.into())] {
        if settings.get(key) == Some(&other_layout) {
            return refuse(NAME, key, &other_layout);
        }
    }
    none_of(NAME, settings, &["rotation", "adapter"])?;
    let older = |old, new| if settings.get(old).is_some() { old } else { new };
    Ok(Method {
        blocks: vec![group_at(settings, older("q_group_size", "group_size"), 128)?],
        bits: vec![bits_at(NAME, settings, older("w_bit", "bits"), &[4])?],
        qweight: Some(QWeight::Awq),
        ..Method::default()
    })
}

fn compressed_tensors(settings: &Fields) -> Read<Method> {
    const NAME: &str = "compressed-tensors";
    const FORMATS: [&str; 5] = [
        "pack-quantized",
        "float-quantized",
        "int-quantized",
        "naive-quantized",
        "mixed-precision",
    ];
    one_of(NAME, settings, "format", &FORMATS)?;
    none_of(NAME, settings, &["transform_config"])?;
    one_of(NAME, &settings.object("sparsity_config")?.unwrap_or_default(), "format", &["dense"])?;
    let mut method = Method {
        bytes: Some(ByteCodes::Integers),
        has_activation_scheme: settings.get("kv_cache_scheme").is_some(),
        needs_zero_points: true,
        needs_g_idx: true,
        ..Method::default()
    };
    let groups = settings.object("config_groups")?.unwrap_or_default();
    for name in groups.0.keys() {
        let group = groups.object(name)?.unwrap_or_default();
        one_of(NAME, &group, "format", &FORMATS)?;
        method.has_activation_scheme |=
            group.get("input_activations").or(group.get("output_activations")).is_some();
        let Some(weights) = group.object("weights")? else { continue };
        let is_float =
            one_of(NAME, &weights, "type", &["int", "float"])?.is_some_and(|it| it == "float");
        method.bits.push(bits_at(NAME, &weights, "num_bits", if is_float { &[8] } else { &BITS })?);
        one_of(NAME, &weights, "strategy", &["tensor", "channel", "group", "block"])?;
        method.needs_zero_points &= weights.flag("symmetric")? == Some(false);
        method.needs_g_idx &= weights.get("actorder").is_some_and(|it| it == "group" || it == true);
        method.blocks.push(group_at(&weights, "group_size", WHOLE)?);
        method.blocks.extend(block_at(&weights, "block_structure")?);
    }
    match method.bits.is_empty() {
        true => Err(quantized(&format!("{NAME} with no scheme for weights, as `{KEY}` says"))),
        false => Ok(method),
    }
}
