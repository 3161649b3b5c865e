//! Finding the limits that apply to a request's descriptors.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use envoy_types::pb::envoy::extensions::common::ratelimit::v3::RateLimitDescriptor;
use envoy_types::pb::envoy::extensions::common::ratelimit::v3::rate_limit_descriptor::{
    Entry, RateLimitOverride,
};
use envoy_types::pb::envoy::service::ratelimit::v3::RateLimitRequest;
use tidegate::Error;
use tokio::time::Instant;

use crate::charging::{Check, Progress, Role, charge};
use crate::config::tree::Node;
use crate::counter::{Counter, InUse};
use crate::names;
use crate::rules::Rules;
use crate::service::Behaviour;
use crate::units::{self, Unit};

/// Descriptors in `quota_mode` that agree in these entries are one choice.
const QUOTA_GROUP_KEYS: [&str; 2] = ["backend_name", "model_name_override"];

pub struct Verdict<'r> {
    pub is_admitted: bool,
    /// In the request's order. A descriptor that has no rule, or whose rule is replaced, has none.
    pub checks: Vec<Check<'r>>,
    /// How many descriptors have no rule.
    pub unmatched: u64,
}

/// `patience` is how long the caller can wait for a limiter to be built.
pub async fn judge<'r>(
    rules: &'r Rules,
    request: &'r RateLimitRequest,
    behaviour: &Behaviour,
    patience: Duration,
) -> Result<Verdict<'r>, Error> {
    let mut checks = find_limits(rules, request, patience).await?;
    let unmatched = (request.descriptors.len() - checks.len()) as u64;
    drop_replaced(&mut checks);
    let groups = group_quotas(&mut checks, request, behaviour.is_quota);
    let is_admitted = charge(&mut checks, groups, behaviour.spares_others).await?;
    for check in &checks {
        let entries = &request.descriptors[check.position].entries;
        let shown = check.rule.map(|rule| &rule.in_metrics).filter(|shown| !shown.is_empty());
        let values = shown.map(|shown| names::path_of(shown.iter().map(|at| &entries[*at])));
        check.counter.hits().count(check.outcome(), check.cost, values);
    }
    Ok(Verdict { is_admitted, checks, unmatched })
}

async fn find_limits<'r>(
    rules: &'r Rules,
    request: &'r RateLimitRequest,
    patience: Duration,
) -> Result<Vec<Check<'r>>, Error> {
    let mut checks = Vec::new();
    let Some(domain) = rules.config.domains.get(&request.domain) else { return Ok(checks) };
    checks.reserve_exact(request.descriptors.len());
    let mut finder = Finder { rules, request, domain, patience, deadline: None };
    for (position, descriptor) in request.descriptors.iter().enumerate() {
        let found = domain.find(&descriptor.entries);
        let (rule, limiter, counter, key) = match (descriptor.limit, found) {
            (Some(limit), _) => {
                let (limiter, counter, key) =
                    Box::pin(finder.overridden(descriptor, limit, found)).await?;
                (None, Some(limiter), counter, key)
            }
            (None, Some(number)) => {
                let (rule, counter) = (&rules.config.rules[number], &rules.counters[number]);
                let key = names::key(&descriptor.entries, &rule.in_key);
                let limiter = match counter.limiter() {
                    Some(limiter) => Some(limiter.into()),
                    None if rule.limit.is_none() => None,
                    None => Some(Box::pin(finder.limiter(counter, &key)).await?),
                };
                (Some(rule), limiter, &**counter, key)
            }
            (None, None) => continue,
        };
        let role = match limiter {
            None => Role::Unlimited,
            Some(_) if descriptor.is_negative_hits => Role::Refund,
            Some(_) if rule.is_some_and(|rule| rule.is_shadow) => Role::Shadow,
            Some(_) => Role::Enforced,
        };
        let cost = descriptor.hits_addend.map_or(request.hits_addend.max(1).into(), |it| it.value);
        let progress = Progress::default();
        checks.push(Check { position, rule, counter, limiter, key, cost, role, progress });
    }
    Ok(checks)
}

