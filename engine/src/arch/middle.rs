//! What lies between the two sides of an MLP, whether dense or an expert.

use super::config::Config;
use crate::graph::{Builder, Function, NodeId};

#[derive(Clone, Copy)]
pub(super) enum Middle {
    Plain(Function),
    Gated(Function),
    /// SwiGLU, whose inputs are clamped to this.
    Clamped(f32),
}

impl Middle {
    /// The family's activation, with a gate.
    pub fn of(c: &Config) -> Self {
        Self::Gated(c.family.architecture().activation)
    }

    /// The nodes `{name}_gate`, `{name}_up` and `{name}_act`. `project` adds the first two.
    pub fn build(
        self,
        g: &mut Builder,
        name: &str,
        project: impl Fn(&mut Builder, &str) -> NodeId,
    ) -> NodeId {
        let has_gate = !matches!(self, Self::Plain(_));
        let gate = has_gate.then(|| project(g, &format!("{name}_gate")));
        let up = project(g, &format!("{name}_up"));
        let (act, gate) = (format!("{name}_act"), gate.unwrap_or(up));
        match self {
            Self::Plain(function) => g.activation(&act, function, up),
            Self::Gated(function) => g.gated(&act, function, gate, up),
            Self::Clamped(limit) => g.clamped_swiglu(&act, limit, gate, up),
        }
    }
}
