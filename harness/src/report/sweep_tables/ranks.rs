//! The tables for several ranks: where their time goes, larger clusters, and the sizes of pools.

use super::cells::{CELL, cell, memory, speed};
use super::{Section, section, table};
use crate::bench::configurations::types;
use crate::bench::ranks::ClusterFigures;
use crate::bench::results::{OURS, Phase, Row};
use crate::table::figure;

/// The most workers in a suggested ratio.
const MOST_WORKERS: usize = 8;

fn on_ranks<'a>(rows: &[&'a Row]) -> impl Iterator<Item = (&'a Row, &'a ClusterFigures)> {
    rows.iter().filter_map(|&row| row.speed().and(Some((row, row.figures.cluster.as_deref()?))))
}

pub(super) fn times(rows: &[&Row]) -> Section {
    let figures = ["at once", "rank", "computing", "communicating", "waiting", "peak memory"];
    let mut table = table(CELL.into_iter().chain(figures));
    for (row, cluster) in on_ranks(rows) {
        for it in &cluster.ranks {
            let times = [it.computing_seconds, it.communicating_seconds, it.waiting_seconds];
            let shares =
                times.map(|time| format!("{:.1}%", 100.0 * time / times.iter().sum::<f64>()));
            let at_once = row.concurrency.map(|count| count.to_string()).unwrap_or_default();
            let peak = memory(it.peak_rss_bytes.map(|bytes| bytes as usize));
            table.push(
                cell(row)
                    .into_iter()
                    .chain([at_once, it.rank.to_string()])
                    .chain(shares)
                    .chain([peak]),
            );
        }
    }
    let note = "Shares of the samples' time. Of a reduction, communicating is as long as the last rank \
                to arrive spent in it, or the link's latency if that is longer. The rest is waiting.";
    section("Each rank's time", note, table)
}

pub(super) fn predictions(rows: &[&Row]) -> Section {
    let figures =
        ["measured tok/s", "latency, µs", "MB/s", "stages", "tensor ranks", "predicted tok/s"];
    let mut table = table(CELL.into_iter().chain(figures));
    for (row, ClusterFigures { link, predicted, .. }) in on_ranks(rows) {
        for it in predicted {
            table.push(cell(row).into_iter().chain([
                speed(row),
                figure(1e6 * link.latency_seconds),
                figure(link.bytes_per_second / 1e6),
                it.pipeline_parallel.to_string(),
                it.tensor_parallel.to_string(),
                figure(it.predicted_tok_s),
            ]));
        }
    }
    let note = "The last column is predicted, not measured: from the ranks' computing time and the \
                link's measured latency and bandwidth, for ranks that each have such cores, memory \
                and link to themselves. A cell's first line is its own layout, and shows the error.";
    section("Larger clusters (predicted)", note, table)
}

/// The smallest pools whose slower side is within a tenth of the best throughput for a worker.
fn pool_sizes(prefill_seconds: f64, decode_seconds: f64) -> (usize, usize) {
    let all = || (2..=MOST_WORKERS).flat_map(|total| (1..total).map(move |it| (it, total - it)));
    let per_worker = |&(prefill, decode): &(usize, usize)| {
        let requests = (prefill as f64 / prefill_seconds).min(decode as f64 / decode_seconds);
        requests / (prefill + decode) as f64
    };
    let best = all().map(|it| per_worker(&it)).fold(0.0, f64::max);
    all().find(|it| per_worker(it) >= 0.9 * best).unwrap_or((1, 1))
}

pub(super) fn pools(rows: &[&Row]) -> Section {
    let names = ["board", "model", "quant", "threads", "prompt", "output", "at once"];
    let mut table =
        table(names.into_iter().chain(["prefill, s", "decode, s", "prefill : decode workers"]));
    let ours = || rows.iter().filter(|row| row.engine == OURS && row.speed().is_some());
    let prefills = Vec::from_iter(ours().filter(|it| it.phase == Phase::Prefill && it.depth == 0));
    for load in ours() {
        let Some((at_once, gap)) = load.concurrency.zip(load.figures.token_seconds_p50) else {
            continue;
        };
        let setting =
            |it: &Row| (it.board.clone(), it.model.clone(), types(it), it.threads, it.exact);
        let prefill =
            prefills.iter().find(|it| it.tokens == load.depth && setting(it) == setting(load));
        let Some(prefill_speed) = prefill.and_then(|row| row.speed()) else { continue };
        let seconds =
            [load.depth as f64 / prefill_speed, load.tokens as f64 * gap / at_once as f64];
        let (prefill, decode) = pool_sizes(seconds[0], seconds[1]);
        let names = [load.board.clone(), load.model.clone(), types(load)];
        let counts = [load.threads, load.depth, load.tokens, at_once].map(|it| it.to_string());
        let ratio = format!("{prefill} : {decode}");
        table.push(names.into_iter().chain(counts).chain(seconds.map(figure)).chain([ratio]));
    }
    let note = "The time that one request takes of a worker in each pool of a server, and the sizes of \
                pools, up to 8 workers in all, that keep both busy. Decode is from the median gap \
                between tokens, with so many requests on a worker.";
    section("Suggested pools", note, table)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_pool_with_more_work_gets_more_workers() {
        // In the last, 4 of 5 workers decode, which is within a tenth of the best, 7 of 8.
        for (seconds, sizes) in [([1.0, 1.0], (1, 1)), ([3.0, 1.0], (3, 1)), ([1.0, 99.0], (1, 4))]
        {
            assert_eq!(super::pool_sizes(seconds[0], seconds[1]), sizes);
        }
    }
}
