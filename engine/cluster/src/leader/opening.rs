//! Opens an engine on every rank: the same model, a division of it, and a shard each.

use std::ops::Range;

use itertools::Itertools;
use tokscope_engine::internal::{Held, Seat, Spread};
use tokscope_engine::{EngineOptions, Error, Model, Result};

use super::steps::SharedEngine;
use super::{Leader, State};
use crate::layout::Layout;
use crate::link::lock;
use crate::protocol::{Assignment, Description, Opened, Order, Setup};
use crate::shard::Division;
use crate::stages::{self, Capacity, weight_bytes};

const MIB: f64 = (1 << 20) as f64;
/// A shorter probe says more about the timer than about the rank.
const SHORTEST_PROBE_SECONDS: f64 = 2e-4;
/// More than this share of a rank's weights on every rank is worth a warning.
const NOTABLE_SHARE: f64 = 0.25;

/// The layout's `stage_layers` are filled in.
pub(super) fn open(
    leader: &Leader,
    model: &Model,
    options: &EngineOptions,
    layout: &mut Layout,
    assignment: Option<Assignment>,
) -> Result<SharedEngine> {
    let (grid, ranks) = (layout.grid(), 0..layout.ranks());
    assert!(ranks.end <= leader.ranks(), "the job has too few ranks for {layout:?}");
    let division = Division::new(model.graph(), grid.tensor)?;
    stages::check(model.config().layers, grid.stages, &layout.stage_layers)?;

    let mut state = lock(&leader.state);
    let setup =
        Setup { grid, exact: options.exact, kv_type: options.kv_type.to_string(), assignment };
    state.rank.given = Some((model.clone(), options.clone()));
    let described: Vec<Description> =
        state.ask(ranks.clone(), |_| Order::Describe(setup.clone()))?;
    check_ranks(&described, layout)?;
    let mut warnings = Vec::from_iter(undivided(model, &division).filter(|_| grid.tensor > 1));
    if layout.stage_layers.is_empty() {
        layout.stage_layers = divide_layers(&mut state, model, layout, &described, &mut warnings)?;
    }
    let layers_of = |rank: usize| {
        let first = layout.stage_layers[..grid.stage_of(rank)].iter().sum();
        first..first + layout.stage_layers[grid.stage_of(rank)]
    };

    let engine = state.next_number();
    let opened = state.ask::<Opened>(ranks.clone(), |rank| {
        let layers = layers_of(rank);
        Order::Open { engine, layers: [layers.start, layers.end] }
    });
    let opened = opened.inspect_err(|_| drop(state.tell(ranks, &Order::Close { engine })))?;
    let mut seats = vec![Vec::new(); model.graph().nodes().len()];
    for rank in grid.ranks_of_worker(0) {
        for &(index, device) in &opened[rank].devices {
            let held = division.held(&model.graph().nodes()[index])[grid.position_of(rank)].clone();
            seats[index].push(Seat { rank, held, device, has_int16: opened[rank].has_int16 });
        }
    }
    for (rank, opened) in opened.iter().enumerate() {
        warnings.extend(opened.warnings.iter().map(|warning| format!("rank {rank}: {warning}")));
    }
    let is_mixed = |stage: &[Opened]| !stage.iter().map(|it| &it.arithmetic).all_equal();
    if model.config().experts.is_some() && opened.chunks(grid.tensor).any(is_mixed) {
        let warning = "the ranks of a stage have different kernels or devices, so at a near tie \
                       they may choose different experts for a token; a pipeline has no such risk";
        warnings.push(warning.into());
    }
    let describe = |rank| describe(rank, layout, layers_of(rank), &described[rank], &opened[rank]);
    let spread = Spread {
        workers: layout.workers(),
        seats,
        prefill_chunk: opened.iter().map(|it| it.prefill_chunk).min().expect("there is a rank"),
        cache_room: cache_room(&described, &opened),
        adapter: opened.iter().filter_map(|it| it.adapter.clone()).max_by_key(|it| it.emulated),
        description: (0..layout.ranks()).map(describe).collect(),
        warnings,
    };
    Ok(SharedEngine::new(leader.clone(), engine, model.clone(), layout, division, spread))
}

fn check_ranks(described: &[Description], layout: &Layout) -> Result<()> {
    let first = &described[0];
    for (rank, Description { host, model_file, model_id, has_gpu, .. }) in
        described.iter().enumerate()
    {
        if *model_id != first.model_id {
            return Err(Error::Argument(format!(
                "rank {rank} (on {host}) has another model than rank 0: its {model_file} differs \
                 from {} in weights, settings or adapter; give every rank a copy of the same files",
                first.model_file
            )));
        }
        if *has_gpu && layout.worker_count() > 1 {
            return Err(Error::Argument(format!(
                "rank {rank} has a GPU, whose caches cannot move between workers; use the CPU, or one worker"
            )));
        }
    }
    Ok(())
}

