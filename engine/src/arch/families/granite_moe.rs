//! Granite with experts, and without Mamba layers.

use super::granite;
use crate::arch::Architecture;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "granitemoe",
    model_types: &["granitemoe", "granitemoeshared"],
    ..granite::ARCHITECTURE
};
