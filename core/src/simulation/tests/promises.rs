//! The promises, each checked over a whole run.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::history::{Audit, Check, History};
use super::reference::Reference;
use super::scenario::Scenario;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::decision::Reason;
use crate::limit::options::{Algorithm, Mode, OnOutage};
use crate::limit::rate::Rate;
use crate::simulation::fleet::{Verdict, key_of};
use crate::simulation::redis::Cut;
use crate::simulation::timeline::EPOCH;

/// Each promise that does not apply to every run, and the fewest runs in a hundred it must judge.
pub(super) const QUOTAS: [(&str, usize); 13] = [
    ("known by every node", 15),
    ("known by a late node", 5),
    ("known after a storm", 1),
    ("not stored twice", 85),
    ("stored", 80),
    ("never over", 60),
    ("the bound on overshoot", 25),
    ("one node by itself", 25),
    ("refusals in calm weather", 75),
    ("refusals in a storm", 12),
    ("refusals across a step of the clock", 2),
    ("the limit across a step back", 2),
    ("outages are noticed", 7),
];

/// Returns the promises that had something to judge.
pub(super) fn check(scenario: &Scenario, history: &History) -> BTreeSet<&'static str> {
    let judged = RefCell::default();
    the_fleet_recovers_and_rests(scenario, history);
    let rates = scenario.settings().rates;
    for (number, checks) in history.checks.iter().enumerate() {
        let is_calm = scenario.is_calm[number];
        let offset = checks.first().map_or(0, |check| check.store_offset);
        let error = match is_calm || scenario.clock_step == 0 {
            true => checks.iter().filter_map(|check| check.clock_error).max().unwrap_or(0),
            // Only buckets are judged across a step, and they must go by the true time.
            false => scenario.timeout,
        };
        let reference = |&(rate, algorithm)| Reference { rate, algorithm, error, offset };
        let references = rates.iter().map(reference).collect();
        let client =
            Client { scenario, history, number, checks, is_calm, references, judged: &judged };
        client.checks_end_in_time();
        client.cost_is_stored_once();
        client.the_limit_holds();
        client.refusals_are_deserved();
        client.outages_follow_their_policy();
        client.the_fleet_knows_its_use();
    }
    judged.take()
}

fn the_fleet_recovers_and_rests(scenario: &Scenario, history: &History) {
    // One more starts after the traffic.
    let nodes = scenario.nodes as u64 + 1;
    for node in &history.end {
        let stats = &node.stats;
        assert!(stats.connected && stats.nodes == nodes && stats.unsent == 0, "{stats:?}");
        assert!(node.holds_no_credit, "{node:?}");
        // A stall that is too short to be an outage can hold cost back past a short window.
        let is_brief = |(rate, algorithm): &(Rate, Algorithm)| {
            *algorithm != Algorithm::TokenBucket
                && rate.window < scenario.interval + scenario.longest_stall()
        };
        let may_lapse =
            !scenario.storm.is_empty() && scenario.settings().rates.iter().any(is_brief);
        assert!(stats.dropped == 0 || scenario.evicts() || may_lapse, "{stats:?}");
    }
    // Rounds, reviews of leases, and a heartbeat with its probe and its reading of the time.
    let each_second = SECOND / scenario.interval + 8 + 8;
    assert!(history.idle_wakes <= nodes * each_second, "{} wakes at rest", history.idle_wakes);
    assert!(history.idle_load.messages <= nodes * 8, "{:?} at rest", history.idle_load);
    assert_eq!(history.idle_load.counters, 0, "counters are touched at rest");

    let [admitted, stored] = history.visitors;
    if !scenario.loses_data && scenario.clock_step == 0 {
        let lasts = |(rate, algorithm): &(Rate, Algorithm)| {
            *algorithm == Algorithm::SlidingWindow && rate.window > 60 * SECOND
        };
        // Before first contact, a node's own clock may put cost in any window.
        let is_sure = scenario.settings().rates.iter().all(lasts)
            && !scenario.has_crash
            && scenario.storm.start > scenario.start;
        assert!(stored == admitted || stored < admitted && !is_sure, "{stored} of {admitted}");
    }

    let seconds = (scenario.steps.last().unwrap().0 - scenario.start) / SECOND + 9;
    let most = nodes * seconds * 2 * each_second + 4 * scenario.steps.len() as u64;
    assert!(history.wakes <= most, "{} wakes, over {most}", history.wakes);
    // Unsent cost stays in the table, so a key has a few places in the queues however busy it is.
    // What a waiting check could not settle queues by the check.
    let unsettled = history.checks.iter().flatten().filter(|_| scenario.mode != Mode::Eventual);
    let most = 2 * (8 * scenario.is_calm.len() + scenario.visitors + unsettled.count());
    assert!(history.most_queued <= most, "{} were queued, over {most}", history.most_queued);
}

