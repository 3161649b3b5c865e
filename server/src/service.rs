//! `ShouldRateLimit`, apart from how it arrives.

use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use envoy_types::pb::envoy::service::ratelimit::v3::{RateLimitRequest, RateLimitResponse};
use tidegate::Error;

use crate::judge::judge;
use crate::metrics::{Answer, Totals};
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
    pub extras: Extras,
}

pub struct Service {
    pub rules: ArcSwap<Rules>,
    pub totals: Totals,
    behaviour: Behaviour,
}

impl Service {
    pub fn new(rules: Rules, behaviour: Behaviour) -> Self {
        Self { rules: ArcSwap::from_pointee(rules), totals: Totals::default(), behaviour }
    }

    pub async fn answer(&self, request: &RateLimitRequest) -> Result<RateLimitResponse, Error> {
        self.try_answer(request).await.inspect_err(|_| self.totals.count(Answer::Error))
    }

    async fn try_answer(&self, request: &RateLimitRequest) -> Result<RateLimitResponse, Error> {
        validate(request).map_err(Error::Invalid)?;
        let rules = self.rules.load();
        let Behaviour { is_quota, spares_others, .. } = self.behaviour;
        let verdict = judge(&rules, request, is_quota, spares_others).await?;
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
