//! Runs one board's cells. Whatever goes wrong there becomes a row.

use anyhow::{Result, anyhow};
use tokscope_engine::measure::Ceilings;

use super::cell::{Cell, Method};
use super::figures::Figures;
use super::results::{OURS, Origin, PEER, Row, Variant};
use super::speculation::Guessing;
use super::store::Store;
use super::subject::Subject;
use super::{Task, Work, contest, draft_title, limit, peer, subject_of};
use crate::board::Link;
use crate::board::machine::Machine;
use crate::models::draft::LOOKUP;
use crate::worker::Request;
use crate::{console, models};

pub(super) struct Runner<'a> {
    pub store: &'a Store,
    pub subjects: &'a [Subject],
    pub method: Method,
    pub total: usize,
}

impl Runner<'_> {
    /// Fails only if the results cannot be saved.
    pub fn run_board(&self, tasks: &[Task<'_>]) -> Result<()> {
        let target = tasks[0].target;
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
        for tasks in tasks.chunk_by(|a, b| a.spec == b.spec) {
            let (subject, mut delivered) = (tasks[0].subject(self.subjects), None);
            for task in tasks {
                let id = task.id(self.subjects, self.method);
                if self.store.has(&id) {
                    continue;
                }
                let row = self.blank_row(
                    task,
                    subject,
                    &id,
                    connection.as_ref().ok().map(|(_, machine)| machine),
                );
                let ready = connection.as_ref().and_then(|(link, _)| {
                    delivered
                        .get_or_insert_with(|| deliver(link, task, subject))
                        .as_ref()
                        .map(|()| link)
                });
                let rows = match ready {
                    Ok(link) => self.measure(link, task, subject, row)?,
                    Err(cause) => vec![row.with_outcome(Err(anyhow!("{cause:#}")))],
                };
                let done = self.store.put(&id, &rows)?;
                rows.iter().for_each(|row| console::note(row.progress(done, self.total)));
            }
        }
        Ok(())
    }

    fn blank_row(
        &self,
        task: &Task<'_>,
        subject: &Subject,
        id: &str,
        machine: Option<&Machine>,
    ) -> Row {
        let (kl_mean, kl_mean_error) = subject.divergences.get(&task.kv_type).copied().unzip();
        let Work { phase, tokens, depth, concurrency, guessing } = task.work;
        let kernels = task.target.kernels.as_ref().or(machine.map(|machine| &machine.kernels));
        Row {
            engine: OURS.into(),
            board: task.target.board.name.clone(),
            model: subject.located.name.clone(),
            quant: subject.quant.clone(),
            kernels: kernels.map(|name| name.to_lowercase()).unwrap_or_default(),
            exact: self.method.exact,
            threads: task.threads.or(machine.map(|machine| machine.cores)).unwrap_or(0),
            phase,
            tokens,
            depth,
            concurrency,
            variant: Variant {
                kv_type: Some(task.kv_type.to_string()),
                draft: guessing.map(|(draft, _)| draft_title(draft, self.subjects)),
                text: guessing.map(|(_, text)| text.name.clone()),
            },
            status: String::new(),
            figures: Figures::default(),
            origin: Origin {
                machine: machine.map(|machine| machine.description.clone()),
                memory_bytes: machine.and_then(|machine| machine.memory_bytes),
                emulated: machine.map_or(task.target.emulated, |machine| machine.emulated),
                commit: machine.and_then(|machine| machine.commit.clone()),
                binary_hash: machine.map(|machine| machine.binary_hash.clone()),
                model_hash: Some(subject.hash.clone()),
                parameters: Some(models::parameters(&subject.located.model)),
                kv_bytes_per_token: Some(
                    subject.located.model.config().kv_bytes_per_token(task.kv_type),
                ),
                kl_mean,
                kl_mean_error,
                cell_id: Some(id.into()),
            },
        }
    }

    /// Our row, and the peer's if there is one.
    fn measure(
        &self,
        link: &Link<'_>,
        task: &Task<'_>,
        subject: &Subject,
        row: Row,
    ) -> Result<Vec<Row>> {
        let (located, is_remote) = (&subject.located, task.target.board.ssh.is_some());
        let path_of = |it: &Subject| {
            anyhow::Ok(if is_remote {
                it.parcel()?.entry.clone()
            } else {
                it.located.argument().into()
            })
        };
        let draft = match task.draft_model().map(|spec| subject_of(spec, self.subjects)) {
            None => LOOKUP.into(),
            Some(draft) => match deliver(link, task, draft) {
                Ok(()) => path_of(draft)?.to_string_lossy().into_owned(),
                Err(cause) => return Ok(vec![row.with_outcome(Err(cause))]),
            },
        };
        let Row { threads, phase, tokens, depth, concurrency, .. } = row;
        let cell = Cell {
            model: path_of(subject)?,
            kv_type: task.kv_type,
            guessing: task.work.guessing.map(|(_, text)| Guessing { draft, text: text.clone() }),
            kernels: row.kernels.clone(),
            threads,
            phase,
            tokens,
            depth,
            concurrency,
            method: self.method,
            check: true,
        };
        let peer =
            task.target.peer.as_ref().filter(|_| row.is_plain() && peer::has_cache(task.kv_type));
        let ceilings = row.is_plain().then(|| self.ceilings(link, &row)).flatten();
        let limit = ceilings.map(|ceilings| limit::of(&located.model, &cell, &ceilings));
        let drops = link.drops.get();
        let mut rows = match peer.filter(|_| located.model.folder().is_none()) {
            Some(peer) => {
                let file = if is_remote { cell.model.clone() } else { located.path_on_disk()? };
                let contest = contest::run(link, &cell, peer, &file);
                let kernels = format!("-fa {}", u8::from(contest.flash_attention));
                let variant = if row.exact { Variant::default() } else { row.variant.clone() };
                let theirs =
                    Row { engine: PEER.into(), kernels, exact: false, variant, ..row.clone() }
                        .with_outcome(contest.theirs);
                let mut ours = row.with_outcome(contest.ours);
                ours.figures.compare_with(&theirs.figures);
                vec![ours, theirs]
            }
            None => vec![row.with_outcome(link.ask(&Request::Measure(cell)))],
        };
        let remarks = [
            (peer.is_some() && rows.len() == 1, "the peer reads only GGUF; add -q F16 to compare"),
            (
                link.drops.get() > drops && rows[0].is_ok(),
                "the connection dropped, and the cell was run again",
            ),
            (rows[0].origin.emulated, "emulated: the speed is no board's"),
        ];
        rows[0]
            .figures
            .warnings
            .extend(remarks.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text.into()));
        for row in &mut rows {
            (row.figures.limit_tok_s, row.figures.limited_by) = limit.unzip();
        }
        Ok(rows)
    }

    /// A failure here is left for the cell to report.
    fn ceilings(&self, link: &Link<'_>, row: &Row) -> Option<Ceilings> {
        let measure = || link.ask(&Request::Ceilings { threads: row.threads }).ok();
        (!row.origin.emulated).then(|| self.store.ceilings(&row.board, row.threads, measure))?
    }
}

fn deliver(link: &Link<'_>, task: &Task<'_>, subject: &Subject) -> Result<()> {
    match task.target.board.ssh {
        Some(_) => link.deliver(subject.parcel()?, &subject.located.title()),
        None => Ok(()),
    }
}
