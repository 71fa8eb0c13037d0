//! What a request must pass before it is parsed: the key, and the limits on its body.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use subtle::ConstantTimeEq;

use super::refusal::Refusal;
use super::{LAST_CALL, PATIENCE, Shared};

pub(super) async fn check_key(
    State(shared): State<Arc<Shared>>,
    request: Request,
    next: Next,
) -> Response {
    let offered = request.headers().get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.to_str().ok()?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then_some(key.trim())
    });
    let is_right = |key: &String| key.as_bytes().ct_eq(offered.unwrap_or("").as_bytes()).into();
    if shared.settings.api_key.as_ref().is_none_or(is_right) {
        return next.run(request).await;
    }
    discard(request.into_body());
    let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
    Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message).into_response()
}

/// Closing on a client that is still sending would reset the connection, and lose the answer.
pub fn discard(body: Body) {
    let reading = body.into_data_stream().any(async |chunk| chunk.is_err());
    tokio::spawn(tokio::time::timeout(LAST_CALL, reading));
}

pub async fn read_body(body: Body, limit: usize) -> Result<Vec<u8>, Refusal> {
    let (declared, mut bytes) = (body.size_hint().lower() as usize, Vec::new());
    let (mut chunks, deadline) = (body.into_data_stream(), tokio::time::Instant::now() + PATIENCE);
    while declared.max(bytes.len()) <= limit {
        match tokio::time::timeout_at(deadline, chunks.next()).await {
            Ok(None) => return Ok(bytes),
            Ok(Some(Ok(chunk))) => bytes.extend(chunk),
            Ok(Some(Err(cause))) => {
                let message = format!("the body broke off: {cause}");
                return Err(Refusal::new(StatusCode::BAD_REQUEST, "invalid_json", message));
            }
            Err(_) => {
                let message = format!("the body did not arrive within {PATIENCE:?}");
                return Err(Refusal::new(StatusCode::REQUEST_TIMEOUT, "timeout", message));
            }
        }
    }
    discard(Body::from_stream(chunks));
    let message =
        format!("the body is over {limit} bytes; shorten it, or raise the server's --max-body");
    Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
}
