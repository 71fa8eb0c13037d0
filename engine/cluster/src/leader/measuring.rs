//! Where the ranks' time goes, and how fast their link is.

use std::time::Instant;

use tokscope_engine::Result;

use super::Leader;
use crate::layout::Layout;
use crate::link::{Tag, lock};
use crate::predict::LinkSpeed;
use crate::protocol::{Order, RankTimes, Tally};

const SHORT_ECHOES: usize = 21;
const LONG_ECHOES: usize = 5;
/// A prompt's batch of activations is about so many bytes.
const LONG_BYTES: usize = 1 << 20;

impl Leader {
    /// Times the ranks of a layout while `run` uses an engine on them.
    pub fn timed<T>(
        &self,
        layout: &Layout,
        run: impl FnOnce() -> T,
    ) -> Result<(T, Vec<RankTimes>)> {
        let mut latency = 0.0;
        for rank in 1..layout.tensor {
            latency = self.one_way_seconds(rank, 4, SHORT_ECHOES)?.max(latency);
        }
        let report = || lock(&self.state).ask::<Tally>(0..layout.ranks(), |_| Order::Report);
        report()?;
        let start = Instant::now();
        let outcome = run();
        let seconds = start.elapsed().as_secs_f64();
        let tallies = report()?;
        let times = tallies.iter().enumerate().map(|(rank, own)| {
            let stage = &tallies[rank - rank % layout.tensor..][..layout.tensor];
            let communicating = own.transferring + reducing_seconds(own, stage, latency);
            RankTimes {
                rank,
                computing_seconds: own.computing,
                communicating_seconds: communicating,
                waiting_seconds: (seconds - own.computing - communicating).max(0.0),
                peak_rss_bytes: own.peak_rss_bytes,
            }
        });
        Ok((outcome, times.collect()))
    }

    /// The worst latency and bandwidth between rank 0 and the other ranks of a layout.
    pub fn measure_link(&self, layout: &Layout) -> Result<LinkSpeed> {
        let mut worst = LinkSpeed { latency_seconds: 0.0, bytes_per_second: f64::MAX };
        for rank in 1..layout.ranks() {
            let latency = self.one_way_seconds(rank, 4, SHORT_ECHOES)?;
            let long = self.one_way_seconds(rank, LONG_BYTES, LONG_ECHOES)?;
            worst.latency_seconds = worst.latency_seconds.max(latency);
            let bandwidth = LONG_BYTES as f64 / (long - latency).max(long / 2.0);
            worst.bytes_per_second = worst.bytes_per_second.min(bandwidth);
        }
        Ok(worst)
    }

    /// Half the median time there and back.
    fn one_way_seconds(&self, rank: usize, bytes: usize, count: usize) -> Result<f64> {
        let mut state = lock(&self.state);
        state.tell(rank..rank + 1, &Order::Echo { count })?;
        let (mut message, mut times) = (vec![0u32; bytes / 4], Vec::new());
        for _ in 0..count {
            let start = Instant::now();
            self.link.send(rank, Tag::Echo, message)?;
            message = self.link.receive(rank, Tag::Echo)?;
            times.push(start.elapsed());
        }
        times.sort();
        Ok(times[count / 2].as_secs_f64() / 2.0)
    }
}

/// How much of a rank's time in reductions was not spent waiting for a slower rank.
fn reducing_seconds(own: &Tally, stage: &[Tally], latency: f64) -> f64 {
    let each = own.reductions.iter().enumerate().map(|(index, &seconds)| {
        // The last rank to arrive waits for nobody. It may find the others' rows there already,
        // while its own have yet to cross the link.
        let all = stage.iter().filter_map(|it| it.reductions.get(index));
        let shortest = all.copied().fold(seconds, f32::min);
        f64::from(shortest).max(latency).min(seconds.into())
    });
    each.sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_is_communicating_even_when_the_last_rank_does_not_feel_it() {
        let stage = [[2.0, 0.0, 7.0], [0.0, 2.0, 3.0]]
            .map(|it| Tally { reductions: it.into(), ..Tally::default() });
        for own in &stage {
            assert_eq!(reducing_seconds(own, &stage, 0.0), 3.0);
            assert_eq!(reducing_seconds(own, &stage, 1.0), 4.0);
        }
    }
}
