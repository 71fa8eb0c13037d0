//! How long to wait when the hub is busy.

use std::time::{Duration, SystemTime};

use ureq::http::HeaderMap;

pub const STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];
pub const MOST_RETRIES: u32 = 5;
/// For one request, in all. The hub counts requests in windows of five minutes.
pub const LONGEST_WAIT: Duration = Duration::from_secs(360);
const FIRST_BACK_OFF: Duration = Duration::from_millis(500);

/// What the answer asks for, but no less than a back-off that doubles with each retry.
pub fn wait(headers: &HeaderMap, retries: u32) -> Duration {
    let asked = retry_after(headers).max(rate_limit_reset(headers));
    asked.unwrap_or_default().max(FIRST_BACK_OFF * (1 << retries))
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let seconds = text("retry-after")?.parse().ok();
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).or_else(|| {
        // By the server's clock: a board may have no battery for its own.
        date("retry-after")?.duration_since(date("date").unwrap_or_else(SystemTime::now)).ok()
    })
}

/// Every answer has `RateLimit: "api";r=REMAINING;t=SECONDS`. It counts once nothing remains.
fn rate_limit_reset(headers: &HeaderMap) -> Option<Duration> {
    let values = headers.get_all("ratelimit").iter().filter_map(|value| value.to_str().ok());
    let reset = |limit: &str| {
        let number = |key: &str| {
            let mut parameters = limit.split(';').filter_map(|it| it.split_once('='));
            parameters.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u64>().ok()
        };
        // The seconds are rounded down.
        (number("r")? == 0).then_some(Duration::from_secs(number("t")?.saturating_add(1)))
    };
    values.flat_map(|value| value.split(',')).filter_map(reset).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(pairs: &[(&'static str, &str)], retries: u32) -> f64 {
        let pairs =
            pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        wait(&pairs.collect(), retries).as_secs_f64()
    }

    #[test]
    fn the_wait_is_what_the_hub_asks_for_or_else_doubles() {
        assert_eq!([0, 1, 2, 3, 4].map(|retries| seconds(&[], retries)), [0.5, 1.0, 2.0, 4.0, 8.0]);
        let now = ("date", "Wed, 21 Oct 2015 07:28:00 GMT");
        for (header, expected) in [
            (("retry-after", "120"), 120.0),
            (("retry-after", "Wed, 21 Oct 2015 07:28:30 GMT"), 30.0),
            (("retry-after", "Wed, 21 Oct 2015 07:00:00 GMT"), 0.5),
            (("retry-after", "-1"), 0.5),
            (("retry-after", "soon"), 0.5),
            (("ratelimit", r#""api";r=0;t=55"#), 56.0),
            (("ratelimit", r#""api";r=9;t=200, "resolvers"; r=0; t=7"#), 8.0),
            (("ratelimit", r#""api";r=499;t=55"#), 0.5),
        ] {
            assert_eq!(seconds(&[now, header], 0), expected, "{header:?}");
        }
    }
}
