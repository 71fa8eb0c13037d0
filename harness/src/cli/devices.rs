//! Lists the devices, or shows where a model's operations would run on one.

use anyhow::Result;
use itertools::Itertools;
use serde_json::json;
use tokscope_engine::{Adapter, Device, Engine, Kernels, Node};

use super::Outcome;
use super::options::{Compute, ModelChoice};
use crate::board::machine;
use crate::console;
use crate::table::Table;

#[derive(clap::Args)]
#[command(mut_arg(super::options::BARE_MODEL, |model| model.help("Load this model, and show where each of its operations runs")))]
#[command(mut_arg("device", |device| device.help("The device to load it on: cpu, gpu or gpu:N [default: gpu]")))]
pub struct Arguments {
    #[command(flatten)]
    model: ModelChoice,
    #[command(flatten)]
    compute: Compute,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { model, compute, json } = arguments;
    if !model.is_given() && !compute.place.is_given() {
        return list(*json).map(|()| Outcome::Passed);
    }
    let options = compute.options_by_default_on(Device::Gpu(None))?;
    let located = model.locate()?;
    let engine = Engine::new(&located.model, &options)?;
    engine.warnings().iter().for_each(console::warn);
    show_plan(&located.title(), &engine, *json).map(|()| Outcome::Passed)
}

fn list(as_json: bool) -> Result<()> {
    let (cpu, kernels) = (machine::describe(), Kernels::default().name());
    let adapters = Adapter::all().unwrap_or_default();
    if as_json {
        let cpu = json!({ "device": Device::Cpu, "name": cpu, "emulated": false });
        let all = [cpu].into_iter().chain(adapters.iter().map(|adapter| json!(adapter)));
        console::print_json(&json!({ "devices": all.collect_vec() }))?;
    } else {
        let mut table = Table::new(["device", "name", "through", "remarks"]);
        table.push([Device::Cpu.to_string(), cpu, format!("{kernels} kernels"), String::new()]);
        for it in &adapters {
            let remarks = [(it.emulated, "emulated"), (it.shares_memory, "shares memory")];
            let remarks = remarks.iter().filter(|(holds, _)| *holds).map(|it| it.1).join(", ");
            let through = format!("{}, {}", it.api, it.driver);
            table.push([it.device.to_string(), it.name.clone(), through, remarks]);
        }
        console::print_line(table.without_empty_columns().to_terminal())?;
    }
    Device::Gpu(None).adapter().err().into_iter().for_each(console::note);
    Ok(())
}

fn show_plan(title: &str, engine: &Engine, as_json: bool) -> Result<()> {
    let nodes = engine.model().graph().nodes();
    if as_json {
        let describe = |node: &Node| {
            json!({
                "hook": node.name,
                "kind": node.kind(),
                "device": engine.device_at(node),
                "reason": engine.why_on_cpu(node),
            })
        };
        return console::print_json(&json!({
            "model": title,
            "device": engine.options().device,
            "adapter": engine.adapter(),
            "gpu_bytes": engine.gpu_bytes(),
            "operations": nodes.iter().map(describe).collect_vec(),
        }));
    }
    let place = |node: &Node| (engine.device_at(node), engine.why_on_cpu(node));
    let mut table = Table::new(["device", "operations", "layers", "kinds", "why"]);
    for (device, reason) in nodes.iter().map(place).unique() {
        let own = nodes.iter().filter(|node| place(node) == (device, reason)).collect_vec();
        let layers = own.iter().filter_map(|node| node.layer).minmax().into_option();
        table.push([
            device.to_string(),
            own.len().to_string(),
            layers.map(|(first, last)| format!("{first} to {last}")).unwrap_or_default(),
            own.iter().map(|node| node.kind()).unique().join(", "),
            reason.unwrap_or_default().into(),
        ]);
    }
    let on = engine.adapter().map_or("the CPU".into(), |adapter| {
        format!("{adapter}, where its weights take {}", console::size(engine.gpu_bytes()))
    });
    let heading = console::printable(&format!("{title} on {on}"));
    console::print_line(format_args!(
        "{heading}\n\n{}",
        table.without_empty_columns().to_terminal()
    ))
}
