//! Granite 4 with Mamba-2 layers.

use super::granite;
use crate::arch::Architecture;

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "granitehybrid",
    model_types: &["granitemoehybrid"],
    ..granite::ARCHITECTURE
};
