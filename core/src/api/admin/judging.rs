//! What a key has used, by the rate that applies to it.

use std::time::Duration;

use super::naming::Client;
use super::store::Admin;
use crate::api::client_counts::keep_tightest;
use crate::api::limiter::intern;
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::key_prefix::route_of;
use crate::limit::control::{Access, Cause, Control, EVERY_KEY, Effect};
use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::limit::rule::Rule;
use crate::limit::state::Merge;
use crate::store::inspect::{Listing, Reading, Status};

impl Admin {
    /// What a key has used of each of a limiter's rates. Under `per_route`, each status is that of
    /// the route with the least left.
    ///
    /// It is judged by its override, or else the rate last applied to it. Where nodes differ and the
    /// store cannot tell which that was, it is the lowest that its use is within.
    pub fn status(&self, name: &str, client: impl Client) -> Result<Vec<Status>, Error> {
        self.status_in(&self.find(name)?, client)
    }

    /// [`status`](Self::status) for a limiter from [`list`](Self::list).
    pub fn status_in(&self, limiter: &Listing, client: impl Client) -> Result<Vec<Status>, Error> {
        self.with_counts(limiter, client, |targets| {
            let client = targets[0].subject;
            let (controls, now) = self.controls_affecting(limiter, targets)?;
            let (mut statuses, mut blocked_for) = (Vec::<Status>::new(), Duration::ZERO);
            for (target, readings) in targets.iter().zip(self.inspector()?.read(limiter, targets)?)
            {
                let subjects = [target.subject, client];
                let judged =
                    readings.iter().map(|it| status(limiter, it, subjects, &controls, now));
                if target.subject == client {
                    statuses = judged.collect();
                    blocked_for = statuses.first().map_or(Duration::ZERO, |it| it.blocked_for);
                } else if let Some(route) = target.key.and_then(route_of) {
                    keep_tightest(&mut statuses, blocked_for, intern(route), judged);
                }
            }
            Ok(statuses)
        })
    }
}

/// The status of one count, under the controls on it. `subjects` are the count's own subject and
/// its client's.
fn status(
    limiter: &Listing,
    reading: &Reading,
    subjects: [Digest; 2],
    controls: &[Control],
    now: Micros,
) -> Status {
    let (window, algorithm) = (reading.rate.window, reading.algorithm);
    let imposed = |subject| {
        let quota = Quota::of(imposed_on(controls, subject, reading)?, algorithm).ok()?;
        let usual = || reading.own.or(Quota::of(reading.rate, algorithm).ok()).unwrap_or(quota);
        Some(quota.in_place_of(usual, algorithm).rate(window, algorithm))
    };
    let own = reading.own.map(|quota| quota.rate(window, algorithm));
    let rate = subjects.into_iter().find_map(imposed).unwrap_or_else(|| {
        let usual =
            own.or_else(|| imposed(EVERY_KEY)).unwrap_or_else(|| nodes_rate(limiter, reading));
        let caps = controls.iter().filter(|it| matches!(it.effect, Effect::AtMost(_)));
        let cap = caps.flat_map(|it| it.effect.rates()).find(|cap| cap.window == window);
        let quotas = cap
            .and_then(|cap| Quota::of(usual, algorithm).ok().zip(Quota::of(*cap, algorithm).ok()));
        quotas.map_or(usual, |(usual, cap)| usual.at_most(cap, algorithm).rate(window, algorithm))
    });
    let status = judge(reading, rate);
    match access(subjects, controls, now) {
        Access::Exempt => Status { retry_after: Duration::ZERO, ..status },
        Access::BlockedUntil(ends) => status.blocked(ends.saturating_sub(now)),
    }
}

/// Ranks the blocks and exemptions for [`Access::of`]. Networks in `controls` must be in order from
/// the narrowest.
fn access(subjects: [Digest; 2], controls: &[Control], now: Micros) -> Access {
    let ranked = |control: &Control| {
        let own = subjects.iter().position(|subject| *subject == control.subject);
        let (rank, is_exempt) = match control.effect {
            Effect::Network { is_exempt, .. } => (4, is_exempt),
            Effect::Block(Cause::Ban) => (5 + own?, false),
            Effect::Block(_) => (2 * own?, false),
            Effect::Exempt => (2 * own? + 1, true),
            _ => return None,
        };
        Some((rank, (control.ends, is_exempt)))
    };
    let mut ranked: Vec<_> = controls.iter().filter_map(ranked).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    Access::of(ranked.into_iter().map(|(_, control)| control), now)
}

fn imposed_on(controls: &[Control], subject: Digest, reading: &Reading) -> Option<Rate> {
    controls.iter().filter(|it| it.subject == subject).find_map(|control| match &control.effect {
        Effect::Rate(rates) => rates.iter().copied().find(|it| it.window == reading.rate.window),
        _ => None,
    })
}

/// Chooses among the live nodes' rates: the one that the store recorded, or else the lowest that
/// the key's use is within.
fn nodes_rate(limiter: &Listing, reading: &Reading) -> Rate {
    let rates = limiter.nodes.iter().flat_map(|node| &node.rates);
    let rates =
        rates.filter(|(rate, by)| (rate.window, *by) == (reading.rate.window, reading.algorithm));
    let mut rates: Vec<_> = rates.map(|(rate, _)| *rate).chain([reading.rate]).collect();
    rates.sort_by_key(|rate| rate.burst());
    let recorded = rates.iter().find(|rate| Some(rate.limit()) == reading.limit);
    let used = judge(reading, reading.rate).used;
    let within = || rates.iter().find(|rate| used > 0 && used <= rate.burst());
    *recorded.or_else(within).or(rates.last().filter(|_| used > 0)).unwrap_or(&reading.rate)
}

fn judge(Reading { algorithm, period, usage, .. }: &Reading, rate: Rate) -> Status {
    let quota = Quota::of(rate, *algorithm).unwrap_or_default();
    let rule = Rule::new(*algorithm, period, quota, 0, usage.at, false);
    Status::of(rate, *algorithm, &rule, rule.learn(0, *usage, Merge::Replace, usage.at))
}
