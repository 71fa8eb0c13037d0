//! Reads what another engine dumped in its own way as a trace.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use safetensors::Dtype;
use tokscope_base::Hook;

use crate::Trace;
use crate::dump::Dump;
use crate::format::INPUTS;
pub use crate::known::{Known, RowOfToken};
use crate::names::NameMap;
use crate::needs::Setting;
use crate::table::{RawTensor, rows_in};
use crate::unmatched::{Ignored, Unmatched};
use crate::view::{Change, View};

impl Trace {
    #[doc(hidden)]
    pub fn of_dump(dump: &Dump, names: &NameMap, known: Known) -> Result<Self> {
        let name = &dump.name;
        let in_file = |problem: String| anyhow!("{name}: {problem}");
        let names = names.clone().for_hooks(&known.hooks | &known.peer_names)?;
        let found: Vec<_> = dump.names().collect();
        let names = &names.adapted_to(&known, &found)?;
        let mut unmatched = Unmatched::new(names, &found);
        let mut sources = renamed(dump, names, &mut unmatched.arrays)?;
        let mut count = known.tokens.as_ref().map(Vec::len);
        for input in INPUTS {
            if !sources.contains_key(input)
                && let Some(tensor) = usual_input(dump, input, count)
                && !names.has_rule_for(&tensor.name)
            {
                sources.remove(&tensor.name);
                unmatched.arrays.retain(|it| it.name != tensor.name);
                sources.insert(input.into(), (tensor, View::default()));
            }
            count = sources.get("tokens").map(|(it, _)| it.shape.iter().product()).or(count);
        }
        if sources.keys().all(|name| INPUTS.contains(&name.as_str())) {
            return Err(Setting::Names.needed(format!(
                "{name}: none of its {} tensors is named after a hook{}; give their names",
                found.len(),
                unmatched.example()
            )));
        }
        let under_our_name = |(ours, (tensor, _)): (&String, &(&RawTensor, View))| {
            (ours.clone(), RawTensor { name: ours.clone(), ..(*tensor).clone() })
        };
        let mut tensors: BTreeMap<_, _> = sources.iter().map(under_our_name).collect();
        if let (false, Some(tokens)) = (tensors.contains_key("tokens"), &known.tokens) {
            let data = bytemuck::cast_slice(tokens).to_vec().into();
            tensors.insert(
                "tokens".into(),
                RawTensor {
                    name: "tokens".into(),
                    dtype: Dtype::U32,
                    shape: vec![tokens.len()],
                    data,
                },
            );
        }
        let count = count.ok_or_else(|| {
            Setting::Tokens
                .needed(format!("{name}: found no token ids; save them as `tokens`, or give them"))
        })?;

        let mut viewed = Vec::new();
        for (hook, (tensor, view)) in &sources {
            let is_foreign = known.peer_names.contains(hook) && hook.parse::<Hook>().is_err();
            let turned =
                tokens_first(tensor, count).filter(|_| is_foreign && *view == View::default());
            let view = turned.as_ref().unwrap_or(view);
            if tensor.is_tail(hook, count) || *view != View::default() {
                ensure!(!INPUTS.contains(&hook.as_str()), "{name}: `{hook}` cannot have a view");
                let table = tensor.rows_in_view(view, count);
                viewed.push((hook.clone(), table.map_err(in_file)?));
                tensors.remove(hook);
            }
        }

        let mut head_dim = names.head_dim.or(known.head_dim);
        for tensor in tensors.values_mut().filter(|it| !INPUTS.contains(&it.name.as_str())) {
            if let [rows, heads, dim] | [1, rows, heads, dim] = &tensor.shape[..]
                && *rows == count
                && (tensor.shape.len() == 4 || tensor.shape[..2] != [1, count])
            {
                head_dim = head_dim.or(names.is_interleaved(&tensor.name).then_some(*dim));
                tensor.shape = vec![count, heads * dim];
            }
        }
        let is_hook = |name: &str| name.parse::<Hook>().is_ok() || known.hooks.contains(name);
        let mut trace =
            Self::assemble(name, tensors.into_values().collect(), dump.metadata.clone(), is_hook)
                .map_err(in_file)?;
        trace.insert(viewed);
        trace.origins =
            sources.iter().map(|(hook, (tensor, _))| (hook.clone(), tensor.name.clone())).collect();
        let tables = trace.tables.iter_mut().chain(&mut trace.tails);
        for (hook, table) in tables.filter(|(hook, _)| names.is_interleaved(hook)) {
            let size = head_dim.filter(|&size| {
                size > 0 && size.is_multiple_of(2) && table.width.is_multiple_of(size)
            });
            ensure!(
                size.is_some(),
                "{name}: {hook} is interleaved, and no head size is known that fits it; give `head_dim` in the name map"
            );
            table.interleaved_head = size;
        }
        unmatched.arrays.append(&mut trace.unmatched.arrays);
        trace.unmatched = unmatched;
        if names.is_transformers() {
            trace.allow_for_transformers(&known, found.contains(&"logits"));
        }
        Ok(match names.precision {
            Some(precision) => trace.with_precision(precision),
            None => trace,
        })
    }

