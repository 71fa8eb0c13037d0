//! Tables, plots and pages.

mod answers;
mod charts;
mod contests;
pub mod costs;
pub mod gate;
pub mod loss;
mod page;
mod plot;
pub mod size_curve;
pub mod sweep;
mod sweep_plots;
mod sweep_tables;
pub mod verdict;
