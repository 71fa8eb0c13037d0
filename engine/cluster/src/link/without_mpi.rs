//! A build without the feature `mpi` has no world to join.

use std::ops::Range;

use tokscope_engine::{Error, Result};

use super::{Tag, Wait};

/// An error, with the fix, if this build lacks the feature `mpi`.
pub fn check_build() -> Result<()> {
    World::join().map(drop)
}

pub(super) enum World {}

impl World {
    pub fn join() -> Result<Self> {
        Err(Error::Device(
            "this build cannot run on several ranks; install MPI and libclang (on Debian, \
             libopenmpi-dev and libclang-dev), and in tokscope's checkout run \
             `cargo install --locked --path harness --features mpi`"
                .into(),
        ))
    }

    pub fn rank(&self) -> usize {
        match *self {}
    }

    pub fn size(&self) -> usize {
        match *self {}
    }

    pub fn host(&self) -> String {
        match *self {}
    }

    pub fn send(&self, _: usize, _: Tag, _: Vec<u32>) -> bool {
        match *self {}
    }

    pub fn advance_sends(&self) -> bool {
        match *self {}
    }

    pub fn receive(&self, _: usize, _: Tag, _: Wait<'_>) -> Result<Option<Vec<u32>>> {
        match *self {}
    }

    pub fn collect(&self, _: usize, _: Tag) {}

    pub fn take_collected(&self, _: usize, _: Tag) -> Option<Vec<u32>> {
        match *self {}
    }

    pub fn advance_collected(&self) -> bool {
        match *self {}
    }

    pub fn form_group(&self, _: Range<usize>) {}

    pub fn all_gather(&self, _: Range<usize>, _: Vec<u32>, _: Wait<'_>) -> Result<Vec<u32>> {
        match *self {}
    }

    pub fn all_to_all(&self, _: Range<usize>, _: Vec<u32>, _: Wait<'_>) -> Result<Vec<u32>> {
        match *self {}
    }

    pub fn finalize(&self) {}
}
