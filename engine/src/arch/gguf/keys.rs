//! Keys that are both read and written, without the architecture's name before them.

pub(crate) const RMS_EPSILON: &str = "attention.layer_norm_rms_epsilon";
pub(crate) const LAYER_NORM_EPSILON: &str = "attention.layer_norm_epsilon";
pub(crate) const KV_HEADS: &str = "attention.head_count_kv";
pub(crate) const EXPERT_SIZE: &str = "expert_feed_forward_length";
pub(super) const NORMALISES: &str = "expert_weights_norm";
pub(super) const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
/// Our own key, with the names that transformers has for activations.
pub(super) const ACTIVATION: &str = "hidden_activation";
/// Our own key for [`Config::context_is_capped`].
pub(super) const CAPPED: &str = "context_is_capped";
