//! Tables, plots and pages.

mod page;
mod plot;
pub mod sweep;
pub mod table;
pub mod verdict;
mod verdict_plots;
