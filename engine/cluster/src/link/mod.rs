//! Messages between ranks, and the watch on whether they are all still there.
//!
//! A send never waits. Every wait polls, and ends with an error once the job has failed.

mod alarm;
mod watchdog;
#[cfg_attr(feature = "mpi", path = "mpi.rs")]
#[cfg_attr(not(feature = "mpi"), path = "without_mpi.rs")]
mod world;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokscope_engine::{Error, Result};

pub use alarm::Alarm;
use world::World;
pub use world::check_build;

/// A wait keeps its core for so long, which covers the reductions of a decode step.
const SPIN_TIME: Duration = Duration::from_millis(3);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// From so many values on, the bytes of a reduction matter more than its number of rounds.
pub(crate) const LONG_REDUCTION: usize = 16 << 10;

/// Messages of one kind from one rank arrive in order.
#[derive(Clone, Copy)]
pub(crate) enum Tag {
    /// It stays 0 in every version, so that versions can be compared.
    Hello,
    Heartbeat,
    Order,
    Reply,
    Activations,
    Logits,
    Tap,
    Cache,
    Echo,
}

pub(crate) struct Link {
    world: World,
    /// Why the job cannot go on.
    failure: OnceLock<String>,
    /// Set when rank 0 has ended the job.
    is_closing: OnceLock<()>,
    /// Set when all ranks have agreed on that.
    has_ended: OnceLock<()>,
    watchdog: Mutex<Option<JoinHandle<()>>>,
    /// The watchdog's sign of life.
    has_looked: AtomicBool,
    /// Spent in sending, and in receiving what had begun to arrive.
    transfer_nanos: AtomicU64,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Link {
    pub fn join(alarm: Alarm) -> Result<Arc<Self>> {
        let link = Arc::new(Self {
            world: World::join()?,
            failure: OnceLock::new(),
            is_closing: OnceLock::new(),
            has_ended: OnceLock::new(),
            watchdog: Mutex::default(),
            has_looked: AtomicBool::new(true),
            transfer_nanos: AtomicU64::new(0),
        });
        let spawn = |name: &str, run: fn(&Self, Alarm)| {
            let (thread, link) = (std::thread::Builder::new().name(name.into()), Arc::clone(&link));
            thread.spawn(move || run(&link, alarm)).map_err(|it| Error::Device(it.to_string()))
        };
        let watchdog = spawn("watchdog", |link, alarm| watchdog::watch(link, alarm.timeout))?;
        *lock(&link.watchdog) = Some(watchdog);
        spawn("alarm", alarm::stand_by)?;
        Ok(link)
    }

    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    pub fn size(&self) -> usize {
        self.world.size()
    }

    pub fn host(&self) -> String {
        self.world.host()
    }

    /// The first reason stays, and is what is returned.
    pub fn fail(&self, reason: impl ToString) -> Error {
        let first = self.failure.get_or_init(|| reason.to_string());
        self.wake_watchdog();
        Error::Device(first.clone())
    }

    pub fn check(&self) -> Result<()> {
        match (self.failure.get(), self.is_closing.get()) {
            (Some(reason), _) => Err(Error::Device(reason.clone())),
            (None, Some(())) => Err(Error::Device("the job has ended".into())),
            (None, None) => Ok(()),
        }
    }

    fn wake_watchdog(&self) {
        lock(&self.watchdog).iter().for_each(|watchdog| watchdog.thread().unpark());
    }

    /// Waits for every other rank to do the same, and ends MPI.
    pub fn close(&self) -> Result<()> {
        self.check()?;
        self.is_closing.get_or_init(|| ());
        self.wake_watchdog();
        let watchdog = lock(&self.watchdog).take();
        watchdog.map(JoinHandle::join);
        match self.failure.get() {
            Some(reason) => Err(Error::Device(reason.clone())),
            None => {
                self.has_ended.get_or_init(|| ());
                self.world.finalize();
                Ok(())
            }
        }
    }

    /// Calls `poll` until it has something. The longer that takes, the longer it sleeps between
    /// calls, so an idle rank leaves its core to others.
    pub fn wait<T>(
        &self,
        timeout: Duration,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let start = Instant::now();
        loop {
            self.check()?;
            let (found, waited) = (poll()?, start.elapsed());
            if found.is_some() || waited >= timeout {
                return Ok(found);
            }
            match waited < SPIN_TIME {
                true => std::thread::yield_now(),
                false => std::thread::sleep((waited / 100).min(LONGEST_NAP)),
            }
        }
    }

    fn wait_until(&self, is_done: &mut dyn FnMut() -> bool) -> Result<()> {
        self.wait(Duration::MAX, || Ok(is_done().then_some(()))).map(drop)
    }

    pub fn transfer_seconds(&self) -> f64 {
        self.transfer_nanos.load(Relaxed) as f64 / 1e9
    }

    fn note_transfer(&self, start: Instant) {
        self.transfer_nanos.fetch_add(start.elapsed().as_nanos() as u64, Relaxed);
    }

    /// `T` has four bytes, here and in what follows.
    pub fn send<T: Pod>(&self, to: usize, tag: Tag, values: Vec<T>) -> Result<()> {
        self.check()?;
        if i32::try_from(values.len()).is_err() {
            return Err(self.fail("found a message of over 8 GiB; use a shorter context or step"));
        }
        let start = Instant::now();
        if !self.world.send(to, tag, bytemuck::cast_vec(values)) {
            // MPI moves a long message only while it is called, and this thread is off to compute.
            self.wake_watchdog();
        }
        self.note_transfer(start);
        Ok(())
    }

    pub fn try_receive<T: Pod>(&self, from: usize, tag: Tag) -> Result<Option<Vec<T>>> {
        let start = Instant::now();
        let found = self.world.receive(from, tag, &|is_done| self.wait_until(is_done))?;
        Ok(found.inspect(|_| self.note_transfer(start)).map(bytemuck::cast_vec))
    }

    pub fn receive<T: Pod>(&self, from: usize, tag: Tag) -> Result<Vec<T>> {
        Ok(self.wait(Duration::MAX, || self.try_receive(from, tag))?.unwrap_or_default())
    }

    /// The watchdog takes caches in as they come, so that their senders need not hold them.
    pub fn receive_cache(&self, from: usize) -> Result<Vec<u32>> {
        let next = || Ok(self.world.take_collected(from, Tag::Cache));
        Ok(self.wait(Duration::MAX, next)?.unwrap_or_default())
    }

    pub fn send_json(&self, to: Range<usize>, tag: Tag, value: &impl Serialize) -> Result<()> {
        let words = words_of(&serde_json::to_string(value).expect("it has only plain fields"));
        to.filter(|&to| to != self.rank()).try_for_each(|to| self.send(to, tag, words.clone()))
    }

    pub fn receive_json<T: DeserializeOwned>(&self, from: usize, tag: Tag) -> Result<T> {
        serde_json::from_slice(cast_slice(&self.receive::<u32>(from, tag)?)).map_err(|cause| {
            self.fail(format_args!(
                "cannot read a message of rank {from} ({cause}); run the same tokscope on every rank"
            ))
        })
    }

    /// Every rank of a group calls this before its first [`add_up`](Self::add_up).
    pub fn form_group(&self, group: Range<usize>) {
        self.world.form_group(group);
    }

    /// Replaces `values` by the sum of all the group's. MPI's own reduction may add in any order,
    /// so the terms are gathered, and each rank adds them in the order of the ranks.
    pub fn add_up(&self, group: Range<usize>, values: &mut [f32]) -> Result<()> {
        let wait = |is_done: &mut dyn FnMut() -> bool| self.wait_until(is_done);
        let sum = |terms: Vec<u32>, out: &mut [f32]| {
            sum_in_order(cast_slice::<_, f32>(&terms).chunks(out.len()), out)
        };
        let mut own = cast_slice::<_, u32>(values).to_vec();
        if group.len() == 2 || values.len() < LONG_REDUCTION {
            sum(self.world.all_gather(group, own, &wait)?, values);
            return Ok(());
        }
        // Each rank adds up a stretch, and then shares it.
        let mut stretch = vec![0; values.len().div_ceil(group.len())];
        own.resize(stretch.len() * group.len(), 0);
        sum(self.world.all_to_all(group.clone(), own, &wait)?, cast_slice_mut(&mut stretch));
        let all = self.world.all_gather(group, stretch, &wait)?;
        values.copy_from_slice(cast_slice(&all[..values.len()]));
        Ok(())
    }
}

/// Waits until its argument returns true, or the job fails.
type Wait<'a> = &'a dyn Fn(&mut dyn FnMut() -> bool) -> Result<()>;

/// Padded with spaces.
fn words_of(text: &str) -> Vec<u32> {
    let mut words = vec![u32::from_ne_bytes([b' '; 4]); text.len().div_ceil(4)];
    cast_slice_mut(&mut words)[..text.len()].copy_from_slice(text.as_bytes());
    words
}

pub(crate) fn sum_in_order<'a>(mut terms: impl Iterator<Item = &'a [f32]>, out: &mut [f32]) {
    out.copy_from_slice(terms.next().expect("a group has a rank"));
    terms.for_each(|term| out.iter_mut().zip(term).for_each(|(sum, value)| *sum += value));
}
