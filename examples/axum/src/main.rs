//! An API with a limit for each address, plans for customers, and metrics.
//!
//! ```sh
//! TIDEGATE_STORE=redis://127.0.0.1 cargo run -p tidegate-example-axum
//! curl -i -H 'X-API-Key: pro-key' 127.0.0.1:3000/search
//! ```

use std::env;
use std::error::Error;
use std::net::SocketAddr;

use axum::extract::Path;
use axum::http::request::Parts;
use axum::routing::get;
use axum::{Json, Router};
use metrics_exporter_prometheus::PrometheusBuilder;
use tidegate::Limiter;
use tidegate::tower::RateLimitLayer;

#[derive(Clone, Copy)]
struct Customer {
    id: u64,
    pro: bool,
}

/// Only a key that was issued names a customer. Any other request is limited by its address.
fn customer(request: &Parts) -> Option<Customer> {
    match request.headers.get("x-api-key")?.as_bytes() {
        b"free-key" => Some(Customer { id: 1, pro: false }),
        b"pro-key" => Some(Customer { id: 2, pro: true }),
        _ => None,
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let store = env::var("TIDEGATE_STORE").unwrap_or("memory://".into());
    let limiter = |name, rate| Limiter::builder(rate).name(name).store(&store).build();
    let address = limiter("address", "600/minute")?;
    let free = limiter("free", "10/hour")?;
    let pro = limiter("pro", "1000/hour")?;

    let exporter = PrometheusBuilder::new().install_recorder()?;
    let watched = [address.clone(), free.clone(), pro.clone()];
    let metrics = async move || {
        watched.iter().for_each(tidegate::metrics::record);
        exporter.render()
    };

    let by_plan = RateLimitLayer::new(free)?
        .limiter_for(move |request| customer(request)?.pro.then(|| pro.clone()))
        .key(|request| Some(customer(request)?.id));
    let by_address =
        RateLimitLayer::new(address)?.exempt(|request| request.uri.path() == "/metrics");

    let app = Router::new()
        .route("/items/{id}", get(async |Path(id): Path<u32>| format!("item {id}\n")))
        .route("/search", get(async || Json(["a result"])).route_layer(by_plan))
        .route("/metrics", get(metrics))
        .layer(by_address);

    let listen = env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(listen).await?;
    println!("http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
