//! The parts of a mixture of experts, which families put together in several ways.

use super::config::Experts;
use super::middle::Middle;
use crate::graph::{Builder, NodeId};

/// The routed experts, and any shared one. The result is `ffn_out`.
pub(super) fn block(g: &mut Builder, experts: &Experts, middle: Middle, x: NodeId) -> NodeId {
    let route = route(g, experts, x);
    routed_and_shared(g, experts, middle, x, route)
}

/// The chosen experts, and their weights.
pub(super) fn route(g: &mut Builder, experts: &Experts, x: NodeId) -> [NodeId; 2] {
    let scores = g.matmul("router", x, experts.count);
    let chosen = g.top_k("experts", scores, experts.used, experts.routing);
    weigh(g, experts, scores, chosen)
}

pub(super) fn weigh(
    g: &mut Builder,
    experts: &Experts,
    scores: NodeId,
    chosen: NodeId,
) -> [NodeId; 2] {
    [
        chosen,
        g.expert_weights("expert_weights", [scores, chosen], experts.routing, experts.normalises),
    ]
}

pub(super) fn routed_and_shared(
    g: &mut Builder,
    experts: &Experts,
    middle: Middle,
    x: NodeId,
    route: [NodeId; 2],
) -> NodeId {
    let Some(size) = experts.shared_size else {
        return routed(g, experts, middle, x, route, "ffn_out");
    };
    let input = experts.latent_size.map_or(x, |size| g.matmul("latent_in", x, size));
    let mut sum = routed(g, experts, middle, input, route, "expert_sum");
    if experts.latent_size.is_some() {
        sum = g.matmul("latent_out", sum, g.width(x));
    }
    let shared = shared(g, size, middle, x);
    g.add("ffn_out", &[sum, shared])
}

/// The weighted sum of the chosen experts' outputs, under the name `role`.
pub(super) fn routed(
    g: &mut Builder,
    experts: &Experts,
    middle: Middle,
    x: NodeId,
    [chosen, weights]: [NodeId; 2],
    role: &str,
) -> NodeId {
    let (Experts { count, ffn_size, .. }, width) = (experts, g.width(x));
    let act = middle
        .build(g, "expert", |g, role| g.expert_matmul(role, x, chosen, [*count, *ffn_size, width]));
    let outputs = g.expert_matmul("expert_out", act, chosen, [*count, width, *ffn_size]);
    g.expert_sum(role, outputs, weights)
}

pub(super) fn shared(g: &mut Builder, size: usize, middle: Middle, x: NodeId) -> NodeId {
    let act = middle.build(g, "shared", |g, role| g.matmul(role, x, size));
    g.matmul("shared_out", act, g.width(x))
}