fn share_of_host(own: &Description, all: &[Description]) -> Option<u64> {
    let sharers = all.iter().filter(|other| other.host == own.host).count() as u64;
    own.host_bytes.map(|bytes| bytes / sharers)
}

/// A rank has what the user allows beside its weights, or else half of what is free beside them.
fn cache_room(described: &[Description], opened: &[Opened]) -> Option<usize> {
    let keepers = described.iter().zip(opened).filter(|(_, opened)| opened.cache_share > 0.0);
    let rooms = keepers.filter_map(|(own, opened)| {
        let left = |bytes: u64| bytes.saturating_sub(opened.weight_bytes as u64);
        let of_host = share_of_host(own, described).map(|bytes| left(bytes) / 2);
        Some((own.own_bytes.map(left).or(of_host)? as f64 / opened.cache_share) as usize)
    });
    rooms.min()
}

/// A warning if much of the model is computed by every rank of a stage.
fn undivided(model: &Model, division: &Division) -> Option<String> {
    let nodes = || model.graph().nodes().iter().filter(|node| weight_bytes(node) > 0);
    let whole = || nodes().filter(|node| division.held(node)[0] == Held::Whole);
    let share = whole().map(weight_bytes).sum::<usize>() as f64
        / nodes().map(weight_bytes).sum::<usize>() as f64;
    (share > NOTABLE_SHARE).then(|| {
        format!(
            "{:.0}% of the weights are not divided, so every rank of a stage holds and computes \
             them ({}); a pipeline divides them",
            100.0 * share,
            whole().map(|node| node.role()).unique().join(", ")
        )
    })
}

/// Every worker gets the same division, so a stage is as small and as slow as its worst rank.
fn divide_layers(
    state: &mut State,
    model: &Model,
    layout: &Layout,
    described: &[Description],
    warnings: &mut Vec<String>,
) -> Result<Vec<usize>> {
    let (grid, layers) = (layout.grid(), model.config().layers);
    if grid.stages == 1 {
        return Ok(vec![layers]);
    }
    let costs = stages::layer_costs(model.graph(), layers);
    // The heaviest, but the first and the last have more than a layer.
    let inner = (1..layers - 1).max_by(|&a, &b| costs[a].work.total_cmp(&costs[b].work));
    let probed = inner.map_or([0, 1], |layer| [layer, layer + 1]);
    let mut capacities = vec![Capacity { bytes: f64::INFINITY, speed: f64::INFINITY }; grid.stages];
    // One at a time, since ranks may share cores.
    for (rank, own) in described.iter().enumerate() {
        let seconds = state.ask::<f64>(rank..rank + 1, |_| Order::Probe { layers: probed })?[0];
        let bytes = own.own_bytes.or(share_of_host(own, described));
        let bytes = bytes.map_or(f64::INFINITY, |bytes| (bytes.max(1) * grid.tensor as u64) as f64);
        let stage = &mut capacities[grid.stage_of(rank)];
        stage.bytes = stage.bytes.min(bytes);
        stage.speed = stage.speed.min(seconds.max(SHORTEST_PROBE_SECONDS).recip());
    }
    let (counts, excess) = stages::divide(&costs, &capacities);
    if excess > 1.0 {
        warnings.push(format!(
            "the weights and a cache need {excess:.2} times the memory that the ranks have, so \
             some will read from disk; add ranks, or quantize further"
        ));
    }
    Ok(counts)
}

fn describe(
    rank: usize,
    layout: &Layout,
    layers: Range<usize>,
    described: &Description,
    opened: &Opened,
) -> String {
    let grid = layout.grid();
    let pool = match grid.worker_of(rank) {
        _ if layout.worker_count() == 1 => String::new(),
        worker if worker < layout.decode_workers => format!("decode worker {worker}, "),
        worker => format!("prefill worker {}, ", worker - layout.decode_workers),
    };
    let part = match grid.tensor {
        1 => String::new(),
        count => format!("part {} of {count} of ", grid.position_of(rank) + 1),
    };
    let layers = match layers.len() {
        1 => format!("layer {}", layers.start),
        _ => format!("layers {} to {}", layers.start, layers.end - 1),
    };
    let threads = match opened.threads {
        _ if opened.adapter.is_some() => String::new(),
        1 => ", 1 thread".into(),
        count => format!(", {count} threads"),
    };
    format!(
        "rank {rank} on {}: {pool}{part}{layers}, {:.1} MiB ({}{threads})",
        described.host,
        opened.weight_bytes as f64 / MIB,
        opened.arithmetic
    )
}
