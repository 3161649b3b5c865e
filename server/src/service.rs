//! `ShouldRateLimit`, apart from how it arrives.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use tidegate::Error;

use crate::config::Config;
use crate::judge::judge;
use crate::log::{Sparing, log};
use crate::metrics::{Answer, Totals};
use crate::prometheus::ResponseTimes;
use crate::response::{Extras, respond};
use crate::rules::Rules;
use crate::units::{self, Unit};

/// The most bytes in a request, as protobuf or as JSON.
pub const MAX_MESSAGE: usize = 1 << 20;
const MAX_DESCRIPTORS: usize = 256;

#[derive(Clone, Default)]
pub struct Behaviour {
    /// Answer OK whatever the rules say.
    pub is_shadow: bool,
    /// Treat every rule as if it had `quota_mode`.
    pub is_quota: bool,
    /// Charge a refused request only to the descriptors that it does not fit.
    pub spares_others: bool,
    /// Also keep the metrics of envoyproxy/ratelimit, among which are response times.
    pub uses_prometheus: bool,
    pub extras: Extras,
}

pub struct Service {
    pub rules: ArcSwap<Rules>,
    pub totals: Totals,
    pub response_times: Option<ResponseTimes>,
    behaviour: Behaviour,
    unknown_domains: Sparing,
}

impl Service {
    pub fn new(rules: Rules, behaviour: Behaviour) -> Self {
        Self {
            rules: ArcSwap::from_pointee(rules),
            totals: Totals::default(),
            response_times: behaviour.uses_prometheus.then(ResponseTimes::default),
            behaviour,
            unknown_domains: Sparing::default(),
        }
    }

    /// Puts a configuration in force. On an error nothing has changed.
    pub fn load(&self, config: crate::Result<Config>) -> crate::Result {
        let rules = self.rules.load_full().followed_by(config?)?;
        rules.config.warnings.iter().for_each(log);
        self.rules.store(Arc::new(rules));
        Ok(())
    }

    pub fn summary(&self) -> String {
        let rules = self.rules.load();
        let store = rules.sample.as_ref().map(|it| it.store().unwrap_or("memory://".into()));
        let store = store.map(|url| format!("; store: {url}")).unwrap_or_default();
        format!("rules: {}{store}", rules.config.rules.len())
    }

    /// `patience` is how long the caller can wait for a limiter to be built.
    pub async fn answer(
        &self,
        request: &RateLimitRequest,
        patience: Duration,
    ) -> Result<RateLimitResponse, Error> {
        self.try_answer(request, patience).await.inspect_err(|_| self.totals.count(Answer::Error))
    }

    async fn try_answer(
        &self,
        request: &RateLimitRequest,
        patience: Duration,
    ) -> Result<RateLimitResponse, Error> {
        validate(request).map_err(Error::Invalid)?;
        let rules = self.rules.load();
        if !rules.is_loaded {
            return Err(Error::Store("no rules have been loaded yet".into()));
        }
        let verdict = judge(&rules, request, &self.behaviour, patience).await?;
        if verdict.checks.is_empty() && !rules.config.domains.contains_key(&request.domain) {
            self.unknown_domains.log(&request.domain, |domain| {
                format!("no rules have the domain `{domain}`, so its requests are answered OK")
            });
        }
        let answer = match verdict.is_admitted {
            true => Answer::Ok,
            false if self.behaviour.is_shadow => Answer::Shadow,
            false => Answer::OverLimit,
        };
        self.totals.count(answer);
        if verdict.unmatched > 0 {
            self.totals.unmatched.fetch_add(verdict.unmatched, Relaxed);
        }
        Ok(respond(request, &verdict, answer == Answer::OverLimit, &self.behaviour.extras))
    }
}

fn validate(request: &RateLimitRequest) -> Result<(), String> {
    if request.domain.is_empty() {
        return Err("the request has no domain".into());
    }
    let count = request.descriptors.len();
    if !(1..=MAX_DESCRIPTORS).contains(&count) {
        return Err(format!("a request needs 1 to {MAX_DESCRIPTORS} descriptors, not {count}"));
    }
    for (number, descriptor) in request.descriptors.iter().enumerate() {
        let Some(limit) = descriptor.limit else { continue };
        if Unit::try_from(limit.unit).ok().and_then(units::position).is_none() {
            return Err(format!("the limit of descriptors[{number}] has no known unit"));
        }
        if descriptor.entries.is_empty() {
            return Err(format!("descriptors[{number}] has a limit and no entries"));
        }
    }
    Ok(())
}
