//! This process's part in a job that mpirun has started.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use tokscope_cluster::{Alarm, Layout, Leader, Machine, Role};
use tokscope_engine::{EngineOptions, Error, Model};
use tokscope_server::Stopper;

use crate::linux::Linux;
use crate::models::{self, ModelSpec};
use crate::{console, shutdown};

pub const MOST_RANKS: usize = 1024;

/// After a failure, rank 0 has this long to answer its open requests.
const ANSWER_TIME: Duration = Duration::from_secs(1);
/// The others stay a little longer, for mpirun ends every rank as soon as one has gone.
const FOLLOWER_TIME: Duration = Duration::from_secs(3);
/// Open MPI's SIGKILL comes a second after its SIGTERM, or as soon as a rank has died of that. So a
/// server gives up early in that second, and the other ranks die late in it.
const DRAIN_TIME: Duration = Duration::from_millis(100);
const LINGERING_TIME: Duration = Duration::from_millis(800);

/// What a command asks of its job.
pub struct Part {
    pub needs: Needs,
    /// This rank's own model and options. In a sweep, rank 0 names them.
    pub own: Option<Own>,
    pub memory_bytes: Option<u64>,
    pub timeout: Duration,
}

pub type Own = Result<(ModelSpec, EngineOptions), String>;

pub enum Needs {
    Exactly(Layout),
    AtLeast(usize),
}

static JOB: OnceLock<(Leader, Needs)> = OnceLock::new();
static SERVER: OnceLock<Stopper> = OnceLock::new();
static HAS_PART: OnceLock<()> = OnceLock::new();

/// On rank 0 this runs the command. Any other rank follows it, and returns `None`.
pub fn run<T>(part: Part, command: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    let Part { needs, own, memory_bytes, timeout } = part;
    let machine = Machine {
        open_model: Box::new(move |name| {
            open_model(name, own.as_ref()).map_err(|error| Error::Argument(format!("{error:#}")))
        }),
        own_bytes: memory_bytes,
        host_bytes: || Linux::default().available_memory().map(|bytes| bytes as u64),
        peak_rss_bytes: || Linux::default().peak_rss_bytes(std::process::id()).map(|it| it as u64),
        reset_peak_rss: || {
            // What earlier cells of a sweep have freed would count too.
            crate::allocator::trim();
            Linux::reset_peak_rss();
        },
    };
    match tokscope_cluster::join(machine, Alarm { timeout, on_failure })? {
        Role::Follower(follower) => {
            shutdown::linger_for(LINGERING_TIME);
            if follower.follow().is_ok() {
                return Ok(None);
            }
            // The alarm ends the process.
            loop {
                std::thread::park();
            }
        }
        Role::Leader(leader) => {
            let (leader, needs) = JOB.get_or_init(|| (leader, needs));
            leader.greet()?;
            let outcome = check_ranks(needs, leader.ranks()).and_then(|()| command());
            leader.end()?;
            outcome.map(Some)
        }
    }
}

fn open_model(name: Option<&str>, own: Option<&Own>) -> Result<(Model, EngineOptions)> {
    match (name, own) {
        (Some(name), _) => Ok((models::open(name)?.model, EngineOptions::default())),
        (None, Some(Ok((spec, options)))) => Ok((models::locate(spec)?.model, options.clone())),
        (None, Some(Err(problem))) => anyhow::bail!("{problem}"),
        (None, None) => anyhow::bail!("it runs `bench`; give every rank the same command"),
    }
}

fn check_ranks(needs: &Needs, found: usize) -> Result<()> {
    let (count, fits) = match needs {
        Needs::Exactly(layout) => (layout.ranks(), found == layout.ranks()),
        Needs::AtLeast(count) => (*count, found >= *count),
    };
    let alone = "this process is alone; is that mpirun of the MPI that tokscope was built with";
    ensure!(
        fits,
        "these flags take {count} ranks, but {}; start it as `mpirun -n {count} --bind-to none tokscope …`",
        match found {
            1 if launched_ranks().is_some_and(|it| it > 1) => alone.into(),
            1 => "this process is alone".into(),
            _ => format!("the job has {found}"),
        }
    );
    Ok(())
}

fn on_failure(rank: usize, reason: &str) {
    SERVER.get().inspect(|server| server.fail(reason));
    std::thread::sleep(if rank == 0 { ANSWER_TIME } else { FOLLOWER_TIME });
    shutdown::fail(reason);
}

/// If the job fails, this server's open requests are told why.
pub fn answer_failures_through(server: Stopper) {
    SERVER.get_or_init(|| server);
}

/// For a server that has got a signal. mpirun sends one to every rank, also when one has died, so
/// there is no time to finish requests. False outside a job.
pub fn abandon_soon() -> bool {
    let abandon = |leader: &'static Leader| {
        std::thread::spawn(|| {
            std::thread::sleep(DRAIN_TIME);
            leader.abandon("the job is ending: it was told to stop, or one of its ranks has died");
        });
    };
    leader().map(abandon).is_some()
}

pub fn leader() -> Option<&'static Leader> {
    JOB.get().map(|(leader, _)| leader)
}

pub fn ranks() -> Option<usize> {
    leader().map(Leader::ranks)
}

/// Outside a job, the options stay as they are.
pub fn share(model: &Model, options: EngineOptions) -> EngineOptions {
    match JOB.get() {
        Some((leader, Needs::Exactly(layout))) => leader.share(model, layout, None, options),
        _ => options,
    }
}

/// The first of these variables that the launcher has set to a number.
fn launcher_says(names: [&str; 2]) -> Option<usize> {
    names.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).filter(|&count| count > 0)
}

fn launched_ranks() -> Option<usize> {
    launcher_says(["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
}

/// For a command that takes one process.
pub fn warn_if_launched() {
    if let Some(count) = launched_ranks().filter(|&count| count > 1) {
        console::warn(format_args!(
            "this is one of {count} ranks, and runs the whole model alone; to share it, give every \
             rank --pipeline-parallel {count} or --tensor-parallel {count}"
        ));
    }
}

/// From now on this process counts as a rank, and shares its host with the job's other ranks there.
pub fn take_part(threads: Option<usize>) -> Result<()> {
    tokscope_cluster::check_build()?;
    HAS_PART.get_or_init(|| ());
    if let Some((own, all)) = binding()
        && threads.unwrap_or(all / ranks_on_host()) > own
    {
        console::warn(format_args!(
            "mpirun has bound this rank to {own} of {all} cores; give mpirun `--bind-to none` to use more"
        ));
    }
    Ok(())
}

pub fn ranks_on_host() -> usize {
    let said = launcher_says(["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]);
    HAS_PART.get().and(said).unwrap_or(1)
}

/// For a rank that is not bound to cores of its own, its share of the host's.
pub fn default_threads() -> Option<usize> {
    let is_shared = ranks_on_host() > 1 && binding().is_none();
    is_shared.then(|| (EngineOptions::default().threads / ranks_on_host()).max(1))
}

/// The cores that this process may use and those of its launcher, if the first are fewer.
fn binding() -> Option<(usize, usize)> {
    #[cfg(target_os = "linux")]
    let [own, all] = [None, rustix::process::getppid()]
        .map(|process| Some(rustix::thread::sched_getaffinity(process).ok()?.count() as usize));
    #[cfg(not(target_os = "linux"))]
    let [own, all] = [None::<usize>; 2];
    own.zip(all).filter(|(own, all)| own < all)
}
