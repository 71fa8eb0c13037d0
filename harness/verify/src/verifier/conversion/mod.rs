//! Compares a converted file with the checkpoint that it was made from.
//!
//! Giving PyTorch the converted weights hides a fault of conversion, since both sides then read
//! the same wrong matrix. Only the original shows it.

mod rounding;
pub mod text;
pub mod vocabulary;
pub mod weights;
