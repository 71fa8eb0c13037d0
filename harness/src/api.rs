//! A client for any OpenAI-compatible server.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use ureq::http::{Response, Uri};
use ureq::{Agent, Body, RequestBuilder};

use crate::board::timed_out;

/// Holds the key that `serve` requires, and that `bench --url` and `verify --url` send.
pub const KEY_VARIABLE: &str = "TOKSCOPE_API_KEY";
const LONGEST_ANSWER: u64 = 256 << 20;
/// A few dozen tokens with their log-probabilities take some kilobytes.
const LONGEST_WHOLE_ANSWER: u64 = 8 << 20;

pub fn key() -> Option<String> {
    std::env::var(KEY_VARIABLE).ok().filter(|key| !key.is_empty())
}

#[derive(Clone)]
pub struct Api {
    agent: Agent,
    /// Up to `/v1`, or whatever stands for it.
    base: String,
    pub is_chat: bool,
    key: Option<String>,
    /// For all requests since the clock was started.
    time_limit: Duration,
    started: Instant,
}

/// One answer.
pub struct Streamed {
    /// Seconds from the request to each chunk of output.
    pub arrivals: Vec<f64>,
    /// If the server counted them.
    pub tokens: Option<usize>,
    pub prompt_tokens: Option<usize>,
}

/// The status and the words of a refusal.
#[derive(Debug)]
pub struct Refused(pub u16, pub String);

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the server answered {}: {:.200}", self.0, self.1)?;
        match self.0 {
            401 | 403 => write!(f, "; put its key in {KEY_VARIABLE}"),
            _ => Ok(()),
        }
    }
}

impl std::error::Error for Refused {}

