//! The Rust examples. Each test supplies the names that its example leaves to the reader.
#![allow(clippy::let_and_return, reason = "an example's last variable is handed to its test")]

use std::error::Error;
use std::net::SocketAddr;

use axum::Router;
use axum::http::Response;
use axum::routing::get;
use metrics_exporter_prometheus::PrometheusBuilder;
use tempfile::TempDir;
use tidegate::Limiter;
use tidegate::tower::RateLimitLayer;
use tidegate_testkit::{PATIENCE, Redis, wait_until};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

/// What each of a limiter's buckets has admitted, least first.
fn buckets(redis: &Redis, name: &str) -> Vec<u64> {
    let keys: Vec<String> = redis.query(&["KEYS", &format!("tidegate:1:*:{name}:b:*")]);
    let mut totals: Vec<_> = keys.iter().map(|key| redis.query(&["HGET", key, "n"])).collect();
    totals.sort();
    totals
}

/// Serves until it is dropped.
struct Server {
    _runtime: Runtime,
    address: SocketAddr,
}

impl Server {
    fn start<F>(serve: impl FnOnce(TcpListener) -> F) -> Self
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let (address, serving) = (listener.local_addr().unwrap(), serve(listener));
        runtime.spawn(async { serving.await.unwrap() });
        Self { _runtime: runtime, address }
    }

    fn get(&self, path: &str) -> Response<String> {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let response = agent.get(format!("http://{}{path}", self.address)).call().unwrap();
        response.map(|mut body| body.read_to_string().unwrap())
    }
}

#[test]
fn the_readme_charges_both_its_keys() -> Outcome {
    let redis = Redis::start();
    let store = redis.url();
    include!(concat!(env!("OUT_DIR"), "/readme-rust-1.rs"));
    assert_eq!(buckets(&redis, "api"), [1, 20]);
    Ok(())
}

#[test]
fn the_in_flight_page_holds_its_permit_in_redis() -> Outcome {
    let redis = Redis::start();
    let store = redis.url();
    include!(concat!(env!("OUT_DIR"), "/in-flight-rust-1.rs"));
    assert_eq!(redis.query::<Vec<String>>(&["KEYS", "*:streams:permits:*"]).len(), 1);
    Ok(())
}

#[test]
fn the_limiter_page_is_charged_what_it_did_not_refund() -> Outcome {
    let redis = Redis::start();
    let store = redis.url();
    include!(concat!(env!("OUT_DIR"), "/limiter-rust-1.rs"));
    let days: Vec<String> = redis.query(&["KEYS", "tidegate:1:*:api:f:*"]);
    assert_eq!(days.iter().map(|key| redis.query::<u64>(&["GET", key])).sum::<u64>(), 20 - 5 + 1);
    Ok(())
}

#[test]
fn the_limiter_page_gives_a_customer_its_own_rate() -> Outcome {
    include!(concat!(env!("OUT_DIR"), "/limiter-rust-2.rs"));
    Ok(())
}

#[test]
fn the_shm_page_shares_its_counts() -> Outcome {
    let folder = TempDir::new()?;
    let store = format!("shm://{}", folder.path().display());
    let build = || -> Result<Limiter, tidegate::Error> {
        Ok(include!(concat!(env!("OUT_DIR"), "/shm-rust-1.rs")))
    };
    let (first, second) = (build()?, build()?);
    assert!(second.allow("k"));
    first.charge("k", 1000)?;
    assert!(!second.allow("k"));
    Ok(())
}

#[test]
fn a_layer_around_a_router_counts_all_but_the_exempt_path() {
    let redis = Redis::start();
    let store = redis.url();
    let server = Server::start(|listener| async move {
        include!(concat!(env!("OUT_DIR"), "/protect-a-web-service-rust-1.rs"));
        Ok(())
    });
    assert!(!server.get("/health").headers().contains_key("x-ratelimit-limit"));
    for _ in 0..3 {
        let response = server.get("/");
        assert_eq!(response.body(), "hello");
        assert_eq!(response.headers()["x-ratelimit-limit"], "600");
    }
    wait_until("the three requests are in Redis", || buckets(&redis, "site") == [3]);
}

#[test]
fn a_route_has_its_own_limit_inside_that_of_the_router() -> Outcome {
    let limiter = |rate| Limiter::builder(rate).store("memory://").build();
    let (exports, everything) = (limiter("1/366 days")?, limiter("3/366 days")?);
    let export = async || "exported";
    let server = Server::start(|listener| async move {
        include!(concat!(env!("OUT_DIR"), "/http-rust-1.rs"));
        Ok(())
    });
    let statuses = ["/export", "/export", "/", "/"].map(|path| server.get(path).status().as_u16());
    assert_eq!(statuses, [200, 429, 404, 429]);
    Ok(())
}

#[test]
fn each_scrape_shows_the_limiter_as_it_is_then() -> Outcome {
    let limiter = Limiter::builder("5/366 days").name("api").build()?;
    let checked = limiter.clone();
    let app: Router = include!(concat!(env!("OUT_DIR"), "/metrics-rust-1.rs"));
    let server = Server::start(|listener| async { Ok(axum::serve(listener, app).await?) });
    for keys in 1..=2 {
        assert!(checked.allow(keys));
        let page = server.get("/metrics").into_body();
        let line = format!("tidegate_keys{{limiter=\"api\",dry_run=\"false\"}} {keys}\n");
        assert!(page.contains(&line), "{page}");
    }
    Ok(())
}
