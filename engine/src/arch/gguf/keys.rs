//! Keys that are both read and written, without the architecture's name before them.

use crate::graph::Scoring;

pub(crate) const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";
pub(crate) const LAYER_NORM_EPSILON: &str = "attention.layer_norm_epsilon";
pub(crate) const HEADS: &str = "attention.head_count";
pub(crate) const KV_HEADS: &str = "attention.head_count_kv";
pub(crate) const EXPERT_SIZE: &str = "expert_feed_forward_length";
pub(super) const NORMALISES: &str = "expert_weights_norm";
pub(crate) const SLIDING_BASE: &str = "rope.freq_base_swa";
pub(crate) const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
/// Our own key, with the names that transformers has for activations.
pub(super) const ACTIVATION: &str = "hidden_activation";
/// Our own key for [`Config::context_is_capped`].
pub(super) const CAPPED: &str = "context_is_capped";
pub(crate) const FFN_SIZE: &str = "feed_forward_length";
pub(crate) const DENSE_LAYERS: &str = "leading_dense_block_count";
pub(crate) const SHARED_COUNT: &str = "expert_shared_count";
pub(crate) const SHARED_SIZE: &str = "expert_shared_feed_forward_length";
pub(crate) const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
pub(crate) const YARN_AMPLITUDE: &str = "rope.scaling.yarn_attn_factor";
pub(super) const WEIGHTS_SCALE: &str = "expert_weights_scale";
pub(super) const GROUPS: [&str; 2] = ["expert_group_count", "expert_group_used_count"];
pub(super) const GATING: &str = "expert_gating_func";
/// The values of [`GATING`].
pub(super) const SCORINGS: [(usize, Scoring); 3] =
    [(1, Scoring::Softmax), (2, Scoring::Sigmoid), (4, Scoring::SqrtSoftplus)];
