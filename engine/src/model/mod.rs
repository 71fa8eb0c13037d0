//! The network: its description, its weights and its forward pass. Nothing here knows a file format.
#![forbid(unsafe_code)]

pub(crate) mod cache;
pub(crate) mod config;
pub(crate) mod family;
pub(crate) mod feed;
pub(crate) mod hook;
pub(crate) mod network;
pub(crate) mod pass;
pub(crate) mod rope;
