//! Starting, running and stopping.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::connections::Connections;
use crate::health::{Health, State};
use crate::log::log;
use crate::rules::Rules;
use crate::service::Service;
use crate::settings::{Address, Settings};
use crate::tls::Acceptor;
use crate::{Result, grpc, http, reload};

/// How long calls that have begun get to finish, once no more are accepted.
const GRACE: Duration = Duration::from_secs(5);

/// How long limiters that are still being built get to take over their counts.
const BUILDING_GRACE: Duration = Duration::from_secs(1);

pub fn run(settings: Settings) -> Result {
    // Each worker of each Envoy has a connection, and a container may start with 1,024 descriptors.
    let _ = rlimit::increase_nofile_limit(u64::MAX);
    let rules = Rules::empty(settings.loading.clone(), settings.common.clone());
    let service = Arc::new(Service::new(rules, settings.behaviour.clone()));
    reload::start(service.clone(), settings.source.clone())?;
    let runtime = tokio::runtime::Runtime::new().map_err(|error| error.to_string())?;
    let outcome = runtime.block_on(serve(service, settings));
    runtime.shutdown_timeout(BUILDING_GRACE);
    outcome
}

async fn listen(protocol: &str, address: &Address) -> Result<(TcpListener, SocketAddr)> {
    let bound = match address {
        Address::One(address) => TcpListener::bind(address).await,
        // `::` takes IPv4 too. The second is for a host that has no IPv6.
        Address::Every { port } => {
            let wildcards = [SocketAddr::from(([0; 16], *port)), ([0; 4], *port).into()];
            TcpListener::bind(&wildcards[..]).await
        }
    };
    let failed = |error: io::Error| format!("cannot listen for {protocol} on `{address}`: {error}");
    bound.and_then(|it| it.local_addr().map(|address| (it, address))).map_err(failed)
}

async fn serve(service: Arc<Service>, settings: Settings) -> Result {
    let catch = |kind| signal(kind).map_err(|error| error.to_string());
    let (mut terminate, mut interrupt) =
        (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
    // Operators send it to reload, which needs no signal here. It must not end the process.
    let _hangup = catch(SignalKind::hangup())?;

    let (health, connections) = (Arc::new(Health::new(&service).await), Connections::default());
    let tls = settings.tls.map(Acceptor::new).transpose()?;
    let (listener, grpc_address) = listen("gRPC", &settings.grpc).await?;
    connections.serve_grpc(listener, grpc::routes(service.clone(), &health), tls, settings.max_age);

    let (listener, http_address) = listen("HTTP", &settings.http).await?;
    if matches!(settings.json, http::Json::Open) && !http_address.ip().is_loopback() {
        log("whoever reaches the HTTP port can charge or refund any key; to prevent that, set \
             TIDEGATE_JSON=false or TIDEGATE_JSON_TOKEN");
    }
    connections.serve_http(listener, http::routes(service.clone(), health.clone(), settings.json));

    let mut listening = format!("listening for gRPC on {grpc_address} and HTTP on {http_address}");
    if let Some((address, path)) = &settings.prometheus {
        let (listener, address) = listen("Prometheus", address).await?;
        connections.serve_http(listener, http::prometheus_routes(service.clone(), path));
        listening += &format!("; Prometheus on {address}");
    }
    log(format!("{listening}; {}", service.summary()));

    let drain = tokio::select! {
        _ = terminate.recv() => settings.drain,
        _ = interrupt.recv() => Duration::ZERO,
        () = health.follow(&service) => unreachable!(),
    };
    health.set(State::Stopping).await;
    log("stopping");
    tokio::select! {
        () = tokio::time::sleep(drain) => {}
        _ = interrupt.recv() => {}
    }
    health.end_watches().await;
    let _ = tokio::time::timeout(GRACE, connections.close()).await;
    Ok(())
}
