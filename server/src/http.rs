//! The HTTP endpoints.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request, State};
use axum::http::header::{AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_response::Code;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use prost_reflect::DynamicMessage;
use subtle::ConstantTimeEq;
use tidegate::Error;

use crate::connections::SILENCE;
use crate::health::Health;
use crate::metrics::{self, Answer};
use crate::schema;
use crate::service::{MAX_MESSAGE, Service};

type Failure = (StatusCode, String);

/// Who may call `/json`, and so charge or refund any key.
#[derive(Clone)]
pub enum Json {
    Open,
    WithToken(String),
    Off,
}

pub fn routes(service: Arc<Service>, health: Arc<Health>, access: Json) -> Router {
    let health = async move || match health.state().problem() {
        None => (StatusCode::OK, "OK"),
        Some(problem) => (StatusCode::SERVICE_UNAVAILABLE, problem),
    };
    let json = async move |State(service): State<Arc<Service>>, request: Request| match &access {
        Json::Off => (StatusCode::NOT_FOUND, "/json is turned off\n").into_response(),
        Json::WithToken(token) if !has_token(&request, token) => {
            let problem = "/json needs the header `Authorization: Bearer TOKEN`\n";
            (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], problem).into_response()
        }
        _ => json(&service, request).await.into_response(),
    };
    Router::new()
        .route("/json", post(json))
        .route("/healthcheck", get(health))
        .route("/metrics", get(scrape))
        .layer(DefaultBodyLimit::max(MAX_MESSAGE))
        .with_state(service)
}

/// The path is compared as text, since the router would read patterns in it.
pub fn prometheus_routes(service: Arc<Service>, path: &str) -> Router {
    let path = path.to_owned();
    let scrape = async move |service: State<Arc<Service>>, uri: Uri| match uri.path() == path {
        true => scrape(service).await.into_response(),
        false => StatusCode::NOT_FOUND.into_response(),
    };
    Router::new().fallback(get(scrape)).with_state(service)
}

fn has_token(request: &Request, token: &str) -> bool {
    let header = request.headers().get(AUTHORIZATION);
    let given = header.and_then(|it| it.as_bytes().split_at_checked("Bearer ".len()));
    given.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case(b"Bearer ") && given.trim_ascii().ct_eq(token.as_bytes()).into()
    })
}

async fn json(service: &Service, request: Request) -> Result<Response, Failure> {
    let body = tokio::time::timeout(SILENCE, Bytes::from_request(request, &())).await;
    let body =
        body.map_err(|_| (StatusCode::REQUEST_TIMEOUT, "the body did not arrive\n".into()))?;
    let body = body.map_err(|rejection| (rejection.status(), rejection.body_text()))?;
    let request = read_request(&body).map_err(|problem| {
        service.totals.count(Answer::Error);
        (StatusCode::BAD_REQUEST, format!("the body is not a RateLimitRequest: {problem}\n"))
    })?;
    let response = service.answer(&request, Duration::MAX).await.map_err(|error| match error {
        Error::Invalid(_) => (StatusCode::BAD_REQUEST, format!("{error}\n")),
        _ => (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")),
    })?;
    let status = match response.overall_code() {
        Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::OK,
    };
    let body = write_response(&response).map_err(internal)?;
    Ok((status, [(CONTENT_TYPE, "application/json")], body).into_response())
}

fn internal(problem: impl ToString) -> Failure {
    (StatusCode::INTERNAL_SERVER_ERROR, problem.to_string())
}

type AnyError = Box<dyn std::error::Error>;

pub fn read_request(body: &[u8]) -> Result<RateLimitRequest, AnyError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let mut reader = serde_json::Deserializer::from_slice(body);
    let message = DynamicMessage::deserialize(schema::REQUEST.clone(), &mut reader)?;
    reader.end()?;
    Ok(message.transcode_to()?)
}

pub fn write_response(response: &RateLimitResponse) -> Result<Vec<u8>, AnyError> {
    let mut message = DynamicMessage::new(schema::RESPONSE.clone());
    message.transcode_from(response)?;
    Ok(serde_json::to_vec(&message)?)
}

async fn scrape(State(service): State<Arc<Service>>) -> Result<Response, Failure> {
    // Many rules take a while, and requests must not queue behind that.
    let render = move || metrics::render(&service);
    let body = tokio::task::spawn_blocking(render).await.map_err(internal)?;
    Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], body).into_response())
}
