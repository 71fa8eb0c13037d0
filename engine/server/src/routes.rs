//! The paths, and the life of one request.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{self, Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::sse::{KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::connections::Connection;
use crate::log::Record;
use crate::origin::Origin;
use crate::refusal::{Code, Refusal, Result};
use crate::reply::{Progress, Reply};
use crate::request::{Endpoint, Request};
use crate::runner::Job;
use crate::shared::Shared;
use crate::{body, guard};

type App = State<Arc<Shared>>;

pub fn router(shared: Arc<Shared>) -> Router {
    let completing = |endpoint| {
        post(move |State(shared): App, Extension(connection), Extension(record), body| {
            complete(shared, connection, record, endpoint, body)
        })
    };
    let wrong_method =
        |method, uri, body| unknown(StatusCode::METHOD_NOT_ALLOWED, method, uri, body);
    let router = Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/completions", completing(Endpoint::Completions))
        .route("/v1/chat/completions", completing(Endpoint::Chat))
        .route("/v1/responses", completing(Endpoint::Responses))
        .route("/v1/embeddings", completing(Endpoint::Embeddings))
        .route("/metrics", get(metrics))
        .fallback(|method, uri, body| unknown(StatusCode::NOT_FOUND, method, uri, body))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(shared.clone(), guard::admit))
        .layer(middleware::from_fn_with_state(shared.clone(), count))
        .route("/health", get(health).fallback(wrong_method))
        .with_state(shared.clone());
    let origins = match &shared.settings.origins[..] {
        [] => return router,
        some if some.iter().any(Origin::is_any) => AllowOrigin::any(),
        some => AllowOrigin::list(some.iter().map(|origin| origin.0.clone())),
    };
    let cors = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST]);
    router.layer(cors.allow_headers(AllowHeaders::mirror_request()))
}

/// Counts and logs every request but those for `/health`.
async fn count(
    State(shared): App,
    Extension(connection): Extension<Arc<Connection>>,
    mut request: extract::Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    let counts = path.starts_with("/v1/");
    let route =
        format!("{:.16} {:.80}", request.method().as_str(), path.escape_default().to_string());
    let record = Record::new(connection.client, route, shared.settings.logger.clone());
    request.extensions_mut().insert(record.clone());
    let response = next.run(request).await;
    if counts {
        shared.metrics.note_response(response.status());
    }
    record.update(|entry| {
        entry.status = Some(response.status().as_u16());
        entry.outcome = response.extensions().get().map(|&Code(code)| code).or(entry.outcome);
    });
    response
}

async fn unknown(status: StatusCode, method: Method, uri: Uri, body: Body) -> Refusal {
    body::discard(body);
    let known = "POST /v1/chat/completions, /v1/responses, /v1/completions or /v1/embeddings, or GET /v1/models, /health or /metrics";
    Refusal::new(
        status,
        "unknown_url",
        format!("found {method} {:.80}, expected {known}", uri.path()),
    )
}

async fn health(State(shared): App) -> impl IntoResponse {
    match shared.metrics.failure.get() {
        None => (StatusCode::OK, Json(json!({"status": "ok"}))),
        Some(failure) => {
            (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"status": "failed", "message": failure})))
        }
    }
}

async fn metrics(State(shared): App) -> Result<impl IntoResponse> {
    let text = shared.metrics.text().map_err(Refusal::internal)?;
    Ok(([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

fn described(Shared { settings, created, context, .. }: &Shared) -> Value {
    json!({"id": settings.name, "object": "model", "created": created, "owned_by": "tokscope", "max_model_len": context})
}

async fn models(State(shared): App) -> Json<Value> {
    Json(json!({"object": "list", "data": [described(&shared)]}))
}

async fn model(
    State(shared): App,
    name: std::result::Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    check_name(&shared, &name.map(|Path(name)| name).unwrap_or_default())
        .map(|()| Json(described(&shared)))
}

fn check_name(Shared { settings, .. }: &Shared, name: &str) -> Result<()> {
    if name == settings.name {
        return Ok(());
    }
    let message = format!("there is no model `{name:.80}`; this server has `{}`", settings.name);
    Err(Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
}

/// When the client leaves, this future or its stream is dropped, and with it the reply.
async fn complete(
    shared: Arc<Shared>,
    connection: Arc<Connection>,
    record: Record,
    endpoint: Endpoint,
    body: Body,
) -> Result<Response> {
    let request = {
        let body = shared.bodies.read(body).await?;
        record.update(|entry| entry.body_bytes = body.len());
        Request::parse(endpoint, &body, &shared)?
    };
    // Only now, so that a stalled body cannot hold up the server's exit.
    let in_flight = shared.in_flight.subscribe();
    if let Some(name) = request.model.as_ref().filter(|_| shared.settings.requires_name) {
        check_name(&shared, name)?;
    }
    let slot = shared.slots.clone().try_acquire_owned().map_err(|_| {
        let most = shared.settings.max_requests;
        let message = format!("the queue is full, with {most} requests; try again later");
        Refusal::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
    })?;
    let answering = connection.answering();
    // The slot goes with the work, which a client cannot stop by leaving.
    let theirs = shared.clone();
    let encode = move || Ok((request.encode(&theirs)?, request, slot));
    let (prompts, mut request, slot) = in_thread(&shared.tokenizing, encode).await?;
    let threads = if request.is_constrained() { &shared.compiling } else { &shared.tokenizing };
    let theirs = shared.clone();
    let constrain = move || request.constrain(&prompts, &theirs).map(|()| (prompts, request, slot));
    let (prompts, request, slot) = in_thread(threads, constrain).await?;

    let (outbox, events) = tokio::sync::mpsc::unbounded_channel();
    let progress = Progress::new(&request, &prompts, events, slot, record, shared.stopper.clone());
    let reply = Reply::new(&shared, &request, &prompts, progress);
    let job = Job {
        prompts,
        copies: request.copies,
        options: request.options,
        pooling: (endpoint == Endpoint::Embeddings).then_some(shared.settings.pooling),
        outbox,
        _in_flight: in_flight.clone(),
    };
    shared.jobs.send(job).map_err(Refusal::internal)?;
    if !request.streams {
        return Ok(
            ([(header::CONTENT_TYPE, "application/json")], reply.whole().await?).into_response()
        );
    }
    let events = reply.events().map(move |event| {
        let _held_by_the_stream = &answering;
        Ok::<_, Infallible>(event)
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

/// Waits for one of `threads`, and does the work there.
async fn in_thread<T: Send + 'static>(
    threads: &Arc<Semaphore>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let permit = threads.clone().acquire_owned().await.map_err(Refusal::internal)?;
    let working = tokio::task::spawn_blocking(move || {
        let _held_meanwhile = permit;
        work()
    });
    working.await.map_err(Refusal::internal)?
}
