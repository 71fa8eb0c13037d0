//! What every rank does on rank 0's orders.

mod pass;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use serde_json::{Value, json};
use tokscope_engine::internal::{Batch, Serving};
use tokscope_engine::{Device, Engine, EngineOptions, Error, Feed, Logits, Model, Result};

use crate::link::{Link, Tag};
use crate::protocol::{Assignment, Description, Opened, Order, Setup, Tally, version};
use crate::shard::{Division, Shard};
use crate::stages::weight_bytes;
use pass::Part;

/// Enough for a prompt's kernels, and quick on a small board.
const PROBE_TOKENS: usize = 32;
const PROBE_RUNS: usize = 5;

type OpenModel = Box<dyn Fn(Option<&str>) -> Result<(Model, EngineOptions)> + Send>;

/// What a rank brings to the job.
pub struct Machine {
    /// Opens this rank's own model and gives its own options, or else the model of this name. Rank 0
    /// is given both with each engine, and is not asked.
    pub open_model: OpenModel,
    /// The most memory for its layers.
    pub own_bytes: Option<u64>,
    /// The memory that is free on its host.
    pub host_bytes: fn() -> Option<u64>,
    /// This process's peak of resident memory.
    pub peak_rss_bytes: fn() -> Option<u64>,
    /// Has that peak start anew.
    pub reset_peak_rss: fn(),
}

pub(crate) struct Rank {
    pub link: Arc<Link>,
    machine: Machine,
    /// Rank 0's model and options, for the next description.
    pub given: Option<(Model, EngineOptions)>,
    described: Option<Described>,
    parts: HashMap<u64, Part>,
    /// Kept from the first report on.
    tally: Option<Tally>,
}

struct Described {
    setup: Setup,
    model: Model,
    options: EngineOptions,
}

/// A rank other than 0.
pub struct Follower(pub(crate) Rank);

impl Follower {
    /// Does what rank 0 orders until that ends the job. After an error, the alarm is on its way.
    pub fn follow(mut self) -> Result<()> {
        let link = Arc::clone(&self.0.link);
        let mut obey_all = || {
            link.send_json(0..1, Tag::Hello, &version())?;
            loop {
                match link.receive_json(0, Tag::Order)? {
                    Order::End => return Ok(()),
                    order => self.0.obey(&order)?,
                }
            }
        };
        obey_all()
            .map_err(|error: Error| link.fail(format_args!("rank {}: {error}", link.rank())))?;
        link.close()
    }
}

impl Rank {
    pub fn new(link: Arc<Link>, machine: Machine) -> Self {
        Self { link, machine, given: None, described: None, parts: HashMap::new(), tally: None }
    }

    /// An error ends the job.
    pub fn obey(&mut self, order: &Order) -> Result<()> {
        let link = Arc::clone(&self.link);
        match *order {
            Order::Step { engine, ref batches, ref shown } => {
                let mut show = |_, rows: &mut [f32]| {
                    link.send(0, Tag::Tap, rows.to_vec())?;
                    let replacement = link.receive(0, Tag::Tap)?;
                    rows[..replacement.len()].copy_from_slice(&replacement);
                    Ok(())
                };
                match self.step(engine, batches, shown, &mut show)? {
                    Some(logits) => link.send(0, Tag::Logits, logits),
                    None => Ok(()),
                }
            }
            Order::Send { engine, to, ref what } => self.part(engine).send(&link, to, what),
            Order::Receive { engine, from, what } => {
                self.part(engine).expect(from, what);
                Ok(())
            }
            Order::Free { engine, ref caches } => self.part(engine).free(&link, caches),
            Order::Close { engine } => {
                self.parts.remove(&engine).map_or(Ok(()), |mut part| part.receive_all(&link))
            }
            Order::Echo { count } => (0..count)
                .try_for_each(|_| link.send(0, Tag::Echo, link.receive::<u32>(0, Tag::Echo)?)),
            _ => link.send_json(0..1, Tag::Reply, &self.answer(order)),
        }
    }

    /// An error is for the user, and the job can go on.
    pub fn answer(&mut self, order: &Order) -> std::result::Result<Value, String> {
        let answer = match *order {
            Order::Describe(ref setup) => self.describe(setup).map(|it| json!(it)),
            Order::Probe { layers } => self.probe(layers).map(Value::from),
            Order::Open { engine, layers } => self.open(engine, layers).map(|it| json!(it)),
            Order::Report => Ok(json!(self.report())),
            _ => unreachable!("no other order has a reply"),
        };
        answer.map_err(|error| error.to_string())
    }

    fn part(&mut self, engine: u64) -> &mut Part {
        self.parts.get_mut(&engine).expect("rank 0 has opened it")
    }

