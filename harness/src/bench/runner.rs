//! Runs a sweep's cells, a thread for each board. Whatever goes wrong on a board becomes a row.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, anyhow};
use itertools::Itertools;
use tokscope_engine::Device;
use tokscope_engine::measure::Ceilings;

use super::cell::{Cell, Speculation};
use super::figures::Figures;
use super::limit::{MeasureCeilings, MeasureGpu};
use super::measurement::Method;
use super::results::{BoardGpu, OURS, Origin, Row, Solved};
use super::rivalry::Rivalry;
use super::store::{Finished, Repeat, Store};
use super::subject::{Subject, Subjects};
use super::sweep::{PlannedCell, Setup, Sweep, Work};
use super::workload::Workload;
use super::{ids, limit};
use crate::board::Link;
use crate::board::job::Job;
use crate::board::machine::Machine;
use crate::models::draft::LOOKUP;
use crate::{console, models};

impl Sweep {
    /// Runs every cell that `folder` does not hold yet, and those that are to be repeated.
    pub fn run(&self, folder: &Path, repeat: Repeat) -> Result<Finished> {
        let store = Store::open(folder)?;
        let cells = self.cells()?;
        self.setups.iter().filter_map(|it| it.shaders.as_ref()).unique().for_each(console::warn);
        let bases = self.open_bases()?;
        let mut subjects = self.subjects(&cells)?;
        let models = cells.iter().map(|planned| planned.model).unique().collect_vec();
        let variants = self.setups.iter().map(|setup| &setup.variant).collect_vec();
        subjects.measure_quality(&models, &variants, &bases, self.divergence);
        let ids =
            cells.iter().map(|planned| (planned.id(&subjects, self.method), &planned.target.board));
        store.resume(ids, repeat)?;
        let quality = cells.iter().filter_map(|planned| {
            let found = subjects.get(planned.model).ok()?.quality.get(&planned.setup.variant)?;
            Some((planned.id(&subjects, self.method), found))
        });
        store.update_quality(&quality.collect());
        let runner = Runner {
            store: &store,
            subjects: &subjects,
            method: self.method,
            divergence: self.divergence,
            total: cells.len(),
        };
        std::thread::scope(|scope| {
            let boards = cells.chunk_by(|a, b| std::ptr::eq(a.target, b.target));
            let jobs: Vec<_> =
                boards.map(|cells| scope.spawn(|| runner.run_board(cells))).collect();
            jobs.into_iter().try_for_each(|job| {
                job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;
        Ok(store.finish())
    }
}

struct Runner<'a> {
    store: &'a Store,
    subjects: &'a Subjects<'a>,
    method: Method,
    divergence: bool,
    total: usize,
}

/// What one board's cells share.
struct BoardState<'a> {
    /// The thread counts at which its ceilings were asked for.
    probed: HashSet<usize>,
    /// Those of the GPUs that were asked. An emulated one sets no limit.
    gpus: HashMap<Device, Option<Ceilings>>,
    rivalry: Rivalry<'a>,
}

impl Runner<'_> {
    /// Fails only if the results cannot be saved.
    fn run_board(&self, cells: &[PlannedCell<'_>]) -> Result<()> {
        let target = cells[0].target;
        let connection = target.board.connect().map(|(link, machine)| {
            (link, Machine { emulated: machine.emulated || target.emulated, ..machine })
        });
        if let Ok((_, machine)) = &connection {
            self.store.keep_only_from(&target.board.name, machine)?;
            if machine.commit.as_deref() != option_env!("TOKSCOPE_COMMIT") {
                let commit = console::printable(machine.commit.as_deref().unwrap_or("unknown"));
                console::warn(format_args!(
                    "{}: its binary is from another commit ({commit})",
                    target.board.title()
                ));
            }
        }
        let mut state = BoardState {
            probed: HashSet::new(),
            gpus: HashMap::new(),
            rivalry: Rivalry::new(target, self.divergence),
        };
        for cells in cells.chunk_by(|a, b| a.model == b.model) {
            let mut delivered = None;
            for planned in cells {
                let id = planned.id(self.subjects, self.method);
                if self.store.has(&id) {
                    continue;
                }
                let row = self.blank_row(
                    planned,
                    &id,
                    connection.as_ref().ok().map(|(_, machine)| machine),
                );
                let ready = planned.subjects(self.subjects).and_then(|(subject, draft)| {
                    let (link, _) = connection.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
                    link.check()?;
                    let delivered =
                        delivered.get_or_insert_with(|| deliver(link, planned, subject));
                    delivered.as_ref().map_err(|cause| anyhow!("{cause:#}"))?;
                    Ok((link, subject, draft))
                });
                let can_run = ready.is_ok();
                let rows = ready
                    .and_then(|(link, subject, draft)| {
                        self.measure(link, planned, subject, draft, row.clone(), &mut state)
                    })
                    .unwrap_or_else(|cause| vec![row.with_outcome(Err(cause))]);
                let done = self.store.put(&id, &rows);
                if can_run {
                    self.store.save()?;
                }
                rows.iter().for_each(|row| console::note(row.progress(done, self.total)));
            }
        }
        Ok(())
    }

    fn blank_row(&self, planned: &PlannedCell<'_>, id: &str, machine: Option<&Machine>) -> Row {
        let subject = self.subjects.get(planned.model).ok();
        let model = subject.map(|subject| &subject.located.model);
        let Setup { variant, options, .. } = planned.setup;
        let file = subject.and_then(|it| it.located.path()?.file_name());
        let Work { phase, tokens, depth, concurrency, drafting, solving } = planned.work;
        let kernels = planned.target.kernels.as_ref().or(machine.map(|machine| &machine.kernels));
        let mut row = Row {
            engine: OURS.into(),
            board: planned.target.board.name.clone(),
            model: planned.model.name.clone(),
            quant: planned.quant(self.subjects),
            kernels: kernels.map(|name| name.to_lowercase()).unwrap_or_default(),
            exact: self.method.exact,
            threads: planned.threads.or(machine.map(|machine| machine.cores)).unwrap_or(0),
            phase,
            tokens,
            depth,
            concurrency,
            variant: variant.clone(),
            draft: drafting.map(|it| it.title(self.subjects)),
            text: drafting.map(|it| it.text.name.clone()),
            status: String::new(),
            figures: Figures::default(),
            solved: Solved {
                tasks: solving.map(|it| it.tasks.name.clone()),
                tasks_hash: solving.map(|it| ids::hash(&it.tasks.text)),
                method: solving.map(|it| it.method.clone()),
                ..Solved::default()
            },
            origin: Origin {
                machine: machine.map(|machine| machine.description.clone()),
                memory_bytes: machine.and_then(|machine| machine.memory_bytes),
                emulated: machine.map_or(planned.target.emulated, |machine| machine.emulated),
                commit: machine.and_then(|machine| machine.commit.clone()),
                binary_hash: machine.map(|machine| machine.binary_hash.clone()),
                model_hash: subject.map(|subject| subject.hash.clone()),
                parameters: model.map(models::parameters),
                kv_bytes_per_token: model.map(|it| it.config().kv_bytes_per_token(options.kv_type)),
                cell_id: Some(id.into()),
                weight_bytes: model.map(models::weight_bytes),
                model_file: file.map(|name| name.to_string_lossy().into()),
                workload: model.map(|it| Workload::of(it, options).into()),
                ..Origin::default()
            },
        };
        if let Some(quality) = subject.and_then(|it| it.quality.get(variant)) {
            quality.write_to(&mut row.origin);
        }
        row
    }

    /// Our row, and then the peers'.
    fn measure(
        &self,
        link: &Link<'_>,
        planned: &PlannedCell<'_>,
        subject: &Subject,
        draft: Option<&Subject>,
        row: Row,
        state: &mut BoardState<'_>,
    ) -> Result<Vec<Row>> {
        let is_remote = planned.target.board.ssh.is_some();
        let path_of = |it: &Subject| {
            anyhow::Ok(if is_remote {
                it.parcel()?.entry.clone()
            } else {
                models::argument(&it.located)
            })
        };
        let draft = match draft {
            None => LOOKUP.into(),
            Some(draft) => {
                deliver(link, planned, draft)?;
                path_of(draft)?.to_string_lossy().into_owned()
            }
        };
        let Row { threads, phase, tokens, depth, concurrency, .. } = row;
        let cell = Cell {
            model: path_of(subject)?,
            variant: planned.setup.variant.clone(),
            speculation: planned
                .work
                .drafting
                .map(|it| Speculation { draft, text: it.text.clone() }),
            solving: planned.work.solving.cloned(),
            kernels: row.kernels.clone(),
            threads,
            phase,
            tokens,
            depth,
            concurrency,
            method: self.method,
            check: true,
        };
        let ceilings = match row.variant.device() {
            _ if !row.is_plain() || row.variant.has_ranks() => None,
            Device::Cpu => self.ceilings(link, &row, &mut state.probed),
            gpu => *state.gpus.entry(gpu).or_insert_with(|| self.gpu_ceilings(link, &row)),
        };
        let limit = ceilings
            .zip(row.origin.workload.as_ref())
            .map(|(ceilings, workload)| limit::of(workload, (phase, tokens, depth), &ceilings));
        let drops = link.drops.get();
        let mut rows = match row.is_plain() {
            // This process is rank 0.
            _ if row.variant.has_ranks() => vec![row.with_outcome(cell.run())],
            true => state.rivalry.measure(link, &cell, subject, row),
            false => vec![row.with_outcome(link.ask(&cell))],
        };
        let remarks = [
            (
                link.drops.get() > drops && rows[0].is_ok(),
                "the connection dropped, and the cell was run again",
            ),
            (
                rows[0].origin.emulated && rows[0].origin.gpu.is_none(),
                "emulated: the speed is no board's",
            ),
        ];
        rows[0]
            .figures
            .warnings
            .extend(remarks.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()));
        for row in rows.iter_mut().filter(|row| row.origin.export.is_none()) {
            (row.figures.limit_tok_s, row.figures.limited_by) = limit.unzip();
        }
        Ok(rows)
    }

    fn gpu_ceilings(&self, link: &Link<'_>, row: &Row) -> Option<Ceilings> {
        let ceilings = link.ask(&MeasureGpu { device: row.variant.device() }).ok()?;
        let limit = (!ceilings.adapter.emulated).then(|| (&ceilings).into());
        self.store.put_gpu(BoardGpu { board: row.board.clone(), ceilings });
        limit
    }

    /// A failure is left for the cell to report. Each thread count is `probed` only once.
    fn ceilings(
        &self,
        link: &Link<'_>,
        row: &Row,
        probed: &mut HashSet<usize>,
    ) -> Option<Ceilings> {
        let measure = || {
            probed.insert(row.threads).then_some(())?;
            link.ask(&MeasureCeilings { threads: row.threads }).ok()
        };
        (!row.origin.emulated).then(|| self.store.ceilings(&row.board, row.threads, measure))?
    }
}

fn deliver(link: &Link<'_>, planned: &PlannedCell<'_>, subject: &Subject) -> Result<()> {
    match planned.target.board.ssh {
        Some(_) => link.deliver(subject.parcel()?, &subject.located.title()),
        None => Ok(()),
    }
}
