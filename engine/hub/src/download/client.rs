//! Requests to the hub.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use tokscope_base::text::printable;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::environment::{self, variable};
use super::retry::{self, LONGEST_WAIT, MOST_RETRIES};
use super::token::{DISABLING_VARIABLE, Token};
use crate::events::Events;
use crate::repository::{DEFAULT_REVISION, Repository};

const TIMEOUT: Duration = Duration::from_secs(60);
const LONGEST_LISTING: u64 = 64 << 20;

type Request = RequestBuilder<WithoutBody>;

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<Token>,
    /// What errors call the repository.
    noun: &'static str,
    pub events: Events,
}

impl Client {
    pub fn new(events: Events) -> Self {
        let config = Agent::config_builder()
            .tls_config(system_certificates())
            .user_agent(concat!("tokscope/", env!("CARGO_PKG_VERSION")))
            // Large files are served by other hosts, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_recv_response(seconds("HF_HUB_DOWNLOAD_TIMEOUT").or(Some(TIMEOUT)))
            .timeout_recv_body(Some(TIMEOUT));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').into();
        Self { agent: config.build().into(), endpoint, token: Token::find(), noun: "model", events }
    }

    pub fn for_datasets(events: Events) -> Self {
        Self { noun: "data set", ..Self::new(events) }
    }

    pub fn get(&self, path: &str) -> Request {
        self.signed(self.agent.get(format!("{}/{path}", self.endpoint)))
    }

    pub fn head(&self, path: &str) -> Request {
        for_metadata(self.signed(self.agent.head(format!("{}/{path}", self.endpoint))))
    }

    /// The hub's JSON on a repository and its files. `kind` is `models` or `datasets`.
    pub fn listing<T: DeserializeOwned>(
        &self,
        kind: &str,
        id: &Repository,
        is_sound: impl FnOnce(&T) -> bool,
    ) -> Result<T> {
        let revision = match id.revision.as_str() {
            DEFAULT_REVISION => String::new(),
            other => format!("/revision/{}", escaped(other)),
        };
        let path = format!("api/{kind}/{}/{}{revision}?blobs=true", id.owner, id.name);
        let body = self.send(|| for_metadata(self.get(&path)))?.into_body();
        let text = body.into_with_config().limit(LONGEST_LISTING).read_to_vec()?;
        let listing = serde_json::from_slice(&text).ok().filter(is_sound);
        listing.context("the answer is not a list of files; check that HF_ENDPOINT is a hub")
    }

    fn signed(&self, request: Request) -> Request {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {}", token.secret)),
            None => request,
        }
    }

    /// The answer, unless it is a refusal. A busy hub is asked again. If there was no answer at
    /// all, the error holds a `ureq::Error`.
    pub fn send(&self, request: impl Fn() -> Request) -> Result<Response<Body>> {
        self.token.as_ref().map_or(Ok(()), Token::check)?;
        let mut retries = 0;
        let mut waited = Duration::ZERO;
        loop {
            let response = request().call();
            let response =
                response.context("cannot reach the hub; check the network and HF_ENDPOINT")?;
            let status = response.status();
            if status.as_u16() < 400 {
                return Ok(response);
            }
            if !retry::STATUSES.contains(&status.as_u16()) {
                return Err(self.refusal(&response));
            }
            let wait = retry::wait(response.headers(), retries);
            let fix = match (status.as_u16(), &self.token) {
                (429, None) => "try again later, or set HF_TOKEN, which has a higher limit",
                _ => "try again later",
            };
            let answer = format!("the hub answered {status}{}", reason(&response));
            ensure!(retries < MOST_RETRIES, "{answer}, {} times in a row; {fix}", retries + 1);
            ensure!(
                wait <= LONGEST_WAIT - waited,
                "{answer} and asks for a wait of {wait:?}, but a request waits {LONGEST_WAIT:?} at most; {fix}"
            );
            self.events.note(format_args!("{answer}; trying again in {wait:?}"));
            std::thread::sleep(wait);
            retries += 1;
            waited += wait;
        }
    }

    fn refusal(&self, response: &Response<Body>) -> anyhow::Error {
        let status = response.status();
        let reason = reason(response);
        let noun = self.noun;
        let fix = match &self.token {
            Some(Token { source, .. }) => format!("check that the token in {source} has access"),
            None if environment::flag(DISABLING_VARIABLE) => {
                format!("unset {DISABLING_VARIABLE}, so that a token is sent,")
            }
            None => "set HF_TOKEN".into(),
        };
        let message = header(response, "x-error-message");
        match (status.as_u16(), header(response, "x-error-code"), &self.token) {
            (401, code, Some(Token { source, .. })) if blames_token(code, message) => anyhow!(
                "the hub does not accept the token in {source}{reason}; it is invalid or has \
                 expired, so replace it (`hf auth login`), or set {DISABLING_VARIABLE}=1 for a public {noun}"
            ),
            (_, Some("GatedRepo"), _) => anyhow!(
                "the {noun} is gated; accept its terms on its page, and {}",
                fix.trim_end_matches(',')
            ),
            (_, Some("RevisionNotFound"), _) => {
                anyhow!("the repository has no such revision; name a branch, a tag or a commit")
            }
            (_, Some("EntryNotFound"), _) => {
                anyhow!("the hub lists this file but does not have it; try again")
            }
            _ if message == Some("Access to this resource is disabled.") => {
                anyhow!("the repository has been disabled; name another copy of the {noun}")
            }
            (403, None, Some(_)) if message.is_some() => {
                anyhow!("the hub answered {status}{reason}; {fix}")
            }
            // Without a token, the hub answers 401 for a missing model, as for a private one.
            (401 | 403 | 404, None | Some("RepoNotFound"), _) => anyhow!(
                "no such file or folder here, and the hub has no such {noun} or refuses it ({status}); \
                 check its name and any revision, and {fix} if it is private or gated"
            ),
            _ => anyhow!("the hub answered {status}{reason}; try again later"),
        }
    }
}

/// For a 401 to a request with a token. A good token gets 404 for a missing model, and 403 for a
/// gated one.
fn blames_token(code: Option<&str>, message: Option<&str>) -> bool {
    let message = message.unwrap_or_default().to_lowercase();
    ["credentials", "token", "expired"].iter().any(|word| message.contains(word))
        || (code.is_none() && !message.contains("not found"))
}

/// The hub's own words, in brackets.
fn reason(response: &Response<Body>) -> String {
    let message = header(response, "x-error-message").map(printable);
    message.map(|message| format!(" ({message:.300})")).unwrap_or_default()
}

fn seconds(name: &str) -> Option<Duration> {
    let seconds = variable(name)?.parse::<u32>().ok().filter(|&seconds| seconds > 0)?;
    Some(Duration::from_secs(seconds.into()))
}

fn for_metadata(request: Request) -> Request {
    match seconds("HF_HUB_ETAG_TIMEOUT") {
        Some(timeout) => request.config().timeout_recv_response(Some(timeout)).build(),
        None => request,
    }
}

/// Trusts what the operating system trusts.
pub fn system_certificates() -> TlsConfig {
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build()
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `text` as one part of a URL's path.
pub fn escaped(text: &str) -> String {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    utf8_percent_encode(text, RESERVED).to_string()
}

/// The same for a file's name, whose slashes stay.
pub fn escaped_path(name: &str) -> String {
    Vec::from_iter(name.split('/').map(escaped)).join("/")
}
