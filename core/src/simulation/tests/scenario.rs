//! What a seed stands for: a limiter, a fleet, its clients and a storm.
//!
//! A run is calm, stormy, and calm again. Some clients keep to one calm spell, where every promise
//! holds. Others go on throughout.

use std::fmt;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::api::limiter::Limiter;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::limit::options::{Algorithm, Mode, OnOutage};
use crate::limit::rate::Rate;
use crate::simulation::redis::{Cut, CutKind, Weather};
use crate::simulation::timeline::EPOCH;
use crate::store::settings::Settings;

/// Enough for the longest backoff, the calls that were queued, and the leases that were lost.
const RECOVERY: Micros = 4 * SECOND;
const CALM: Micros = 1500 * MILLISECOND;

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Start {
        node: usize,
        skew: i64,
    },
    Crash(usize),
    RestartEmpty(usize),
    /// Every primary's clock steps by this much.
    ShiftClock(i64),
    Weather(Weather),
    /// Looks at what each node knows of a client, a little after its last request.
    Audit(usize),
    Request {
        node: usize,
        client: usize,
        cost: u32,
    },
    /// The one request of a key that is no client's. They fill the tables and use up the budget.
    Visitor {
        node: usize,
        key: usize,
    },
}

#[derive(Debug)]
pub(super) struct Scenario {
    pub seed: u64,
    pub rates: String,
    pub algorithm: Algorithm,
    pub mode: Mode,
    pub on_outage: OnOutage,
    pub interval: Micros,
    pub timeout: Micros,
    /// If there are more clients than this, live keys are evicted.
    pub max_keys: usize,
    pub nodes: usize,
    /// The fleet's budget. If it is not the usual one, nodes pass their shares.
    pub fleet_updates: Option<u32>,
    pub visitors: usize,
    /// On each node.
    pub limiters: usize,
    pub primaries: usize,
    /// Whether several primaries are behind one address.
    pub hides_shards: bool,
    pub latency: Micros,
    pub start: Micros,
    pub storm: Range<Micros>,
    pub weather: Weather,
    pub cuts: Vec<Cut>,
    pub has_crash: bool,
    pub loses_data: bool,
    /// How far the store's clock steps in the storm.
    pub clock_step: i64,
    /// For each client, whether the storm spares it.
    pub is_calm: Vec<bool>,
    /// In order of time.
    pub steps: Vec<(Micros, Step)>,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    pub(super) fn new(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        // Every combination of the two comes up in any nine seeds.
        let (mode, algorithm) =
            (Mode::ALL[seed as usize % 3], Algorithm::ALL[seed as usize / 3 % 3]);
        let usual = if mode == Mode::Eventual { OnOutage::Local } else { OnOutage::Deny };
        let (requests, unit) =
            (pick(rng, &[1, 5, 20, 60, 150]), pick(rng, &[1, 1, 1, 13, 7_000_000]));
        let window = pick(rng, &[200, 1000, 1000, 3000, 3_600_000]);
        let mut rates = format!("{}/{window}ms", requests * unit);
        if algorithm == Algorithm::TokenBucket && rng.u8(..3) == 0 {
            rates += &format!(" burst {}", rng.u32(1..=3 * requests) * unit);
        }
        if rng.u8(..4) == 0 {
            rates += &format!("; {}/{}ms", rng.u32(1..=3 * requests) * unit, window * 3);
        }
        let start = EPOCH - rng.u64(..8 * SECOND);
        // Some storms are under way when the nodes start.
        let storm = start + if rng.u8(..8) == 0 { 0 } else { 2 * CALM };
        let mut scenario = Self {
            seed,
            rates,
            algorithm,
            mode,
            on_outage: if rng.u8(..4) == 0 { pick(rng, &OnOutage::ALL) } else { usual },
            interval: pick(rng, &[30, 100, 100, 100, 400]) * MILLISECOND,
            timeout: pick(rng, &[100, 250, 250]) * MILLISECOND,
            max_keys: if rng.u8(..10) == 0 { rng.usize(1..=3) } else { 64 },
            nodes: pick(rng, &[1, 2, 2, 3, 3, 5, 8]),
            primaries: pick(rng, &[1, 1, 1, 3]),
            fleet_updates: None,
            visitors: 0,
            limiters: pick(rng, &[1, 1, 2, 7]),
            hides_shards: rng.bool(),
            latency: pick(rng, &[50, 250, 500, 4000]),
            start,
            storm: storm..storm + pick(rng, &[0, 600, 2000, 3500]) * MILLISECOND,
            weather: Weather::default(),
            cuts: Vec::new(),
            has_crash: false,
            loses_data: false,
            clock_step: 0,
            is_calm: Vec::new(),
            steps: Vec::new(),
        };
        (0..scenario.nodes).for_each(|node| scenario.start_node(node, start, rng));
        let storm = scenario.storm.clone();
        let recovered = storm.end + if storm.is_empty() { CALM / 4 } else { RECOVERY };
        if !storm.is_empty() {
            scenario.brew(rng);
        }
        if storm.start > start {
            scenario.add_client(start + CALM / 4..start + CALM, true, requests, unit, rng);
        }
        for _ in 0..rng.usize(1..=3) {
            let during = start + CALM / 4..storm.end + CALM;
            scenario.add_client(during, storm.is_empty(), requests, unit, rng);
        }
        scenario.add_client(recovered..recovered + CALM, true, requests, unit, rng);
        let is_sensitive = scenario.loses_data || algorithm == Algorithm::TokenBucket;
        if !storm.is_empty() && rng.u8(..if is_sensitive { 2 } else { 6 }) == 0 {
            scenario.step_clock(rng);
        }
        if mode == Mode::Eventual && rng.bool() {
            scenario.fleet_updates = Some(pick(rng, &[1, 30, 300]));
            if !scenario.evicts() && rng.u8(..8) == 0 {
                scenario.add_visitors(start + CALM / 4..recovered + CALM, rng);
            }
        }
        scenario.steps.sort_by_key(|(time, _)| *time);
        scenario
    }

