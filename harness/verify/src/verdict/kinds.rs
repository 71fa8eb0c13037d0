//! The layer and the kind of a hook, whether its name is tokscope's own or a module's path.

use itertools::Itertools;
use tokscope_trace::names::LAYER;

use super::{HookResult, Report};

/// What precedes the first dotted part that is a number, that number, and what follows it.
fn split_at_layer(name: &str) -> Option<(&str, usize, &str)> {
    let path = name.split(':').next()?;
    let mut start = 0;
    for part in path.split('.') {
        if is_number(part) {
            return Some((&name[..start], part.parse().ok()?, &name[start + part.len()..]));
        }
        start += part.len() + 1;
    }
    None
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// 3 in `layers.3.attn`, `transformer.h.3.attn.c_proj` and `model.layers.3:input`.
pub fn layer_in(name: &str) -> Option<usize> {
    split_at_layer(name).map(|(_, layer, _)| layer)
}

/// Names the operations that each layer repeats.
#[derive(Clone, Copy)]
pub struct Kinds {
    /// Such as an encoder and a decoder, whose layers may have parts of one name.
    has_several_stacks: bool,
}

impl Kinds {
    pub fn of(report: &Report) -> Self {
        let stacks = report.hooks.iter().filter_map(|it| Some(split_at_layer(&it.hook)?.0));
        Self { has_several_stacks: stacks.dedup().count() > 1 }
    }

    /// The name without its layer, or an expert's number.
    pub fn name(self, hook: &str) -> String {
        let Some((stack, _, rest)) = split_at_layer(hook) else { return hook.to_owned() };
        let mut parts: Vec<_> = rest.split('.').collect();
        for at in 1..parts.len() {
            if parts[at - 1] == "experts" && is_number(parts[at]) {
                parts[at] = "*";
            }
        }
        let rest = parts.join(".");
        match rest.strip_prefix('.') {
            _ if self.has_several_stacks => format!("{stack}*{rest}"),
            Some(part) => part.to_owned(),
            None => format!("layer{rest}"),
        }
    }
}

#[doc(hidden)]
impl HookResult {
    pub fn layer(&self) -> Option<usize> {
        layer_in(&self.hook)
    }
}

/// A hook's name with `{N}` for the layer, and the layer: the first part that is a number.
pub fn role_of(name: &str) -> (String, Option<usize>) {
    match split_at_layer(name) {
        Some((before, layer, after)) => (format!("{before}{LAYER}{after}"), Some(layer)),
        None => (name.to_owned(), None),
    }
}
