//! Splits a model over the processes of an MPI job, its *ranks*. It is what `tokscope
//! --pipeline-parallel` and `--tensor-parallel` run on, and its items may change between releases.
//!
//! Every rank calls [`join`]. Rank 0 becomes the [`Leader`], and makes engines as usual, with the
//! options from [`Leader::share`]. The others [`follow`](Follower::follow) until it ends the job.

// Each module uses only those above it.
mod layout;
mod link;
mod shard;

mod protocol;
mod stages;

mod gather;
mod predict;
mod rank;

mod leader;

use std::sync::Arc;

use tokscope_engine::Result;

pub use layout::Layout;
pub use leader::Leader;
pub use link::{Alarm, check_build};
pub use predict::{LinkSpeed, Workload, predict};
pub use protocol::{Assignment, RankTimes};
pub use rank::{Follower, Machine};
pub use tokscope_engine::internal::PoolPlacement;

/// What a process is in its job.
pub enum Role {
    /// Rank 0.
    Leader(Leader),
    /// Any other.
    Follower(Box<Follower>),
}

/// Starts MPI. Call it once, on the main thread.
pub fn join(machine: Machine, alarm: Alarm) -> Result<Role> {
    let link = link::Link::join(alarm)?;
    let rank = rank::Rank::new(Arc::clone(&link), machine);
    Ok(match link.rank() {
        0 => Role::Leader(Leader::new(rank)),
        _ => Role::Follower(Box::new(Follower(rank))),
    })
}