    fn start_node(&mut self, node: usize, at: Micros, rng: &mut Rng) {
        let most = pick(rng, &[0, 2_000, 30_000_000]);
        self.steps.push((at, Step::Start { node, skew: rng.i64(-most..=most) }));
    }

    fn brew(&mut self, rng: &mut Rng) {
        let storm = self.storm.clone();
        if rng.bool() {
            let [loss, resets, repeats, delays] = [(); 4].map(|()| pick(rng, &[0, 20, 200]));
            let longest_delay = pick(rng, &[5, 80, 600]) * MILLISECOND;
            self.weather = Weather { loss, resets, repeats, delays, longest_delay };
            self.steps.push((storm.start, Step::Weather(self.weather)));
            self.steps.push((storm.end, Step::Weather(Weather::default())));
        }
        let some =
            |count: usize, rng: &mut Rng| 0..if rng.bool() { count } else { rng.usize(1..=count) };
        for _ in 0..rng.usize(..3) {
            let from = if rng.bool() { storm.start } else { rng.u64(storm.clone()) };
            self.cuts.push(Cut {
                nodes: some(self.nodes, rng),
                primaries: some(self.primaries, rng),
                during: from..if rng.bool() { storm.end } else { rng.u64(from..storm.end) },
                kind: pick(rng, &[CutKind::Silent, CutKind::Refusing, CutKind::Frozen]),
            });
        }
        self.has_crash = rng.u8(..5) == 0;
        if self.has_crash {
            let (node, at) = (rng.usize(..self.nodes), rng.u64(storm.start + 1..storm.end));
            self.steps.push((at, Step::Crash(node)));
            self.start_node(node, rng.u64(at..storm.end), rng);
        }
        self.loses_data = rng.u8(..6) == 0;
        if self.loses_data {
            self.steps.push((rng.u64(storm), Step::RestartEmpty(rng.usize(..self.primaries))));
        }
    }

    /// If the store loses its data, it comes back with the other clock, and so with other post ids.
    fn step_clock(&mut self, rng: &mut Rng) {
        let size = pick(rng, &[150, 2_000, 10_000, 3_600_000, 400 * 86_400_000]) * MILLISECOND;
        self.clock_step = pick(rng, &[-1, -1, 1]) * size as i64;
        let restart = self.steps.iter().find(|(_, step)| matches!(step, Step::RestartEmpty(_)));
        let at = restart.map_or(rng.u64(self.storm.clone()), |(at, _)| *at);
        self.steps.push((at, Step::ShiftClock(self.clock_step)));
    }