struct Client<'a> {
    scenario: &'a Scenario,
    history: &'a History,
    number: usize,
    checks: &'a [Check],
    is_calm: bool,
    references: Vec<Reference>,
    judged: &'a RefCell<BTreeSet<&'static str>>,
}

fn cost_of(verdicts: &[Verdict]) -> u64 {
    verdicts.iter().map(|verdict| u64::from(verdict.cost)).sum()
}

impl Client<'_> {
    fn judges(&self, promise: &'static str) {
        self.judged.borrow_mut().insert(promise);
    }

    fn meets_a_step(&self) -> bool {
        !self.is_calm && self.scenario.clock_step != 0
    }

    fn verdicts(&self, keep: impl Fn(&Check) -> bool) -> Vec<Verdict> {
        self.checks.iter().filter(|check| keep(check)).map(|check| check.verdict).collect()
    }

    fn admitted(&self) -> Vec<Verdict> {
        self.verdicts(|check| check.verdict.decision.allowed)
    }

    /// Admissions, and refusals that waited in a storm, which may have timed out.
    fn maybe_charged(&self) -> Vec<Verdict> {
        self.verdicts(|Check { verdict, .. }| {
            let was_answered = verdict.decision.reason == Some(Reason::OverLimit)
                && self.scenario.on_outage == OnOutage::Deny;
            verdict.decision.allowed
                || (verdict.ended > verdict.began && !self.is_calm && !was_answered)
        })
    }

    fn keeps_its_data(&self) -> bool {
        // A step forward expires keys, and any step moves the windows.
        let outlasts_step =
            self.scenario.clock_step < 0 && self.scenario.algorithm == Algorithm::TokenBucket;
        self.is_calm || !self.scenario.loses_data && (outlasts_step || !self.meets_a_step())
    }

    fn is_always_placed_in_time(&self) -> bool {
        self.checks
            .iter()
            .all(|check| check.clock_error.is_some() || !check.verdict.decision.allowed)
    }

    fn checks_end_in_time(&self) {
        let Scenario { mode, timeout, .. } = *self.scenario;
        for check in self.checks {
            let most = if mode == Mode::Eventual || check.in_outage { 0 } else { timeout };
            assert!(
                check.verdict.ended - check.verdict.began <= most,
                "waited too long: {check:?}"
            );
            if self.is_calm {
                let is_reachable = check.verdict.decision.reason != Some(Reason::StoreUnreachable);
                assert!(is_reachable && !check.in_outage, "an outage in calm weather: {check:?}");
                let is_aligned = |error| error <= 4 * self.scenario.round_trip();
                assert!(check.clock_error.is_some_and(is_aligned), "the clock is off: {check:?}");
            }
        }
    }

    fn cost_is_stored_once(&self) {
        let (scenario, admitted) = (self.scenario, cost_of(&self.admitted()) as i64);
        let most = (cost_of(&self.maybe_charged()) + self.history.cut_short[self.number]) as i64;
        for Reference { rate, algorithm, .. } in &self.references {
            let stored =
                self.history.charged.get(&(self.number, rate.window)).map_or(0, |cost| *cost);
            let story =
                format!("client {}, {rate}: {stored} stored, {admitted} admitted", self.number);
            // Credit that a storm or an eviction loses stays charged, and so does the drained part
            // of an undone charge.
            let may_lose_credit = scenario.mode == Mode::Leased
                && (!self.is_calm || scenario.evicts() || self.undoes_in_a_bucket());
            // A long step forward expires the epoch and the numbers that tell a repeat.
            let may_be_restored = (scenario.loses_data || scenario.clock_step > 60 * SECOND as i64)
                && self
                    .checks
                    .iter()
                    .any(|check| check.verdict.began < scenario.storm.end + 2 * SECOND);
            if !may_be_restored && !may_lose_credit {
                self.judges("not stored twice");
                assert!(stored <= most, "stored twice: {story}");
            }
            // The count of a window that is long over is no longer sent.
            let held_up = if self.is_calm { scenario.interval + self.delay() } else { 60 * SECOND };
            let meets_an_edge = self.checks.first().is_some_and(|it| it.verdict.began < EPOCH);
            let waiting_cost_lapses = match algorithm {
                Algorithm::TokenBucket => true,
                Algorithm::FixedWindow => rate.window < 60 * SECOND || meets_an_edge,
                Algorithm::SlidingWindow => rate.window < 60 * SECOND,
            };
            // A node that is killed loses what it had waiting.
            let may_lose_waiting = waiting_cost_lapses || scenario.has_crash;
            let waiting = if may_lose_waiting { scenario.may_wait(*rate) } else { 0 };
            let may_lapse = match algorithm {
                Algorithm::TokenBucket => waiting > 0,
                _ => rate.window < held_up,
            };
            // Each window can end with as much waiting as the fleet may have.
            let began = || self.checks.iter().map(|check| check.verdict.began);
            let span = began().max().unwrap_or(0) - began().min().unwrap_or(0);
            let lapsed = (waiting * (span / rate.window + 2)) as i64;
            let is_sure = self.is_calm
                || (!scenario.has_crash && self.is_always_placed_in_time())
                    && (scenario.mode == Mode::Eventual || scenario.on_outage == OnOutage::Deny);
            if is_sure && !may_lapse && self.keeps_its_data() && !scenario.evicts() {
                self.judges("stored");
                assert!(stored + lapsed >= admitted, "never stored: {story}");
            }
        }
    }

    fn undoes_in_a_bucket(&self) -> bool {
        self.references.len() > 1 && self.scenario.algorithm == Algorithm::TokenBucket
    }

    /// The time until the other nodes can hear of an admission: a call in flight, those queued
    /// behind it, the flush itself, and a wait for the budget.
    fn delay(&self) -> Micros {
        let shards = if self.scenario.primaries > 1 { self.scenario.is_calm.len() } else { 1 };
        (3 + (shards * self.references.len()) as u64) * self.scenario.round_trip() + 2 * MILLISECOND
    }

    fn the_limit_holds(&self) {
        let Scenario { mode, on_outage, nodes, .. } = *self.scenario;
        let admitted = self.admitted();
        let is_exact = mode != Mode::Eventual && (self.is_calm || on_outage == OnOutage::Deny);
        if !self.keeps_its_data() || (self.scenario.evicts() && !is_exact) {
            return;
        }
        if is_exact && self.meets_a_step() {
            return self.stays_within(&admitted, |_| 0, "the limit across a step back");
        }
        if is_exact {
            return self.stays_within(&admitted, |_| 0, "never over");
        }
        if self.is_calm {
            let largest = admitted.iter().map(|verdict| u64::from(verdict.cost)).max().unwrap_or(0);
            let just_before = |last: usize| {
                let is_heard = |other: &Verdict| other.began + self.delay() < admitted[last].began;
                cost_of(&admitted[admitted.partition_point(is_heard)..=last])
            };
            let (nodes, in_flight) = (nodes as u64, (0..admitted.len()).map(just_before).max());
            let bound = |rate: Rate| {
                // No node admits more than a burst at once, but each refills until it hears.
                let (burst, is_bucket) =
                    (rate.burst(), self.scenario.algorithm == Algorithm::TokenBucket);
                let refill =
                    if is_bucket { (rate.limit() * self.delay()).div_ceil(rate.window) } else { 0 };
                // As a key fills, the step comes down to one request.
                let waiting = if is_bucket { self.scenario.may_wait(rate) } else { 0 };
                (nodes * largest + in_flight.unwrap_or(0) + waiting)
                    .min((nodes - 1) * (burst + refill))
            };
            self.stays_within(&admitted, bound, "the bound on overshoot");
        }
        // Under `divide` a bucket's late cost is an estimate that errs in the client's favour.
        let is_estimated = on_outage == OnOutage::Divide
            && !self.is_calm
            && self.scenario.algorithm == Algorithm::TokenBucket;
        if mode == Mode::Eventual && self.is_always_placed_in_time() && !is_estimated {
            let processes: BTreeSet<_> = self.checks.iter().map(|it| it.process).collect();
            for process in processes {
                let own = self
                    .verdicts(|check| check.process == process && check.verdict.decision.allowed);
                self.stays_within(&own, |_| 0, "one node by itself");
            }
        }
    }

    fn stays_within(
        &self,
        admitted: &[Verdict],
        overshoot: impl Fn(Rate) -> u64,
        promise: &'static str,
    ) {
        for reference in &self.references {
            let most = reference.rate.burst() + overshoot(reference.rate);
            for (used, verdict) in reference.least_used(admitted).into_iter().zip(admitted) {
                self.judges(promise);
                assert!(
                    used <= most,
                    "{promise}: {used} used of {most}, {reference:?}, {verdict:?}"
                );
            }
        }
    }

    fn refusals_are_deserved(&self) {
        let Scenario { mode, on_outage, interval, timeout, weather, .. } = *self.scenario;
        let mut refusals =
            self.verdicts(|it| it.verdict.decision.reason == Some(Reason::OverLimit));
        let is_whole = !self.scenario.loses_data && !self.scenario.has_crash;
        // What a refusal may overestimate: the refill over `delay`, and `spare` in a hundred.
        let (delay, spare) = match (mode, on_outage) {
            (Mode::Strict, _) if self.is_calm => (0, 0),
            (Mode::Strict, OnOutage::Deny) if is_whole => {
                (self.scenario.storm.end - self.scenario.storm.start + weather.longest_delay, 0)
            }
            (Mode::Eventual, _) if self.is_calm => (interval + self.delay(), 0),
            (Mode::Leased, _) if self.is_calm && !self.scenario.evicts() => {
                (1200 * MILLISECOND, 50)
            }
            // A key that has been refused keeps only a share, so the first refusal is the test.
            (Mode::Eventual, OnOutage::Local)
                if !self.scenario.loses_data && self.is_always_placed_in_time() =>
            {
                refusals.truncate(1);
                (2 * interval + timeout + weather.longest_delay + self.delay(), 0)
            }
            _ => return,
        };
        let (promise, delay) = match self.scenario.clock_step.unsigned_abs() {
            _ if self.is_calm => ("refusals in calm weather", delay),
            0 => ("refusals in a storm", delay),
            _ if self.scenario.algorithm != Algorithm::TokenBucket => return,
            // Nodes learn of it up to a heartbeat apart. A short step can pass for idleness, and a
            // node that starts after one cannot tell how long a bucket was idle.
            step => {
                let is_unseen = step <= 2 * SECOND || self.scenario.restarts_after_a_step_back();
                let lost = if is_unseen { step } else { SECOND };
                ("refusals across a step of the clock", delay + lost)
            }
        };
        let charged = self.maybe_charged();
        for refusal in refusals {
            self.judges(promise);
            let is_full = |reference: &Reference| {
                let used = reference.most_used(&charged, &refusal, delay);
                100 * (used + u64::from(refusal.cost)) > (100 - spare) * reference.rate.burst()
            };
            assert!(self.references.iter().any(is_full), "wrongly refused: {refusal:?}");
        }
    }

    /// To within a quarter of what remains, or half while cost waits, and so exactly once it is
    /// used up.
    fn the_fleet_knows_its_use(&self) {
        let scenario = self.scenario;
        if scenario.mode != Mode::Eventual || scenario.forgets_notices() {
            return;
        }
        let began = self.checks.first().map_or(0, |check| check.verdict.began);
        for audit in self.history.audits.iter().filter(|audit| audit.client == self.number) {
            let Audit { at, node, table, is_late, known_left, left: [first, last], .. } = *audit;
            let (least, most) = (first.min(last), first.max(last));
            let storm = &scenario.storm;
            let is_calm =
                self.is_calm && (storm.is_empty() || at < storm.start || began > storm.end);
            // A node that dies can take a notice with it, though not a record. Cost that a storm
            // holds up past its sliding window is in neither.
            let is_whole = !scenario.loses_data
                && scenario.clock_step == 0
                && (is_late || !scenario.has_crash)
                && match scenario.algorithm {
                    Algorithm::TokenBucket => true,
                    // Before first contact, a node's own clock may put cost in a window yet to
                    // come.
                    Algorithm::FixedWindow => self.is_always_placed_in_time(),
                    Algorithm::SlidingWindow => false,
                };
            if !is_calm && !is_whole {
                continue;
            }
            if 5 * most < 4 * self.references[table].rate.burst() {
                self.judges(match (is_late, is_calm) {
                    (true, _) => "known by a late node",
                    (_, true) => "known by every node",
                    _ => "known after a storm",
                });
            }
            // A bucket's use is rounded up, so two that are close can round apart.
            let rounding = u64::from(scenario.algorithm != Algorithm::FixedWindow);
            // A node also knows the cost that it has waiting, and the store lacks that of all
            // nodes.
            let waiting = scenario.may_wait(self.references[table].rate);
            let margin = if waiting > 0 { most / 2 } else { most / 4 };
            let close =
                (least - least / 4).saturating_sub(rounding + waiting)..=most + margin + rounding;
            assert!(close.contains(&known_left), "node {node} does not know: {audit:?}");
        }
    }

    fn outages_follow_their_policy(&self) {
        let scenario = self.scenario;
        let primary =
            Digest::of(&key_of(self.number / scenario.limiters)).tag() * scenario.primaries / 64;
        for check in self.checks {
            let Verdict { node, began, decision, .. } = check.verdict;
            // A node with nothing to send learns of an outage from its probe, once a second.
            let noticed = SECOND + scenario.longest_stall() + 50 * MILLISECOND;
            let is_plain = |cut: &Cut| {
                (cut.during.start + noticed..cut.during.end).contains(&began)
                    && cut.nodes.contains(&node)
                    && cut.primaries.contains(&primary)
            };
            if scenario.primaries == 1 && !scenario.has_crash && scenario.cuts.iter().any(is_plain)
            {
                self.judges("outages are noticed");
                assert!(check.in_outage, "the outage went unnoticed: {check:?}");
            }
            if scenario.on_outage != OnOutage::Deny {
                assert_ne!(decision.reason, Some(Reason::StoreUnreachable), "{check:?}");
            } else if check.in_outage && scenario.mode != Mode::Leased {
                assert!(!decision.allowed, "admitted in an outage: {check:?}");
            }
        }
    }
}
