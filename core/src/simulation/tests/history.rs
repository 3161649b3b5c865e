//! Running a scenario, and what was seen on the way.

use std::collections::BTreeMap;

use super::scenario::{Scenario, Step};
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::decision::{Decision, Reason};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::simulation::fleet::{Fleet, Load, Verdict};
use crate::simulation::redis::{MEMBERSHIP_HORIZON, RedisFleet};
use crate::store::redis::protocol::CounterSpec;
use crate::store::stats::Stats;

/// Enough for idle credit to go back and for the last counts to land.
const WINDING_DOWN: Micros = 3 * SECOND;
/// Enough for a dead node to be deregistered.
const MOURNING: Micros = 5 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Check {
    pub verdict: Verdict,
    /// Which run of its node made it.
    pub process: u64,
    /// Whether its node had declared the key's part of the store out when it began.
    pub in_outage: bool,
    pub nodes_known: u32,
    /// How far its node's clock was from the store's, unless it had yet to learn that.
    pub clock_error: Option<Micros>,
    /// How far the store's clock was ahead of the true time.
    pub store_offset: i64,
}

/// What one node knew of one rate of a client, beside what the store had.
#[derive(Clone, Copy, Debug)]
pub(super) struct Audit {
    pub at: Micros,
    pub client: usize,
    pub node: usize,
    pub table: usize,
    /// Whether the node started after all of the traffic.
    pub is_late: bool,
    pub known_left: u64,
    /// At the two ends of what the node's clock may be off by.
    pub left: [u64; 2],
}

pub(super) struct History {
    pub audits: Vec<Audit>,
    /// For each client, in the order in which they ended.
    pub checks: Vec<Vec<Check>>,
    /// For each client, the cost of checks whose node crashed under them.
    pub cut_short: Vec<u64>,
    /// By client and window length, what the store was charged.
    pub charged: BTreeMap<(usize, Micros), i64>,
    /// How many visitors were admitted, and how many the store has in the longest window.
    pub visitors: [i64; 2],
    /// The most that any node had queued at once.
    pub most_queued: usize,
    pub end: Vec<NodeAtEnd>,
    /// Over a second with no traffic.
    pub idle_wakes: u64,
    pub idle_load: Load,
    pub wakes: u64,
}

#[derive(Debug)]
pub(super) struct NodeAtEnd {
    pub stats: Stats,

    pub holds_no_credit: bool,
}

struct Run {
    fleet: RedisFleet,
    /// Checks that have begun, by node, client, start and cost.
    open: BTreeMap<(usize, usize, Micros, u32), Vec<Check>>,
    checks: Vec<Vec<Check>>,
    most_queued: usize,
    audits: Vec<Audit>,
    visitors_admitted: i64,
}

impl Run {
    fn audit(&mut self, client: usize, nodes: std::ops::Range<usize>, is_late: bool) {
        let ((limiter, key), store_now) = (self.fleet.place(client), self.fleet.time_on(0));
        for node in nodes {
            let (Some(host), Some(error)) =
                (self.fleet.host(node).cloned(), self.clock_error(node))
            else {
                continue;
            };
            for (number, table) in host.limiters[limiter].rate_set.tables.iter().enumerate() {
                let (known, _): (Decision, _) = Request::new(&key, 1, Intent::Peek)
                    .check(number, table)
                    .decide(&key, Intent::Peek, false);
                let ((counters, digest), spec) =
                    (self.fleet.counters(client), CounterSpec::of(table));
                let left = [store_now - error, store_now + error]
                    .map(|at| counters.left(&spec, digest, at));
                self.audits.push(Audit {
                    at: self.fleet.now(),
                    client,
                    node,
                    table: number,
                    is_late,
                    known_left: known.remaining,
                    left,
                });
            }
        }
    }

    fn clock_error(&self, node: usize) -> Option<Micros> {
        let host = self.fleet.host(node).filter(|host| host.node.borrow().knows_the_time())?;
        Some(host.limiters[0].rate_set.clock().unix(host.uptime()).abs_diff(self.fleet.time_on(0)))
    }

    fn request(&mut self, node: usize, client: usize, cost: u32) {
        let Some(host) = self.fleet.host(node) else { return };
        let (limiter, key) = self.fleet.place(client);
        let (now, signals) = (self.fleet.now(), host.signals(limiter));
        let clock_error = self.clock_error(node);
        let decision = Decision::UNLIMITED;
        self.open.entry((node, client, now, cost)).or_default().push(Check {
            verdict: Verdict { node, client, cost, began: now, ended: now, decision },
            process: host.id,
            in_outage: signals.is_down(Digest::of(&key)),
            nodes_known: signals.nodes(),
            clock_error,
            store_offset: self.fleet.clock_offsets[0],
        });
        self.most_queued = self.most_queued.max(host.node.borrow_mut().queued());
        self.fleet.check(node, client, cost);
    }

