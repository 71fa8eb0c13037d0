//! One board's peers: which can do a cell, and the rows that a contest with them gives.

use std::collections::HashSet;

use super::cell::Cell;
use super::contest::{self, Contest, Turn};
use super::measurement::Measurement;
use super::peer::abilities::{Abilities, AskAbilities};
use super::peer::divergence::{Scored, Scorer};
use super::peer::entrant::Entrant;
use super::peer::sample::PeerSample;
use super::peer::{self, Peer, Setting};
use super::results::{IK, OURS, PEER, Row};
use super::subject::Subject;
use super::sweep::Target;
use super::variant::Variant;
use crate::board::Link;
use crate::console;

pub struct Rivalry<'a> {
    target: &'a Target,
    /// For each peer, once a cell has needed them.
    abilities: Vec<Abilities>,
    /// Each peer's name with the flags of an export that is known to be there.
    exported: HashSet<(&'a str, Vec<String>)>,
    warned: HashSet<String>,
    /// `None` if their KL divergences are not wanted, or would have to be measured on a board.
    scorer: Option<Scorer>,
}

impl<'a> Rivalry<'a> {
    pub fn new(target: &'a Target, divergence: bool) -> Self {
        let scorer = (divergence && target.board.ssh.is_none()).then(Scorer::default);
        Self {
            target,
            abilities: Vec::new(),
            exported: HashSet::new(),
            warned: HashSet::new(),
            scorer,
        }
    }

    /// Our row, and then one for each peer that can do the cell's work.
    pub fn measure(
        &mut self,
        link: &Link<'_>,
        cell: &Cell,
        subject: &Subject,
        row: Row,
    ) -> Vec<Row> {
        let (peers, lacks) = self.entrants(link, cell, subject);
        for lack in lacks.iter().filter(|&lack| self.warned.insert(lack.clone())) {
            console::warn(format_args!("{lack}, so it is left out of such cells"));
        }
        let mut ready = Vec::new();
        let mut failed = Vec::new();
        for (peer, entrant) in peers {
            match self.export(peer, &entrant, subject) {
                Ok(()) => ready.push((peer, entrant)),
                Err(cause) => {
                    failed.push(peer_row(&row, peer, &entrant, &Setting::new(), Err(cause)))
                }
            }
        }
        let (ours, theirs) = if ready.is_empty() {
            (link.ask(cell), Vec::new())
        } else {
            let contest = take_turns(link, cell, &ready);
            (contest.ours, contest.theirs)
        };
        let mut ours = row.clone().with_outcome(ours);
        ours.figures.warnings.extend(lacks);
        let mut rows = Vec::new();
        for ((peer, entrant), (setting, outcome)) in ready.iter().zip(theirs) {
            let mut theirs = peer_row(&row, peer, entrant, &setting, outcome);
            theirs.figures.compare_with(&ours.figures);
            self.score(&mut theirs, entrant, &setting, subject);
            rows.push(theirs);
        }
        let first_name = self.target.peers.first().map(Peer::name);
        if let Some(first) = rows.first().filter(|row| Some(&*row.engine) == first_name) {
            ours.figures.take_ratio_of(&first.figures);
        }
        [ours].into_iter().chain(rows).chain(failed).collect()
    }

