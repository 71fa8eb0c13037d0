//! Requests to the hub.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::cache::{self, variable};

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

impl Client {
    pub fn new() -> Self {
        let wait = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u16>().ok());
        let wait = wait.map_or(PATIENCE, |seconds| Duration::from_secs(seconds.into()));
        let config = Agent::config_builder()
            .tls_config(system_certificates())
            .user_agent(concat!("tokscope/", env!("CARGO_PKG_VERSION")))
            // Large files are served by other hosts, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_recv_response(Some(wait))
            .timeout_recv_body(Some(PATIENCE));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let endpoint = endpoint.trim_end_matches('/').into();
        Self { agent: config.build().into(), endpoint, token: token() }
    }

    pub fn get(&self, path: &str) -> RequestBuilder<WithoutBody> {
        self.signed(self.agent.get(format!("{}/{path}", self.endpoint)))
    }

    pub fn head(&self, path: &str) -> RequestBuilder<WithoutBody> {
        self.signed(self.agent.head(format!("{}/{path}", self.endpoint)))
    }

    fn signed(&self, request: RequestBuilder<WithoutBody>) -> RequestBuilder<WithoutBody> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    /// The answer, unless it is a refusal.
    pub fn send(&self, request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let response = request.call().map_err(|cause| {
            anyhow!("cannot reach the hub ({cause}); check the network and HF_ENDPOINT")
        })?;
        let fix = match self.token {
            Some(_) => "check that your token has access",
            None => "set HF_TOKEN",
        };
        match (response.status().as_u16(), header(&response, "x-error-code")) {
            (..=399, _) => Ok(response),
            (_, Some("GatedRepo")) => {
                bail!("the model is gated; accept its terms on its page, and {fix}")
            }
            (_, Some("RevisionNotFound")) => {
                bail!("the repository has no such revision; name a branch, a tag or a commit")
            }
            (401 | 403 | 404, _) => bail!(
                "no such file or folder here, and the hub has no such model or refuses it ({}); \
                 check its name and any revision, and {fix} if it is private or gated",
                response.status()
            ),
            _ => bail!("the hub answered {}; try again later", response.status()),
        }
    }
}

pub fn system_certificates() -> TlsConfig {
    TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build()
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// `text` as one part of a URL's path.
pub fn escaped(text: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(escape).collect()
}

/// From the environment, or where `hf auth login` keeps it.
fn token() -> Option<String> {
    let stored = || {
        let path = variable("HF_TOKEN_PATH").map(Into::into);
        crate::storage::read_text(&path.or_else(|| Some(cache::home()?.join("token")))?, 4096).ok()
    };
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
    Some(token?.trim().to_owned()).filter(|token| !token.is_empty())
}
