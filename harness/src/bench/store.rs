//! A sweep's folder: saves after every cell, and takes up where an earlier run stopped.

use std::collections::{HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, bail};
use tokscope_engine::internal::AtomicFile;
use tokscope_engine::measure::Ceilings;

use super::quality::Quality;
use super::results::{BoardCeilings, BoardGpu, Results, Row};
use super::{export, merge};
use crate::board::Board;
use crate::board::machine::Machine;
use crate::console;
use crate::outputs::folder::{self, Kind, RESULTS_FILE};

pub struct Store {
    folder: PathBuf,
    state: Mutex<State>,
    _lock: Option<File>,
}

/// A sweep that has run. Its folder stays locked while the caller writes the report.
pub struct Finished {
    pub results: Results,
    _lock: Option<File>,
}

/// Which of the cells that a folder holds are measured again, besides those that failed.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeat {
    Nothing,
    Doubtful,
    All,
}

struct State {
    results: Results,
    /// Each cell's place in the sweep.
    order: HashMap<String, usize>,
    /// The cells that have their rows.
    done: HashSet<String>,
}

fn id_of(row: &Row) -> &str {
    row.origin.cell_id.as_deref().unwrap_or_default()
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        // If this fails, the claim says why.
        let _ = std::fs::create_dir_all(folder);
        let lock = folder.is_dir().then(|| File::open(folder).ok()).flatten();
        if let Some(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
            bail!(
                "{}: another sweep is writing here; wait for it, or name another folder with -o",
                folder.display()
            );
        }
        folder::claim(folder, Kind::Sweep)?;
        let state = Mutex::new(State {
            results: Results::new(),
            order: HashMap::new(),
            done: HashSet::new(),
        });
        Ok(Self { folder: folder.into(), state, _lock: lock })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the cells among `wanted` that an earlier run finished with a binary that is still on offer.
    pub fn resume<'a>(
        &self,
        wanted: impl Iterator<Item = (String, &'a Board)>,
        repeat: Repeat,
    ) -> Result<()> {
        let mut state = self.state();
        let mut boards = HashMap::new();
        for (index, (id, board)) in wanted.enumerate() {
            state.order.insert(id.clone(), index);
            boards.insert(id, board);
        }
        let path = self.folder.join(RESULTS_FILE);
        if !path.exists() {
            return Ok(());
        }
        let Ok(earlier) = merge::read_results(&path) else { return self.set_aside() };
        let is_current = |row: &Row| {
            let mut binaries = boards.get(id_of(row)).into_iter().flat_map(|board| &board.binaries);
            repeat != Repeat::All
                && binaries.any(|binary| row.origin.binary_hash.as_ref() == Some(&binary.hash))
        };
        let is_kept =
            |row: &Row| is_current(row) && !(repeat == Repeat::Doubtful && row.figures.doubtful);
        if earlier.rows.iter().any(|row| row.is_ok() && !is_kept(row)) {
            self.set_aside()?;
        }
        let cells = earlier.rows.chunk_by(|a, b| id_of(a) == id_of(b));
        let kept: Vec<_> =
            cells.filter(|rows| rows.iter().all(|row| row.is_ok() && is_kept(row))).collect();
        if !kept.is_empty() {
            let count = kept.len();
            let total = boards.len();
            console::note(format_args!(
                "resuming: {count} of {total} cells are done; --fresh measures them again"
            ));
        }
        state.results.rows = kept.concat();
        state.results.ceilings = earlier.ceilings;
        state.results.gpu_ceilings = earlier.gpu_ceilings;
        state.follow_rows();
        Ok(())
    }

    /// Gives the kept rows what is now known of each cell's model, as after adding `--base`.
    pub fn update_quality(&self, cells: &HashMap<String, &Quality>) {
        for row in self.state().results.rows.iter_mut().filter(|row| row.origin.export.is_none()) {
            if let Some(quality) = cells.get(id_of(row)) {
                quality.write_to(&mut row.origin);
            }
        }
    }

    /// Drops a board's earlier rows if its name now stands for another machine or binary.
    pub fn keep_only_from(&self, board: &str, machine: &Machine) -> Result<()> {
        let is_foreign = |row: &Row| {
            let binary = row.origin.binary_hash.as_ref();
            let description = row.origin.machine.as_ref();
            row.board == board
                && (binary, description) != (Some(&machine.binary_hash), Some(&machine.description))
        };
        let mut state = self.state();
        if state.results.rows.iter().any(is_foreign) {
            self.set_aside()?;
            state.results.rows.retain(|row| !is_foreign(row));
            state.follow_rows();
        }
        Ok(())
    }

    /// Copies the saved results to a name that nothing will overwrite.
    pub fn set_aside(&self) -> Result<()> {
        let path = self.folder.join(RESULTS_FILE);
        let bytes = std::fs::read(&path).with_context(|| path.display().to_string())?;
        let names = (1..).map(|number| self.folder.join(format!("earlier-{number}.json")));
        for name in names {
            match name.symlink_metadata() {
                Err(_) => AtomicFile::write(&name, &bytes)?,
                Ok(found)
                    if found.is_file() && std::fs::read(&name).is_ok_and(|it| it == bytes) => {}
                Ok(_) => continue,
            }
            console::note(format_args!("earlier results are kept apart, in {}", name.display()));
            break;
        }
        Ok(())
    }

    pub fn has(&self, id: &str) -> bool {
        self.state().done.contains(id)
    }

    /// Returns how many cells are done.
    pub fn put(&self, id: &str, rows: &[Row]) -> usize {
        let State { results, order, done } = &mut *self.state();
        let place = results.rows.partition_point(|row| order[id_of(row)] < order[id]);
        results.rows.splice(place..place, rows.iter().cloned());
        done.insert(id.into());
        done.len()
    }

    /// It writes every row, so call it after cells that took time and not for each that could not run.
    pub fn save(&self) -> Result<()> {
        let results = &self.state().results;
        folder::write(&self.folder, Kind::Sweep, &[export::json(results)?, export::csv(results)?])
    }

    pub fn ceilings(
        &self,
        board: &str,
        threads: usize,
        measure: impl FnOnce() -> Option<Ceilings>,
    ) -> Option<Ceilings> {
        let is_wanted = |known: &&BoardCeilings| known.board == board && known.threads == threads;
        let known =
            self.state().results.ceilings.iter().find(is_wanted).map(|known| known.ceilings);
        known.or_else(|| {
            let ceilings = measure()?;
            self.state().results.ceilings.push(BoardCeilings {
                board: board.into(),
                threads,
                ceilings,
            });
            Some(ceilings)
        })
    }

    /// Keeps these in place of any that the GPU had.
    pub fn put_gpu(&self, new: BoardGpu) {
        let key = |it: &BoardGpu| (it.board.clone(), it.ceilings.adapter.device);
        let all = &mut self.state().results.gpu_ceilings;
        all.retain(|old| key(old) != key(&new));
        all.push(new);
    }

    pub fn finish(self) -> Finished {
        let results = self.state.into_inner().unwrap_or_else(PoisonError::into_inner).results;
        Finished { results, _lock: self._lock }
    }
}

impl State {
    /// After rows were dropped or read.
    fn follow_rows(&mut self) {
        let Results { ceilings, gpu_ceilings, rows, .. } = &mut self.results;
        gpu_ceilings.retain(|gpu| {
            rows.iter().any(|row| row.board == gpu.board && row.origin.gpu.is_some())
        });
        self.done = rows.iter().map(|row| id_of(row).to_owned()).collect();
        let used: HashSet<_> = rows.iter().map(|row| (&row.board, row.threads)).collect();
        ceilings.retain(|known| used.contains(&(&known.board, known.threads)));
    }
}