    /// A client sends runs of requests, each at a pace of its own, to one node or to all.
    fn add_client(
        &mut self,
        during: Range<Micros>,
        is_calm: bool,
        requests: u32,
        unit: u32,
        rng: &mut Rng,
    ) {
        let client = self.is_calm.len();
        self.is_calm.push(is_calm);
        if is_calm {
            self.steps.push((during.end + self.news_delay(), Step::Audit(client)));
        }
        let count = (requests * pick(rng, &[1, 2, 4, 12]) / 2).clamp(3, 300);
        let (runs, largest) = (pick(rng, &[1, 3, 3, 6]), pick(rng, &[1, 1, 3]) * unit);
        for _ in 0..runs {
            let from = rng.u64(during.clone());
            let length = pick(rng, &[5 * MILLISECOND, 200 * MILLISECOND, 5 * SECOND]);
            let (until, sticks) = (during.end.min(from + length), rng.u8(..3) == 0);
            let favourite = rng.usize(..self.nodes);
            for _ in 0..count.div_ceil(runs) {
                let node = if sticks { favourite } else { rng.usize(..self.nodes) };
                let request = Step::Request { node, client, cost: rng.u32(unit..=largest) };
                self.steps.push((rng.u64(from..until), request));
            }
        }
    }

    fn add_visitors(&mut self, during: Range<Micros>, rng: &mut Rng) {
        (self.visitors, self.max_keys) = (pick(rng, &[1000, 3000]), 10_000);
        for key in self.is_calm.len()..self.is_calm.len() + self.visitors {
            let visit = Step::Visitor { node: rng.usize(..self.nodes), key };
            self.steps.push((rng.u64(during.clone()), visit));
        }
    }

    /// The most of a rate's cost that the fleet may leave waiting.
    pub(super) fn may_wait(&self, rate: Rate) -> u64 {
        self.fleet_updates.map_or(0, |_| rate.burst() / 10)
    }

    /// Until every node has heard of an admission, even one that waited for its interval, and
    /// whose notice waited for its moment.
    pub(super) fn news_delay(&self) -> Micros {
        self.interval + 6 * self.round_trip() + 120 * MILLISECOND
    }

    pub(super) fn restarts_after_a_step_back(&self) -> bool {
        let is_before = |(_, step): &&(Micros, Step)| !matches!(step, Step::ShiftClock(..0));
        self.steps.iter().skip_while(is_before).any(|(_, step)| matches!(step, Step::Start { .. }))
    }

    pub(super) fn evicts(&self) -> bool {
        self.max_keys < self.is_calm.len()
    }

    /// A watch on a bucket takes a place among the keys that a node has only heard about.
    pub(super) fn forgets_notices(&self) -> bool {
        let may_watch = self.algorithm == Algorithm::TokenBucket && self.fleet_updates.is_some();
        self.evicts() || may_watch && self.max_keys < 2 * self.is_calm.len()
    }

    /// The longest silence of the store that is not yet an outage.
    pub(super) fn longest_stall(&self) -> Micros {
        let waited = if self.mode == Mode::Eventual { 0 } else { self.timeout };
        waited + (2 * self.interval).max(100 * MILLISECOND)
    }

    pub(super) fn round_trip(&self) -> Micros {
        2 * (self.latency + self.latency / 5)
    }

    pub(super) fn settings(&self) -> Settings {
        let builder = Limiter::builder(&self.rates)
            .algorithm(self.algorithm)
            .mode(self.mode)
            .on_outage(self.on_outage)
            .sync_interval(Duration::from_micros(self.interval))
            .timeout(Duration::from_micros(self.timeout))
            .max_keys(self.max_keys);
        builder.check().unwrap().1
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rates, algorithm, mode, on_outage, nodes, primaries, max_keys, .. } = self;
        write!(f, "{mode} {algorithm} `{rates}`, on_outage {on_outage}, max_keys {max_keys}, ")?;
        write!(f, "{nodes} nodes, {primaries} primaries, {} cuts, ", self.cuts.len())?;
        write!(f, "{} limiters, {} visitors, ", self.limiters, self.visitors)?;
        write!(f, "budget {:?}, ", self.fleet_updates)?;
        write!(f, "clock step {} µs", self.clock_step)
    }
}