impl Api {
    /// `url` may end at the host, at `/v1`, or at either kind of completions.
    pub fn new(url: &str, key: Option<String>, time_limit: Duration) -> Result<Self> {
        ensure!(
            !url.contains(['@', '?']),
            "a URL with a password or a query would be stored in the results; put a key in {KEY_VARIABLE}"
        );
        let uri = url.parse::<Uri>().ok();
        let parts =
            uri.as_ref().and_then(|uri| Some((uri.scheme_str()?, uri.authority()?, uri.path())));
        let Some((scheme @ ("http" | "https"), host, path)) = parts else {
            bail!("found the URL {url:?}, expected one such as http://127.0.0.1:8080/v1");
        };
        ensure!(
            cfg!(feature = "hub") || scheme == "http",
            "this build has no HTTPS; use an http:// URL"
        );
        let path = path.trim_end_matches('/');
        let base = path.trim_end_matches("/chat/completions").trim_end_matches("/completions");
        let mut config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(Duration::from_secs(15)))
            // llama-server closes a connection after a stream, though it promised to keep it.
            .max_idle_connections(0);
        if ["localhost", "127.0.0.1", "[::1]"].contains(&host.host()) {
            config = config.proxy(None);
        }
        #[cfg(feature = "hub")]
        let config = config.tls_config(tokscope_hub::internal::system_certificates());
        Ok(Self {
            agent: config.build().into(),
            base: format!("{scheme}://{host}{}", if path.is_empty() { "/v1" } else { base }),
            is_chat: path.ends_with("/chat/completions"),
            key,
            time_limit,
            started: Instant::now(),
        })
    }

    pub fn restart_clock(&mut self) {
        self.started = Instant::now();
    }

    /// `complaint`, unless it was the time limit that ended the request.
    fn failure(&self, complaint: String) -> anyhow::Error {
        let in_time = self.started.elapsed() < self.time_limit;
        anyhow!(if in_time { complaint } else { timed_out(self.time_limit) })
    }

    /// Short, but different for each endpoint.
    pub fn name(&self) -> String {
        let place = self.base.split_once("://").map_or("", |(_, place)| place);
        format!("{}{}", place.trim_end_matches("/v1"), if self.is_chat { " chat" } else { "" })
    }

    fn prepared<T>(&self, request: RequestBuilder<T>) -> RequestBuilder<T> {
        // To ureq, no time at all means a second.
        let left =
            self.time_limit.saturating_sub(self.started.elapsed()) + Duration::from_millis(10);
        let request = request.config().timeout_global(Some(left)).build();
        match &self.key {
            Some(key) => request.header("Authorization", format!("Bearer {key}")),
            None => request,
        }
    }

    fn accepted(&self, sent: Result<Response<Body>, ureq::Error>) -> Result<Body> {
        let response =
            sent.map_err(|cause| self.failure(format!("cannot reach {} ({cause})", self.base)))?;
        let status = response.status();
        let mut body = response.into_body();
        if status.is_success() {
            return Ok(body);
        }
        let text = body.read_to_string().unwrap_or_default();
        let stated = serde_json::from_str::<Value>(&text).unwrap_or_default();
        bail!(Refused(status.as_u16(), stated["error"]["message"].as_str().unwrap_or(&text).into()))
    }

    /// The entries of `/models`.
    pub fn models(&self) -> Result<Vec<Value>> {
        let request = self.prepared(self.agent.get(format!("{}/models", self.base)));
        let listing = self.accepted(request.call())?.read_to_vec();
        let listing = listing.map_err(|cause| self.failure(cause.to_string()))?;
        let listing = serde_json::from_slice::<Value>(&listing);
        let models = listing.ok().and_then(|listing| listing["data"].as_array().cloned());
        models.with_context(|| format!("{}/models is not a list of models", self.base))
    }

    /// An answer that is not streamed. `path` follows the base.
    pub fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let request = self.prepared(self.agent.post(format!("{}/{path}", self.base)));
        let answer =
            self.accepted(request.content_type("application/json").send(body.to_string()))?;
        let bytes = answer.into_with_config().limit(LONGEST_WHOLE_ANSWER).read_to_vec();
        let bytes =
            bytes.map_err(|cause| self.failure(format!("the answer broke off: {cause}")))?;
        serde_json::from_slice(&bytes).context("the answer is not JSON")
    }

    /// Notes when each token arrives. `body` has every field but the prompt.
    pub fn stream(&self, mut body: Value, prompt: Value) -> Result<Streamed> {
        let path = if self.is_chat { "chat/completions" } else { "completions" };
        match self.is_chat {
            true => body["messages"] = json!([{"role": "user", "content": prompt}]),
            false => body["prompt"] = prompt,
        }
        let request = self.prepared(self.agent.post(format!("{}/{path}", self.base)));
        let started = Instant::now();
        let answer =
            self.accepted(request.content_type("application/json").send(body.to_string()))?;
        let mut found = Streamed { arrivals: Vec::new(), tokens: None, prompt_tokens: None };
        let mut is_whole = false;
        for line in BufReader::new(answer.into_reader().take(LONGEST_ANSWER)).lines() {
            let line =
                line.map_err(|cause| self.failure(format!("the stream broke off: {cause}")))?;
            match line.strip_prefix("data:").map(str::trim) {
                None | Some("") => {}
                Some("[DONE]") => {
                    is_whole = true;
                    break;
                }
                Some(data) => {
                    let chunk =
                        serde_json::from_str(data).context("a chunk of the stream is not JSON")?;
                    is_whole |= found.note(&chunk, started.elapsed())?;
                }
            }
        }
        ensure!(is_whole, "the answer is not a whole stream of server-sent events");
        ensure!(!found.arrivals.is_empty(), "the server generated nothing");
        Ok(found)
    }
}

impl Streamed {
    /// Returns whether the chunk has a finish reason.
    fn note(&mut self, chunk: &Value, arrival: Duration) -> Result<bool> {
        ensure!(chunk["error"].is_null(), "the server failed: {:.200}", chunk["error"].to_string());
        let count = |name| chunk["usage"][name].as_u64().map(|count| count as usize);
        self.tokens = count("completion_tokens").or(self.tokens);
        self.prompt_tokens = count("prompt_tokens").or(self.prompt_tokens);
        let choice = &chunk["choices"][0];
        let delta = &chunk["choices"][0]["delta"];
        let texts =
            [&choice["text"], &delta["content"], &delta["reasoning_content"], &delta["reasoning"]];
        let is_last = !choice["finish_reason"].is_null();
        // A token may have no text, but neither do the chunks that only open or close a stream.
        let is_frame = is_last || !delta["role"].is_null();
        if texts.iter().filter_map(|text| text.as_str()).any(|text| !(text.is_empty() && is_frame))
        {
            self.arrivals.push(arrival.as_secs_f64());
        }
        Ok(is_last)
    }
}
