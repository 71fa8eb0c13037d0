//! An error in OpenAI's shape.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T> = std::result::Result<T, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    code: &'static str,
    parameter: Option<String>,
    message: String,
}

/// A refusal's response carries its code for the log.
#[derive(Clone, Copy)]
pub struct Code(pub &'static str);

impl Refusal {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, parameter: None, message: message.into() }
    }

    /// A 400 whose message starts with the parameter's name.
    pub fn of(parameter: &str, code: &'static str, problem: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, format!("`{parameter}` {problem}"))
            .about(parameter)
    }

    /// The same, for a value that is wrong.
    pub fn invalid(parameter: &str, problem: impl std::fmt::Display) -> Self {
        Self::of(parameter, "invalid_value", problem)
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause.to_string())
    }

    pub fn about(self, parameter: &str) -> Self {
        Self { parameter: Some(parameter.into()), ..self }
    }

    pub fn code(&self) -> &'static str {
        self.code
    }

    pub fn body(&self) -> Value {
        let kind = match self.status.as_u16() {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": self.code}})
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        let mut response = (self.status, Json(self.body())).into_response();
        response.extensions_mut().insert(Code(self.code));
        response
            .headers_mut()
            .extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