    fn run_until(&mut self, time: Micros) {
        self.fleet.run_until(time);
        for verdict in self.fleet.take_verdicts() {
            let Verdict { node, client, began, cost, .. } = verdict;
            if client >= self.checks.len() {
                assert_ne!(verdict.decision.reason, Some(Reason::OverLimit), "{verdict:?}");
                self.visitors_admitted += i64::from(verdict.decision.allowed);
                continue;
            }
            let mut check = self.open.get_mut(&(node, client, began, cost)).unwrap().pop().unwrap();
            check.verdict = verdict;
            // The clock may have been set while the check waited.
            if verdict.ended > began {
                check.clock_error = check.clock_error.max(self.clock_error(node));
            }
            self.checks[client].push(check);
        }
    }
}

impl History {
    pub(super) fn of(scenario: &Scenario) -> Self {
        let Scenario { primaries, latency, start, seed, nodes, .. } = *scenario;
        let mut fleet = RedisFleet::new(&scenario.settings(), primaries, latency, start, seed);
        fleet.network.cuts.clone_from(&scenario.cuts);
        (fleet.limiters, fleet.hides_shards) = (scenario.limiters, scenario.hides_shards);
        fleet.config.fleet_updates = scenario.fleet_updates.unwrap_or(fleet.config.fleet_updates);
        let clients = scenario.is_calm.len();
        let mut run = Run {
            fleet,
            open: BTreeMap::new(),
            checks: vec![Vec::new(); clients],
            most_queued: 0,
            audits: Vec::new(),
            visitors_admitted: 0,
        };
        for &(time, step) in &scenario.steps {
            run.run_until(time);
            match step {
                Step::Start { node, skew } => run.fleet.start(node, skew).unwrap(),
                Step::Crash(node) => run.fleet.crash(node),
                Step::RestartEmpty(primary) => run.fleet.restart_empty(primary),
                Step::ShiftClock(by) => run.fleet.clock_offsets.fill(by),
                Step::Weather(weather) => run.fleet.network.weather = weather,
                Step::Audit(client) => run.audit(client, 0..nodes, false),
                Step::Request { node, client, cost } => run.request(node, client, cost),
                Step::Visitor { node, key } => run.fleet.check(node, key, 1),
            }
        }
        (0..clients).for_each(|client| run.audit(client, 0..nodes, false));
        run.fleet.start(nodes, 0).unwrap();
        // On a Cluster it reads each tag's records by itself, a few at a time.
        let reads = if primaries > 1 { 8 * scenario.limiters as u64 } else { 1 };
        // Many records take more calls, and turns of 20 µs for each record of each rate.
        let (calls, turns) = (scenario.visitors as u64 / 64, scenario.visitors as u64 * 20);
        run.run_until(run.fleet.now() + (6 + reads + calls) * scenario.round_trip() + turns);
        (0..clients).for_each(|client| run.audit(client, nodes..nodes + 1, true));
        // After a short step back, a dead node stays registered until the time is made up.
        let back =
            u64::try_from(-scenario.clock_step).ok().filter(|back| *back < MEMBERSHIP_HORIZON);
        let mourning = if scenario.has_crash { MOURNING + back.unwrap_or(0) } else { 0 };
        for node in (0..nodes).filter(|_| scenario.fleet_updates.is_some()) {
            for limiter in 0..scenario.limiters {
                run.fleet.run(node, async move |host| {
                    host.verbs(limiter).flush(host.uptime() + WINDING_DOWN).await.unwrap()
                });
            }
        }
        run.run_until(run.fleet.now() + WINDING_DOWN + mourning);
        assert_eq!(run.fleet.waiting_checks(), 0, "a check or a renewal never ended");

        let Run { mut fleet, open, checks, most_queued, audits, visitors_admitted } = run;
        let mut end = Vec::new();
        for node in 0..=nodes {
            fleet.with_host(node, |host| {
                for limiter in &host.limiters {
                    let mut stats = Stats::default();
                    host.input(|node, now| node.report(limiter.id, &mut stats, now));
                    end.push(NodeAtEnd { stats, holds_no_credit: limiter.holds_no_credit() });
                }
            });
            fleet.run(node, async |host| {
                host.verbs(0).flush(host.uptime() + SECOND / 2).await.unwrap()
            });
        }
        let (wakes, load) = (fleet.wakes, fleet.load());
        fleet.run_until(fleet.now() + SECOND);
        let mut charged = BTreeMap::new();
        for client in 0..clients {
            let (counters, digest) = fleet.counters(client);
            let of_client = counters.charged.iter().filter(|((of, _), _)| *of == digest);
            charged.extend(of_client.map(|((_, window), cost)| ((client, *window), *cost)));
        }
        let mut visitors = [visitors_admitted, 0];
        for key in clients..clients + scenario.visitors {
            let (counters, digest) = fleet.counters(key);
            let longest = counters.charged.range((digest, 0)..=(digest, Micros::MAX)).next_back();
            visitors[1] += longest.map_or(0, |(_, cost)| *cost);
        }
        let mut cut_short = vec![0; clients];
        for Check { verdict, .. } in open.values().flatten() {
            cut_short[verdict.client] += u64::from(verdict.cost);
        }
        let Load { messages, counters } = fleet.load();
        Self {
            checks,
            cut_short,
            charged,
            visitors,
            audits,
            most_queued,
            end,
            idle_wakes: fleet.wakes - wakes,
            idle_load: Load {
                messages: messages - load.messages,
                counters: counters - load.counters,
            },
            wakes,
        }
    }
}
