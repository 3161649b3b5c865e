//! `axum-server VARIANT PORT` serves one route on one thread, with Redis at `BENCH_REDIS`.
//!
//! With no port it serves a connection in memory. For each line of its input it then sends itself a
//! batch of requests, and prints their rate and whether the answers had limit headers.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Instant;

use axum::Router;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::serve::Listener;
use tidegate::Limiter;
use tidegate::http::HeaderStyle;
use tidegate::tower::RateLimitLayer;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::KeyExtractor;
use tower_governor::{GovernorError, GovernorLayer};

type Outcome = Result<(), Box<dyn Error>>;

/// A million a second: never reached, so every request is checked, charged and served.
const PER_MINUTE: u32 = 60_000_000;
const USERS: u32 = 1000;

static USER: HeaderName = HeaderName::from_static("x-user");

fn user(headers: &HeaderMap) -> Option<u64> {
    headers.get(&USER)?.to_str().ok()?.parse().ok()
}

#[derive(Clone)]
struct ByUser;

impl KeyExtractor for ByUser {
    type Key = u64;

    fn extract<T>(&self, request: &Request<T>) -> Result<u64, GovernorError> {
        user(request.headers()).ok_or(GovernorError::UnableToExtractKey)
    }
}

/// What any limiter's headers cost.
async fn with_constant_headers() -> Response {
    static LINES: [(HeaderName, HeaderValue); 3] = [
        (HeaderName::from_static("x-ratelimit-limit"), HeaderValue::from_static("60000000")),
        (HeaderName::from_static("x-ratelimit-remaining"), HeaderValue::from_static("59999999")),
        (HeaderName::from_static("x-ratelimit-reset"), HeaderValue::from_static("1")),
    ];
    let mut response = "ok".into_response();
    for (name, value) in &LINES {
        response.headers_mut().insert(name, value.clone());
    }
    response
}

/// tower_governor sends a limit and what remains. With this it sends the same headers as Tidegate.
async fn with_reset_header() -> Response {
    static RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
    let mut response = "ok".into_response();
    response.headers_mut().insert(&RESET, HeaderValue::from_static("1"));
    response
}

async fn serve(variant: &str, listener: impl Listener<Addr = SocketAddr>) -> Outcome {
    let redis = std::env::var("BENCH_REDIS")?;
    let tidegate = || {
        let limiter = Limiter::builder(&format!("{PER_MINUTE}/minute"));
        let limiter = limiter.name(format!("axum-{variant}")).store(&redis).build()?;
        RateLimitLayer::new(limiter).map(|layer| layer.key(|request| user(&request.headers)))
    };
    let mut governor = GovernorConfigBuilder::default().key_extractor(ByUser);
    governor.per_nanosecond(1000).burst_size(PER_MINUTE);
    let governor = GovernorLayer::new(governor.use_headers().finish().ok_or("rate")?);

    let app = Router::new().route("/items/{id}", get(async || "ok"));
    let app = match variant {
        "around" => return Ok(axum::serve(listener, tidegate()?.around(app)).await?),
        "quiet" => {
            let layer = tidegate()?.headers(HeaderStyle::None);
            return Ok(axum::serve(listener, layer.around(app)).await?);
        }
        "bare" => app,
        "headers" => Router::new().route("/items/{id}", get(with_constant_headers)),
        "layer" => app.layer(tidegate()?),
        "governor" => app.layer(governor),
        "governor-reset" => {
            Router::new().route("/items/{id}", get(with_reset_header)).layer(governor)
        }
        _ => return Err(format!("unknown variant {variant}").into()),
    };
    Ok(axum::serve(listener, app).await?)
}

struct OneConnection(Option<DuplexStream>);

impl Listener for OneConnection {
    type Io = DuplexStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (DuplexStream, SocketAddr) {
        match self.0.take() {
            Some(stream) => (stream, ([127, 0, 0, 1], 1).into()),
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        Ok(([127, 0, 0, 1], 80).into())
    }
}

async fn send_batches(mut stream: DuplexStream) -> Outcome {
    let request = |user| format!("GET /items/7 HTTP/1.1\r\nHost: a\r\nX-User: {user}\r\n\r\n");
    let (requests, mut answer) = (Vec::from_iter((0..USERS).map(request)), Vec::new());
    for _ in std::io::stdin().lines() {
        let began = Instant::now();
        for request in &requests {
            stream.write_all(request.as_bytes()).await?;
            answer.clear();
            while !answer.ends_with(b"\r\n\r\nok") {
                assert_ne!(stream.read_buf(&mut answer).await?, 0, "the server hung up");
                assert!(answer.starts_with(b"HTTP/1.1 200"), "a request was not served");
            }
        }
        let rate = f64::from(USERS) / began.elapsed().as_secs_f64();
        println!("{rate} {}", str::from_utf8(&answer)?.contains("x-ratelimit-remaining"));
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [variant, port] => {
            serve(variant, tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?).await
        }
        [variant] => {
            let (client, server) = tokio::io::duplex(4096);
            tokio::select! {
                outcome = serve(variant, OneConnection(Some(server))) => outcome,
                outcome = send_batches(client) => outcome,
            }
        }
        _ => Err("usage: axum-server VARIANT [PORT]".into()),
    }
}
