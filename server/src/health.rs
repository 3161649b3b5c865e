//! Whether the server should be sent calls, for `/healthcheck` and gRPC's health service.

use std::time::Duration;

use envoy_types::pb::envoy::service::ratelimit::v3::rate_limit_service_server::SERVICE_NAME;
use tokio::sync::watch;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::log::log;
use crate::rules::{Rules, is_on_redis};
use crate::service::Service;

/// The whole server, the service, and what envoyproxy/ratelimit calls itself.
const NAMES: [&str; 3] = ["", SERVICE_NAME, "ratelimit"];

const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    AwaitingRules,
    AwaitingStore,
    /// No rule needs the store, so it has yet to be tried.
    Idle,
    /// It stays so through an outage of the store, since answers go on.
    Ready,
    Stopping,
}

impl State {
    fn of(rules: &Rules) -> Self {
        match &rules.sample {
            None if rules.is_loaded => Self::Idle,
            None => Self::AwaitingRules,
            Some(sample) if is_on_redis(sample) && !sample.stats().connected => Self::AwaitingStore,
            Some(_) => Self::Ready,
        }
    }

    /// Why the server should be sent no calls.
    pub fn problem(self) -> Option<&'static str> {
        match self {
            Self::AwaitingRules => Some("no rules have been loaded yet"),
            Self::AwaitingStore => Some("the store has not been reached yet"),
            Self::Idle | Self::Ready => None,
            Self::Stopping => Some("stopping"),
        }
    }
}

pub struct Health {
    state: watch::Sender<State>,
    pub reporter: HealthReporter,
}

impl Health {
    pub async fn new(service: &Service) -> Self {
        let state = State::of(&service.rules.load());
        let health = Self { state: watch::Sender::new(state), reporter: HealthReporter::new() };
        health.set(state).await;
        health
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub async fn set(&self, state: State) {
        self.state.send_replace(state);
        let status = state.problem().map_or(ServingStatus::Serving, |_| ServingStatus::NotServing);
        for name in NAMES {
            self.reporter.set_service_status(name, status).await;
        }
    }

    /// Keeps the state up to date until the server is ready. Never returns.
    pub async fn follow(&self, service: &Service) {
        let mut logged = None;
        loop {
            let state = self.state();
            if state.problem() != logged {
                logged = state.problem();
                log(logged.map_or("ready".into(), |problem| format!("not ready: {problem}")));
            }
            if state == State::Ready {
                return std::future::pending().await;
            }
            tokio::time::sleep(INTERVAL).await;
            let next = State::of(&service.rules.load());
            if next != state {
                self.set(next).await;
            }
        }
    }

    /// Ends the streams that watch the health, which would otherwise hold their connections open.
    pub async fn end_watches(&self) {
        for name in NAMES {
            self.reporter.clone().clear_service_status(name).await;
        }
    }
}