/// Gets one request the limiters that are not at hand.
struct Finder<'r> {
    rules: &'r Rules,
    request: &'r RateLimitRequest,
    domain: &'r Node,
    patience: Duration,
    /// The one deadline of all its waits, once the first has begun.
    deadline: Option<Option<Instant>>,
}

impl<'r> Finder<'r> {
    async fn limiter(&mut self, counter: &'r Arc<Counter>, key: &str) -> Result<InUse<'r>, Error> {
        if let Some(limiter) = counter.limiter() {
            return Ok(limiter.into());
        }
        let Self { rules, request, domain, patience, .. } = *self;
        let deadline = *self.deadline.get_or_insert_with(|| {
            // All that the request needs are built side by side.
            let found = request.descriptors.iter().filter_map(|it| domain.find(&it.entries));
            for number in found.filter(|number| rules.config.rules[*number].limit.is_some()) {
                rules.counters[number].start_building(&rules.common);
            }
            rules.building_deadline(patience)
        });
        counter.start_building(&rules.common);
        counter.wait(key, deadline).await
    }

    /// A descriptor's own limit applies to the counts of the rule that it matches, if that has the
    /// same window.
    async fn overridden(
        &mut self,
        descriptor: &'r RateLimitDescriptor,
        limit: RateLimitOverride,
        found: Option<usize>,
    ) -> Result<(InUse<'r>, &'r Counter, Cow<'r, str>), Error> {
        let (rules, unit) = (self.rules, Unit::try_from(limit.unit).unwrap_or_default());
        let rate = units::rate(limit.requests_per_unit, unit, rules.loading.calendar_month);
        let of_rule = found.filter(|number| rules.config.rules[*number].limit.is_some());
        if let Some(number) = of_rule {
            let key = names::key(&descriptor.entries, &rules.config.rules[number].in_key);
            let mut limiter = self.limiter(&rules.counters[number], &key).await?;
            if limiter.apply_rate(&rate) {
                return Ok((limiter, &rules.counters[number], key));
            }
        }
        if let Some(counter) = rules.for_overrides(&self.request.domain, unit) {
            let key = names::path_of(&descriptor.entries);
            let mut limiter = self.limiter(counter, &key).await?;
            if limiter.apply_rate(&rate) {
                return Ok((limiter, counter, key.into()));
            }
        }
        Err(Error::Invalid(format!("no limiter can apply the limit `{rate}`")))
    }
}

fn drop_replaced(checks: &mut Vec<Check>) {
    let rules = checks.iter().filter_map(|check| check.rule);
    let replaced: Vec<_> = rules.flat_map(|rule| &rule.replaces).collect();
    checks.retain(|check| {
        check.role == Role::Unlimited || check.rule.is_none_or(|it| !replaced.contains(&&it.name))
    });
}

/// Returns the number of groups. A shadow rule or a refund makes a group too, and never closes it.
fn group_quotas(checks: &mut [Check], request: &RateLimitRequest, all_are_quotas: bool) -> usize {
    let mut groups = Vec::new();
    for check in checks.iter_mut().filter(|check| check.role != Role::Unlimited) {
        if all_are_quotas || check.rule.is_some_and(|rule| rule.is_quota) {
            let identity = group_identity(&request.descriptors[check.position].entries);
            let group = groups.iter().position(|it| *it == identity).unwrap_or_else(|| {
                groups.push(identity);
                groups.len() - 1
            });
            if check.role == Role::Enforced {
                check.role = Role::Quota { group };
            }
        }
    }
    groups.len()
}

fn group_identity(entries: &[Entry]) -> Vec<&Entry> {
    let find = |key| entries.iter().find(|entry| entry.key == key && !entry.value.is_empty());
    let backend: Vec<_> = QUOTA_GROUP_KEYS.into_iter().filter_map(find).collect();
    if backend.is_empty() { entries.iter().collect() } else { backend }
}
