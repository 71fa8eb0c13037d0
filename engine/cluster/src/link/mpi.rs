//! The calls of MPI. None blocks for another rank once the job is under way, but for forming a group.
#![allow(unsafe_code)]

use std::collections::{HashMap, VecDeque};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::Mutex;

use mpi::Threading;
use mpi::environment::Universe;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Group, Source};
use tokscope_engine::{Error, Result};

use super::{Tag, Wait, lock};

/// An error, with the fix, if this build lacks the feature `mpi`.
pub fn check_build() -> Result<()> {
    Ok(())
}

/// An operation under way, which owns the memory that MPI reads and writes.
struct Operation {
    request: Option<Request<'static, [u32]>>,
    buffers: [Vec<u32>; 2],
}

// SAFETY: MPI runs with `MPI_THREAD_MULTIPLE`, so any thread may test a request.
unsafe impl Send for Operation {}

impl Operation {
    /// `start` gets the input, and an output of this length.
    fn start(
        input: Vec<u32>,
        output_len: usize,
        start: impl FnOnce(&'static [u32], &'static mut [u32]) -> Request<'static, [u32]>,
    ) -> Self {
        let mut operation = Self { request: None, buffers: [input, vec![0; output_len]] };
        let [input, output] = &mut operation.buffers;
        // SAFETY: the slices go only into the request. Nothing else touches or frees the vectors'
        // memory until that has completed: if it never does, `drop` leaks them.
        let (input, output) = unsafe {
            let input = std::slice::from_raw_parts(input.as_ptr(), input.len());
            (input, std::slice::from_raw_parts_mut(output.as_mut_ptr(), output.len()))
        };
        operation.request = Some(start(input, output));
        operation
    }

    /// `None` unless a message has begun to arrive.
    fn receive(from: usize, tag: Tag) -> Option<Self> {
        let world = SimpleCommunicator::world();
        let (message, status) =
            world.process_at_rank(from as i32).immediate_matched_probe_with_tag(tag as i32)?;
        let len = status.count(<u32 as mpi::traits::Equivalence>::equivalent_datatype()) as usize;
        Some(Self::start(Vec::new(), len, |_, words| {
            message.immediate_matched_receive_into(StaticScope, words)
        }))
    }

    fn is_done(&mut self) -> bool {
        self.request = self.request.take().and_then(|request| request.test().err());
        self.request.is_none()
    }

    fn output(mut self, wait: Wait<'_>) -> Result<Vec<u32>> {
        wait(&mut || self.is_done())?;
        assert!(self.request.is_none());
        Ok(std::mem::take(&mut self.buffers[1]))
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if let Some(request) = self.request.take() {
            std::mem::forget((request, std::mem::take(&mut self.buffers)));
        }
    }
}

/// Freeing either waits for the other ranks, which may be gone, so only `finalize` does.
#[derive(Default)]
struct Handles {
    groups: HashMap<Range<usize>, SimpleCommunicator>,
    universe: Option<Universe>,
}

// SAFETY: as for `Operation`. The universe is dropped in `finalize`, on the thread that made it.
unsafe impl Send for Handles {}

pub(super) struct World {
    handles: ManuallyDrop<Mutex<Handles>>,
    sends: Mutex<Vec<Operation>>,
    /// The messages that have begun to arrive before anyone has asked, by sender.
    collected: Mutex<HashMap<usize, VecDeque<Operation>>>,
    rank: usize,
    size: usize,
}

impl World {
    pub fn join() -> Result<Self> {
        let problem = "this MPI cannot serve several threads; use Open MPI 4 or MPICH 3, or later";
        let started = mpi::initialize_with_threading(Threading::Multiple);
        let (universe, _) = started
            .filter(|(_, threading)| *threading == Threading::Multiple)
            .ok_or_else(|| Error::Device(problem.into()))?;
        let world = universe.world();
        let handles = Handles { groups: HashMap::new(), universe: Some(universe) };
        Ok(Self {
            handles: ManuallyDrop::new(handles.into()),
            sends: Mutex::default(),
            collected: Mutex::default(),
            rank: world.rank() as usize,
            size: world.size() as usize,
        })
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn host(&self) -> String {
        mpi::environment::processor_name().unwrap_or_default()
    }

    /// Whether it has gone already. If not, [`advance_sends`](Self::advance_sends) sees to it.
    pub fn send(&self, to: usize, tag: Tag, words: Vec<u32>) -> bool {
        let world = SimpleCommunicator::world();
        let mut send = Operation::start(words, 0, |words, _| {
            world.process_at_rank(to as i32).immediate_send_with_tag(StaticScope, words, tag as i32)
        });
        let is_done = send.is_done();
        lock(&self.sends).extend((!is_done).then_some(send));
        is_done
    }

    /// Whether all have gone.
    pub fn advance_sends(&self) -> bool {
        let mut sends = lock(&self.sends);
        sends.retain_mut(|send| !send.is_done());
        sends.is_empty()
    }

    /// `None` unless a message has begun to arrive.
    pub fn receive(&self, from: usize, tag: Tag, wait: Wait<'_>) -> Result<Option<Vec<u32>>> {
        Operation::receive(from, tag).map(|it| it.output(wait)).transpose()
    }

    /// Begins to receive what a rank has sent. Only one tag may be collected.
    pub fn collect(&self, from: usize, tag: Tag) {
        let mut collected = lock(&self.collected);
        while let Some(receive) = Operation::receive(from, tag) {
            collected.entry(from).or_default().push_back(receive);
        }
    }

    /// The oldest such message, if all of it has arrived.
    pub fn take_collected(&self, from: usize, tag: Tag) -> Option<Vec<u32>> {
        self.collect(from, tag);
        let receive = lock(&self.collected).get_mut(&from)?.pop_front_if(Operation::is_done)?;
        receive.output(&|_| Ok(())).ok()
    }

    /// Whether all that has begun to arrive is there.
    pub fn advance_collected(&self) -> bool {
        lock(&self.collected).values_mut().flatten().all(Operation::is_done)
    }

    pub fn form_group(&self, group: Range<usize>) {
        lock(&self.handles).groups.entry(group.clone()).or_insert_with(|| {
            let (world, ranks) = (SimpleCommunicator::world(), group.map(|rank| rank as i32));
            let members = world.group().include(&Vec::from_iter(ranks));
            world.split_by_subgroup(&members).expect("this rank is in its group")
        });
    }

    /// Every rank's words, in the order of the ranks.
    pub fn all_gather(
        &self,
        group: Range<usize>,
        own: Vec<u32>,
        wait: Wait<'_>,
    ) -> Result<Vec<u32>> {
        let len = own.len() * group.len();
        let gather = Operation::start(own, len, |own, all| {
            lock(&self.handles).groups[&group].immediate_all_gather_into(StaticScope, own, all)
        });
        gather.output(wait)
    }

    /// This rank's equal share of every rank's words.
    pub fn all_to_all(
        &self,
        group: Range<usize>,
        own: Vec<u32>,
        wait: Wait<'_>,
    ) -> Result<Vec<u32>> {
        let len = own.len();
        let exchange = Operation::start(own, len, |own, all| {
            lock(&self.handles).groups[&group].immediate_all_to_all_into(StaticScope, own, all)
        });
        exchange.output(wait)
    }

    pub fn finalize(&self) {
        let Handles { groups, universe } = std::mem::take(&mut *lock(&self.handles));
        drop(groups);
        drop(universe);
    }
}
