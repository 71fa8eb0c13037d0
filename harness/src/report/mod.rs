//! Tables, plots and pages.

mod page;
mod plot;
pub mod sweep;
mod sweep_tables;
pub mod table;
pub mod verdict;
mod verdict_plots;
