//! `axum-server VARIANT PORT REDIS_URL` serves one route on one thread.

use std::error::Error;
use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use tidegate::Limiter;
use tidegate::http::HeaderStyle;
use tidegate::tower::RateLimitLayer;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

/// A million a second: never reached, so every request is checked, charged and served.
const PER_MINUTE: u32 = 60_000_000;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [variant, port, redis]: [String; 3] =
        Vec::from_iter(std::env::args().skip(1))
            .try_into()
            .map_err(|_| "usage: axum-server VARIANT PORT REDIS_URL")?;
    let listener = tokio::net::TcpListener::bind(format!("127.0.0.1:{port}")).await?;
    let tidegate = || {
        let limiter = Limiter::builder(&format!("{PER_MINUTE}/minute")).name(&variant);
        RateLimitLayer::new(limiter.store(&redis).build()?)
    };
    let mut governor = GovernorConfigBuilder::default();
    governor.per_nanosecond(1000).burst_size(PER_MINUTE);

    let app = Router::new().route("/", get(async || "ok"));
    let app = match variant.as_str() {
        "bare" => return Ok(axum::serve(listener, app).await?),
        "tidegate" => return Ok(axum::serve(listener, tidegate()?.around(app)).await?),
        "tidegate-quiet" => {
            let layer = tidegate()?.headers(HeaderStyle::None);
            return Ok(axum::serve(listener, layer.around(app)).await?);
        }
        "tidegate-layer" => app.layer(tidegate()?),
        "governor" => app.layer(GovernorLayer::new(governor.use_headers().finish().ok_or("rate")?)),
        "governor-quiet" => app.layer(GovernorLayer::new(governor.finish().ok_or("rate")?)),
        _ => return Err(format!("unknown variant {variant}").into()),
    };
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}