    /// The last stage returns its logits.
    pub fn step(
        &mut self,
        engine: u64,
        batches: &[Batch],
        shown: &[usize],
        show: pass::Show<'_>,
    ) -> Result<Option<Vec<f32>>> {
        let part = self.parts.get_mut(&engine).expect("rank 0 has opened it");
        part.step(&self.link, batches, (shown, show), self.tally.as_mut())
    }

    fn describe(&mut self, setup: &Setup) -> Result<Description> {
        let assigned = setup.assignment.as_ref();
        let (model, mut options) = match self.given.take() {
            Some(given) => given,
            None => (self.machine.open_model)(assigned.map(|it| it.model.as_str()))?,
        };
        (options.exact, options.kv_type, options.cluster) =
            (setup.exact, setup.kv_type.parse()?, None);
        if let Some(Assignment { threads, kernels, device, .. }) = assigned {
            (options.threads, options.device) = (*threads, *device);
            options.kernels = kernels.as_deref().map_or(Ok(options.kernels), str::parse)?;
        }
        let description = Description {
            host: self.link.host(),
            model_file: model.files().next().unwrap_or("".as_ref()).display().to_string(),
            model_id: model.content_id(options.cache_dir.as_deref()),
            own_bytes: self.machine.own_bytes.or(options.gpu_memory.map(|bytes| bytes as u64)),
            host_bytes: (self.machine.host_bytes)(),
            has_gpu: options.device != Device::Cpu,
        };
        self.described = Some(Described { setup: setup.clone(), model, options });
        Ok(description)
    }

    fn shard(&self, [first, end]: [usize; 2]) -> Result<(Shard, Engine)> {
        let Described { setup, model, options } = self.described.as_ref().expect("that is first");
        let division = Division::new(model.graph(), setup.grid.tensor)?;
        let position = setup.grid.position_of(self.link.rank());
        let shard = Shard::new(model, &division, first..end, position);
        let engine = Engine::new(&shard.model, options)?;
        Ok((shard, engine))
    }

    /// The time does not depend on the values, so the shard's inputs are left as they are. Without
    /// logits, its last layer would end at its keys.
    fn probe(&self, layers: [usize; 2]) -> Result<f64> {
        let (_, mut engine) = self.shard(layers)?;
        let mut best = f64::INFINITY;
        for _ in 0..PROBE_RUNS {
            let tokens = &[0; PROBE_TOKENS][..PROBE_TOKENS.min(engine.new_cache().limit())];
            let (mut cache, start) = (engine.new_cache(), Instant::now());
            engine.step(&mut [Feed::new(&mut cache, tokens).logits(Logits::All)])?;
            best = best.min(start.elapsed().as_secs_f64());
        }
        Ok(best)
    }

    fn open(&mut self, id: u64, layers: [usize; 2]) -> Result<Opened> {
        let Setup { grid, assignment, .. } = &self.described.as_ref().expect("that is first").setup;
        let (grid, rank) = (*grid, self.link.rank());
        if assignment.is_some() {
            (self.machine.reset_peak_rss)();
        }
        // Before anything can fail, for the others wait.
        if grid.tensor > 1 {
            self.link.form_group(grid.ranks_of_stage(grid.worker_of(rank), grid.stage_of(rank)));
        }
        let (shard, engine) = self.shard(layers)?;
        let whole = self.described.take().expect("that is first").model;
        let nodes = shard.model.graph().nodes();
        let devices = nodes.iter().zip(&shard.duties);
        let devices =
            devices.filter_map(|(node, it)| Some((it.origin?.index(), engine.device_at(node))));
        let devices = devices.collect();
        let EngineOptions { kernels, threads, .. } = *engine.options();
        let arithmetic = engine.adapter().map_or(kernels.name().into(), ToString::to_string);
        let serving = Serving::new(engine);
        let opened = Opened {
            devices,
            arithmetic,
            threads,
            has_int16: serving.has_int16(),
            adapter: serving.engine().adapter().cloned(),
            prefill_chunk: serving.engine().prefill_chunk(),
            weight_bytes: nodes.iter().map(weight_bytes).sum(),
            cache_share: serving.cache_share(whole.config()),
            warnings: serving.engine().warnings().into(),
        };
        self.parts.insert(id, Part::new(serving, shard.duties, grid));
        Ok(opened)
    }

    fn report(&mut self) -> Tally {
        let transferred = self.link.transfer_seconds();
        let next = Tally { transferring: -transferred, ..Tally::default() };
        let mut tally = self.tally.replace(next).unwrap_or_default();
        tally.transferring += transferred;
        tally.peak_rss_bytes = (self.machine.peak_rss_bytes)();
        tally
    }
}
