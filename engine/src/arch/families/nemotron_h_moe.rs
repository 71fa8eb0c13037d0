//! Nemotron-H with experts, as Nemotron 3 has them. Its checkpoints have the same `model_type`.

use super::nemotron_h;
use crate::arch::Architecture;

pub(super) const ARCHITECTURE: Architecture =
    Architecture { name: "nemotron_h_moe", model_types: &[], ..nemotron_h::ARCHITECTURE };
