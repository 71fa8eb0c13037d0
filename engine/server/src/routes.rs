//! The paths, and the life of one request.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{self, Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};

use crate::connections::Connection;
use crate::origin::Origin;
use crate::refusal::{Refusal, Result};
use crate::reply::Reply;
use crate::request::{Endpoint, Request};
use crate::runner::Job;
use crate::shared::Shared;
use crate::{body, guard};

type App = State<Arc<Shared>>;

pub fn router(shared: Arc<Shared>) -> Router {
    let completing = |endpoint| {
        post(move |State(shared): App, Extension(connection), body| {
            complete(shared, connection, endpoint, body)
        })
    };
    let wrong_method =
        |method, uri, body| unknown(StatusCode::METHOD_NOT_ALLOWED, method, uri, body);
    let router = Router::new()
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/v1/completions", completing(Endpoint::Completions))
        .route("/v1/chat/completions", completing(Endpoint::Chat))
        .route("/metrics", get(metrics))
        .fallback(|method, uri, body| unknown(StatusCode::NOT_FOUND, method, uri, body))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(shared.clone(), guard::admit))
        .layer(middleware::from_fn_with_state(shared.clone(), count))
        .route("/health", get(async || Json(json!({"status": "ok"}))).fallback(wrong_method))
        .with_state(shared.clone());
    let origins = match &shared.settings.origins[..] {
        [] => return router,
        some if some.iter().any(Origin::is_any) => AllowOrigin::any(),
        some => AllowOrigin::list(some.iter().map(|origin| origin.0.clone())),
    };
    let cors = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST]);
    router.layer(cors.allow_headers(AllowHeaders::mirror_request()))
}

async fn count(State(shared): App, request: extract::Request, next: Next) -> Response {
    let counts = request.uri().path().starts_with("/v1/");
    let response = next.run(request).await;
    if counts {
        shared.metrics.note_response(response.status());
    }
    response
}

async fn unknown(status: StatusCode, method: Method, uri: Uri, body: Body) -> Refusal {
    body::discard(body);
    let known =
        "POST /v1/chat/completions or /v1/completions, or GET /v1/models, /health or /metrics";
    Refusal::new(
        status,
        "unknown_url",
        format!("found {method} {:.80}, expected {known}", uri.path()),
    )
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
    endpoint: Endpoint,
    body: Body,
) -> Result<Response> {
    let mut request = Request::parse(endpoint, &shared.bodies.read(body).await?)?;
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
    let encoding =
        tokio::task::spawn_blocking(move || (request.encode(&shared), request, shared, slot));
    let (prompts, request, shared, slot) = encoding.await.map_err(Refusal::internal)?;
    let prompts = prompts?;
    let (outbox, events) = tokio::sync::mpsc::unbounded_channel();

    let reply = Reply::new(&shared, &request, prompts.len() * request.copies, events, slot);
    let job = Job {
        prompts,
        copies: request.copies,
        options: request.options,
        outbox,
        _in_flight: in_flight.clone(),
    };
    shared.jobs.send(job).map_err(Refusal::internal)?;
    if !request.streams {
        return Ok(
            ([(header::CONTENT_TYPE, "application/json")], reply.whole().await?).into_response()
        );
    }
    let lines = reply.chunks().chain(stream::iter(["[DONE]".into()]));
    let events = lines.map(move |line| {
        let _held_by_the_stream = &answering;
        Ok::<_, Infallible>(sse::Event::default().data(line))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}