    /// The peers that can do the work, and why each other one cannot.
    fn entrants(
        &mut self,
        link: &Link<'_>,
        cell: &Cell,
        subject: &Subject,
    ) -> (Vec<(&'a Peer, Entrant)>, Vec<String>) {
        let Target { peers, board, .. } = self.target;
        if self.abilities.is_empty() {
            // A program that does not answer is left for its samples to report.
            let ask = |peer: &Peer| {
                let time_limit = board.deadlines.question();
                link.ask(&AskAbilities { program: peer.program.clone(), time_limit })
                    .unwrap_or_default()
            };
            self.abilities = peers.iter().map(ask).collect();
        }
        let mut entrants = Vec::new();
        let mut lacks = Vec::new();
        for (peer, abilities) in peers.iter().zip(&self.abilities) {
            let title =
                if peers.len() == 1 && peer.name() == PEER { "the peer" } else { peer.name() };
            match Entrant::new(peer, abilities, cell, subject, board.ssh.is_some()) {
                Ok(entrant) => entrants.push((peer, entrant)),
                Err(lack) => lacks.push(format!("{title} {lack:#}")),
            }
        }
        (entrants, lacks)
    }

    /// Before the turns, so that it counts towards no time limit.
    fn export(
        &mut self,
        peer: &'a Peer,
        entrant: &Entrant,
        subject: &Subject,
    ) -> anyhow::Result<()> {
        let key = (peer.name(), entrant.export_flags.clone());
        if !entrant.abilities.exports() || self.exported.contains(&key) {
            return Ok(());
        }
        console::note(console::printable(&format!(
            "{}: exporting its counterpart of {}, unless that is cached",
            peer.name(),
            subject.located.title()
        )));
        entrant.settings.iter().try_for_each(|setting| entrant.export(setting))?;
        console::note(console::printable(&format!("{}: the export is ready", peer.name())));
        self.exported.insert(key);
        Ok(())
    }

    fn score(&mut self, row: &mut Row, entrant: &Entrant, setting: &Setting, subject: &Subject) {
        let Some(scorer) = self.scorer.as_mut().filter(|_| row.is_ok()) else { return };
        let build = row.figures.build.as_deref();
        let scored = Scored { name: &row.engine, build, entrant, setting, threads: row.threads };
        match scorer.measure(subject, &scored) {
            Ok(found) => (row.origin.peer_kl_mean, row.origin.peer_kl_mean_error) = found.unzip(),
            Err(cause) => {
                row.figures.warnings.push(format!("its KL divergence is unknown: {cause:#}"))
            }
        }
    }
}

fn take_turns(link: &Link<'_>, cell: &Cell, entrants: &[(&Peer, Entrant)]) -> Contest {
    let settings = Vec::from_iter(entrants.iter().map(|(_, entrant)| &entrant.settings[..]));
    let bar = console::progress("", "taking turns, sample {pos} after {elapsed}: {msg}");
    contest::run(cell.method, &settings, &|Turn { peer, setting, method, is_first }| {
        let cell = Cell { method, check: is_first, ..cell.clone() };
        bar.set_message(console::printable(peer.map_or(OURS, |index| entrants[index].0.name())));
        bar.inc(1);
        match peer.map(|index| entrants[index].1.clone()) {
            None => link.ask(&cell),
            Some(entrant) => link.ask(&PeerSample { entrant, setting: setting.clone(), cell }),
        }
    })
}

/// `ours` is our row before it was measured.
fn peer_row(
    ours: &Row,
    peer: &Peer,
    entrant: &Entrant,
    setting: &Setting,
    outcome: anyhow::Result<Measurement>,
) -> Row {
    let kernels = peer::describe(setting);
    let mut row = Row { engine: peer.name().into(), kernels, exact: false, ..ours.clone() };
    row.origin.workload = None;
    if ours.exact || entrant.abilities.exports() {
        row.variant = Variant::default();
    }
    if entrant.abilities.exports() {
        // These describe our file, which it did not run.
        let origin = &mut row.origin;
        (origin.kl_mean, origin.kl_mean_error) = (None, None);
        (origin.weight_bytes, origin.kv_bytes_per_token) = (None, None);
        (origin.bits_per_byte, origin.bits_per_byte_error) = (None, None);
        (origin.passage_bits_per_byte, origin.model_file) = Default::default();
    }
    let mut row = row.with_outcome(outcome);
    if peer.name() == PEER && entrant.abilities.is_ik() {
        row.figures.warnings.push(format!("it looks like {IK}; name it, as in --peer {IK}=PATH"));
    }
    row
}