    /// transformers caps the logits, and may scale the embedding, outside any module.
    fn allow_for_transformers(&mut self, known: &Known, has_final_logits: bool) {
        if !has_final_logits {
            if let Some(logits) = self.tables.get_mut("logits").or(self.tails.get_mut("logits")) {
                logits.pending_cap = known.logit_cap;
            }
            if known.has_unknown_cap {
                self.tables.shift_remove("logits");
                self.tails.remove("logits");
            }
        }
        if known.embedding_scaled_later.as_ref().is_some_and(|it| self.holds_bare_rows_of(it)) {
            self.tables.shift_remove("embed");
        }
    }

    /// Whether `embed` is the embedding's own rows, up to bf16, and so not yet the input of layer 0.
    fn holds_bare_rows_of(&self, embedding: &RowOfToken) -> bool {
        let Some(table) = self.table("embed") else { return false };
        let is_close = |(a, b): (f32, f32)| (a - b).abs() <= 0.01 * b.abs() + 1e-7;
        self.tokens().iter().enumerate().all(|(token, &id)| {
            embedding(id).is_some_and(|bare| {
                bare.len() == table.width && table.row(token).into_iter().zip(bare).all(is_close)
            })
        })
    }
}

/// An input that no rule names. Positions must be as many as the `tokens`.
fn usual_input<'a>(dump: &'a Dump, input: &str, tokens: Option<usize>) -> Option<&'a RawTensor> {
    let tensor = dump.array(dump.inputs().find(|(ours, _)| *ours == input)?.1)?;
    let count = tensor.integers().ok()?.len();
    (input == "tokens" || Some(count) == tokens).then_some(tensor)
}

/// For floats that are flat, or whose tokens are not their first axis, the view that has a row a token.
fn tokens_first(tensor: &RawTensor, tokens: usize) -> Option<View> {
    let shape = &tensor.shape;
    if let [len @ (1..)] | [1, len @ (1..)] = shape[..]
        && tensor.float_count().is_some()
        && len.is_multiple_of(tokens)
    {
        return Some(View::default().then(Change::Reshape(vec![tokens as i64, -1])));
    }
    let is_turned = tensor.float_count() > Some(0) && rows_in(shape, tokens) != Some(tokens);
    let axis =
        shape.iter().position(|&size| size == tokens).filter(|_| is_turned && shape.len() > 1)?;
    let order = [axis].into_iter().chain((0..shape.len()).filter(|&other| other != axis));
    Some(View::default().then(Change::Transpose(order.collect())))
}

/// Each hook's array and view. Arrays that hold no hook are added to `ignored`, and may be damaged.
fn renamed<'a>(
    dump: &'a Dump,
    names: &NameMap,
    ignored: &mut Vec<Ignored>,
) -> Result<BTreeMap<String, (&'a RawTensor, View)>> {
    let mut ranked = Vec::new();
    for (name, tensor) in &dump.arrays {
        let hooks = names.translate(name);
        if hooks.is_empty() {
            let floats = tensor.as_ref().ok().and_then(RawTensor::float_count);
            ignored.push(Ignored { name: name.clone(), floats });
        }
        for (rank, hook, view) in hooks {
            ranked.push((rank, hook, (tensor.as_ref().map_err(|it| anyhow!("{it}"))?, view)));
        }
    }
    // The best rank is inserted last, and so stays.
    ranked.sort_by_key(|(rank, ..)| std::cmp::Reverse(*rank));
    Ok(ranked.into_iter().map(|(_, hook, source)| (hook, source)).collect())
}
