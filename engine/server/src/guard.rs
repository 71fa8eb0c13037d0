//! Who may call the server: whoever has the key or, without one, anything but a foreign web page.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use crate::refusal::{Refusal, Result};
use crate::settings::Settings;
use crate::shared::Shared;
use crate::{body, origin};

pub async fn admit(State(shared): State<Arc<Shared>>, request: Request, next: Next) -> Response {
    let verdict = match &shared.settings.api_key {
        Some(key) => check_key(&request, key),
        None => check_origin(&request, &shared.settings),
    };
    match verdict {
        Ok(()) => next.run(request).await,
        Err(refusal) => {
            body::discard(request.into_body());
            refusal.into_response()
        }
    }
}

fn check_key(request: &Request, key: &str) -> Result<()> {
    let offered = request.headers().get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
    });
    if key.as_bytes().ct_eq(offered.unwrap_or("").as_bytes()).into() {
        return Ok(());
    }
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
}

/// A browser sends any page's POST without asking, and only hides the answer. A GET runs nothing.
fn check_origin(request: &Request, settings: &Settings) -> Result<()> {
    let mut origins = request.headers().get_all(header::ORIGIN).iter();
    match origins.find(|it| {
        !origin::is_loopback(it) && !settings.origins.iter().any(|allowed| allowed.allows(it))
    }) {
        Some(foreign) if !request.method().is_safe() => {
            let message = format!(
                "pages from the origin `{:.80}` may not call this server; name it with {}, or set {}",
                String::from_utf8_lossy(foreign.as_bytes()),
                settings.names.origins,
                settings.names.api_key
            );
            Err(Refusal::new(StatusCode::FORBIDDEN, "origin_not_allowed", message))
        }
        _ => Ok(()),
    }
}
