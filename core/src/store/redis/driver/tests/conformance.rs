//! The scripts on a real Redis against the simulation's model, and the model against the tables.
//!
//! Time is what the calls say it is. The server's own clock only expires keys, and every key here
//! has at least a minute to live.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate_testkit::{PATIENCE, Redis};

use super::wire::Wire;
use crate::api::limiter::Limiter;
use crate::base::clock::{MILLISECOND, ManualClock, Micros, SECOND};
use crate::base::digest::{Digest, TAGS};
use crate::limit::options::Algorithm;
use crate::limit::period::{Period, Zone};
use crate::limit::quota::Quota;
use crate::limit::rate::{DAY, MAX_QUOTA, MONTH, Rate, WEEK};
use crate::limit::state::Usage;
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::simulation;
use crate::simulation::Model;
use crate::store::redis::client::{Address, Client};
use crate::store::redis::protocol::{
    Ask, AskAttempt, Batch, BatchEntry, Beat, Call, Caller, Change, CounterSpec, LeaseAsk, Pages,
    RateListing, Reply, Section,
};

const YEAR: Micros = 366 * 86_400 * SECOND;
/// 20 February 2028: a leap day and the changes to daylight time are near.
const START: Micros = 21_234 * DAY;
const ZONES: [&str; 5] =
    ["UTC", "Europe/Berlin", "America/Havana", "Australia/Lord_Howe", "Asia/Kathmandu"];
const WINDOWS: [Micros; 9] =
    [MILLISECOND, 7 * MILLISECOND, SECOND, 3600 * SECOND, DAY, WEEK, MONTH, MONTH, YEAR - SECOND];
const SLACK: Micros = 60 * SECOND;

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// Up to `most`, with small numbers and both ends likely.
fn up_to(most: u64, rng: &mut Rng) -> u64 {
    let choices = [0, 1, most, rng.u64(..=most), rng.u64(..=most / 8), rng.u64(..=most / 8)];
    pick(rng, &choices).min(most)
}

fn any_rate(rng: &mut Rng, window: Micros, algorithm: Algorithm) -> Rate {
    let largest = if algorithm == Algorithm::FixedWindow { MAX_QUOTA } else { u32::MAX.into() };
    let mut amount = || -> u64 {
        let any = rng.u64(1..=largest);
        pick(rng, &[1, 7, 1000, 1 << 26, any, largest - 4, largest])
    };
    let (limit, burst) = (amount(), amount());
    let has_burst = algorithm == Algorithm::TokenBucket && burst != limit && rng.bool();
    let billing_day = if window == MONTH { pick(rng, &[1, 1, 17, 29, 30, 31]) } else { 0 };
    Rate { limit, window, burst: has_burst.then_some(burst), billing_day }
}

fn any_terms(rng: &mut Rng, window: Micros) -> CounterSpec {
    let algorithm =
        if window == MONTH { Algorithm::FixedWindow } else { pick(rng, &Algorithm::ALL) };
    let zone = (rng.u8(..4) > 0).then(|| Zone::named(pick(rng, &ZONES)).unwrap());
    let period = Period::new(window, algorithm, zone.as_ref());
    CounterSpec { rate: any_rate(rng, window, algorithm), algorithm, period }
}

/// The limiter's rate, and two from `with_rate`.
fn any_plans(rng: &mut Rng, spec: &CounterSpec) -> [Option<Quota>; 3] {
    let mut own =
        || Quota::of(any_rate(rng, spec.rate.window, spec.algorithm), spec.algorithm).ok();
    [None, own(), own()]
}

/// Shortest window first.
fn any_rates(rng: &mut Rng) -> Vec<CounterSpec> {
    let windows = [pick(rng, &WINDOWS), YEAR];
    windows[..rng.usize(1..=2)].iter().map(|window| any_terms(rng, *window)).collect()
}

/// A call, kept so that it can be repeated or arrive late.
#[derive(Clone, Debug)]
enum Sent {
    Call(Call),
    Ask(Ask, Caller, bool),
}

struct Pair<'r> {
    redis: &'r Redis,
    client: &'r Client,
    model: Model,
    wires: &'r [Wire; 2],
    name: Arc<str>,
    spec: Vec<CounterSpec>,
    /// For each rate.
    plans: Vec<[Option<Quota>; 3]>,
    /// The one that calls bring until it next changes.
    plan: usize,
    digests: [Digest; 2],
    now: Micros,
    /// Numbers every batch, ask and lease, so that each series grows.
    calls: u64,
    /// The last grant, so that some asks keep or return just that.
    granted: u32,
    started: Instant,
    rng: Rng,
}

impl<'r> Pair<'r> {
    fn new(redis: &'r Redis, (client, wires): (&'r Client, &'r [Wire; 2]), seed: u64) -> Self {
        let (mut rng, mut model) = (Rng::with_seed(seed), Model::default());
        model.ignores_clock = true;
        let spec = any_rates(&mut rng);
        Self {
            redis,
            model,
            client,
            wires,
            name: format!("seed{seed}").into(),
            plans: spec.iter().map(|spec| any_plans(&mut rng, spec)).collect(),
            plan: 0,
            spec,
            digests: [(); 2].map(|()| Digest(rng.u128(..))),
            now: START + rng.u64(..40 * DAY),
            calls: 0,
            granted: 0,
            started: Instant::now(),
            rng,
        }
    }

    fn rate(&self, number: usize) -> (CounterSpec, Option<Quota>) {
        (self.spec[number].clone(), self.plans[number][self.plan])
    }

    fn cost(&mut self, number: usize) -> u64 {
        let (spec, own) = self.rate(number);
        up_to(spec.rate_under(own).burst(), &mut self.rng)
    }

    fn entry(&mut self, number: usize) -> BatchEntry {
        let (spec, own) = self.rate(number);
        let (window, cost) = (spec.rate.window, self.cost(number).max(1));
        let latest = if spec.is_month() { 28 * DAY } else { window.min(SECOND) };
        let at = self.now - up_to(latest, &mut self.rng);
        let (count, is_bucket) =
            (self.cost(number).min(cost), spec.algorithm == Algorithm::TokenBucket);
        let most_extra =
            if is_bucket { (window - 1) * u64::from(count > 0) } else { spec.rate.limit() };
        let usage = Usage { at, count, extra: up_to(most_extra, &mut self.rng) };
        let change = match self.rng.u8(..15) {
            14 => Change::Offset(cost),
            0 => Change::Read,
            1 => Change::Switch,
            2 | 3 => Change::Refund(cost),
            4 => Change::Reset,
            5 => Change::Restore(usage),
            6 | 7 if is_bucket => Change::AddLate { cost, undrained: usage },
            8 | 9 if is_bucket => Change::Undo { cost: self.cost(number), level: usage },
            _ => Change::Add { cost, age: up_to(window, &mut self.rng), undrained: usage },
        };
        BatchEntry { digest: pick(&mut self.rng, &self.digests), at, own, change }
    }

    fn ask(&mut self) -> Ask {
        let (number, is_lease) = (self.rng.usize(..self.spec.len()), self.rng.bool());
        let charges = self.rng.u8(..5) > 0;
        let numbers = if is_lease { number..number + 1 } else { 0..self.spec.len() };
        let held = u64::from(self.granted);
        let keep = up_to(held, &mut self.rng);
        let lease = LeaseAsk {
            number: self.calls,
            keep: keep as u32,
            give_back: up_to(held - keep, &mut self.rng) as u32,
            want: self.cost(number).min(u32::MAX.into()) as u32,
            steps: pick(&mut self.rng, &[4, 12, 4000]),
            expires: self.now + 1 + up_to(2 * self.spec[number].rate.window, &mut self.rng),
        };
        Ask {
            digest: pick(&mut self.rng, &self.digests),
            at: self.now,
            stepped_back: 0,
            cost: self.cost(number) / 4,
            charges,
            switches: charges && !is_lease || self.rng.bool(),
            rates: numbers.map(|number| self.rate(number)).collect(),
            lease: is_lease.then_some(lease),
        }
    }

    fn next_call(&mut self) -> Sent {
        let number = self.rng.usize(..self.spec.len());
        let spec = self.spec[number].clone();
        if self.rng.u8(..5) == 0 {
            self.plan = self.rng.usize(..3);
        }
        self.calls += 1;
        let pause = pick(
            &mut self.rng,
            &[0, 3, spec.rate.window / 20, spec.rate.window / 20, spec.rate.window],
        );
        self.now += up_to(pause, &mut self.rng);
        match self.rng.u8(..12) {
            0 | 1 => Sent::Call(Call::Beat(self.beat())),
            2..7 => {
                let sections = (0..self.rng.usize(..3)).map(|_| self.section()).collect();
                let (series, sequence) = (self.rng.u64(..2), self.calls);
                Sent::Call(Call::Batch(Batch {
                    label: crate::local::journal::Label { series, shard: None, sequence },
                    follows_store: false,
                    sections,
                }))
            }
            _ => {
                let caller = Caller { number: self.rng.u64(..2), sequence: self.calls };
                Sent::Ask(self.ask(), caller, self.rng.u8(..4) == 0)
            }
        }
    }

    fn section(&mut self) -> Section {
        let number = self.rng.usize(..self.spec.len());
        Section {
            name: self.name.clone(),
            spec: self.spec[number].clone(),
            // So that the window before, however near its end, outlives the test.
            now: self.now - SLACK - SECOND,
            stepped_back: 0,
            entries: (0..self.rng.usize(..4)).map(|_| self.entry(number)).collect(),
        }
    }

    fn beat(&mut self) -> Beat {
        let listing =
            |name: &str, rates| RateListing { name: name.into(), spec: self.spec[..rates].into() };
        let counts = vec![listing("a", 1), listing("a", self.spec.len()), listing("b", 1)];
        let rng = &mut self.rng;
        let registration = |_| (rng.usize(..3), counts.get(rng.usize(..4)).cloned());
        let registrations = (0..2).map(registration).collect();
        let (number, now, leaving) =
            (self.calls, self.now / SECOND * SECOND, self.rng.u8(..4) == 0);
        Beat {
            number,
            now,
            lifetime: SLACK,
            retention: SLACK,
            leaving,
            registrations,
            counts,
            dead_nodes: Default::default(),
        }
    }

    /// The reply of Redis, and that of the model.
    fn call(&mut self, node: usize, call: &Call) -> [Reply; 2] {
        let (slot, request) = self.wires[node].request(call);
        let real = self.client.call(slot, request, Instant::now() + PATIENCE).unwrap();
        [self.wires[node].reply(call, real).unwrap(), self.model.call(node as u64, call)]
    }

    fn deliver(&mut self, node: usize, sent: &Sent) {
        let story = format!("{}: {sent:?}", self.name);
        match sent {
            Sent::Call(call) => match self.call(node, call) {
                [Reply::Batch { reports: real, .. }, Reply::Batch { reports, .. }] => {
                    assert_eq!(real, reports, "{story}")
                }
                [Reply::Beat(real), Reply::Beat(modelled)] => assert_eq!(real, modelled, "{story}"),
                other => panic!("{other:?}"),
            },
            Sent::Ask(ask, caller, is_retry) => {
                let attempt = AskAttempt { ask, caller: *caller, is_retry: *is_retry };
                let (slot, request) = self.wires[node].ask_request(&self.name, false, attempt);
                let real = self.client.call(slot, request, Instant::now() + PATIENCE).unwrap();
                let modelled = self.model.ask(node as u64, &self.name, attempt);
                assert_eq!(Wire::answer(ask, real).unwrap(), modelled, "{story}");
                self.granted = if modelled.granted > 0 { modelled.granted } else { self.granted };
            }
        }
    }

    /// Redis has the model's records, except those that it has swept, which limit nothing.
    fn compare_records(&mut self) {
        for spec in self.spec.clone() {
            let read = Call::Records {
                name: self.name.clone(),
                spec: spec.clone(),
                pages: Pages::of(0..TAGS),
            };
            let [real, modelled] = self.call(0, &read).map(|reply| match reply {
                Reply::Records { notices, .. } => notices,
                other => panic!("{other:?}"),
            });
            assert!(real.iter().all(|it| modelled.contains(it)), "{}: {real:?}", self.name);
            for swept in modelled.iter().filter(|it| !real.contains(it)) {
                let (rate, Usage { at, count, .. }) = (spec.rate_under(swept.own), swept.usage);
                let drains = (u128::from(count) * u128::from(rate.window) / u128::from(rate.limit))
                    .min(1 << 48);
                let is_bucket = spec.algorithm == Algorithm::TokenBucket;
                let lapses =
                    if is_bucket { at + drains as u64 } else { spec.span(swept.own, at).end };
                assert!(lapses <= self.now, "{}: {swept:?}", self.name);
            }
        }
    }

    /// Every key expires, and every counter when the model says.
    fn compare_expiries(&mut self) {
        for key in self.redis.query::<Vec<String>>(&["KEYS", "*"]) {
            let real = u64::try_from(self.redis.query::<i64>(&["PTTL", &key])).expect(&key);
            let parts: Vec<_> = key.split(':').skip(4).collect();
            let ["b" | "f" | "s" | "m", window, digest, number @ ..] = &parts[..] else { continue };
            let window =
                window.split('@').next().unwrap().parse().map_or(MONTH, |ms: u64| ms * MILLISECOND);
            let spec = self.spec.iter().find(|spec| spec.rate.window == window).unwrap();
            let digest = Digest(u128::from_str_radix(digest, 16).unwrap());
            let number = number.first().map_or(0, |number| number.parse().unwrap());
            let modelled =
                self.model.counters(&self.name).time_to_live(spec, digest, number).expect(&key)
                    / MILLISECOND;
            let elapsed = self.started.elapsed().as_millis() as u64;
            assert!(real.abs_diff(modelled) <= elapsed + 2, "{key}: {real} ms, not {modelled}");
        }
    }
}

#[test]
fn the_scripts_answer_as_the_model_does() {
    let redis = Redis::start();
    let client = Client::new(Address::parse(&redis.url()).unwrap());
    let wires = [(); 2].map(|()| Wire::new().unwrap());
    for seed in simulation::seeds(150) {
        let (mut pair, mut earlier) = (Pair::new(&redis, (&client, &wires), seed), Vec::new());
        for _ in 0..80 {
            let node = pair.rng.usize(..2);
            earlier.push((node, pair.next_call()));
            // One in five is held up, and one in three is followed by a recent one, late or again.
            let recent = earlier.len().saturating_sub(4)..earlier.len();
            let now = (pair.rng.u8(..5) > 0).then_some(recent.end - 1);
            let again = (pair.rng.u8(..3) == 0).then(|| pair.rng.usize(recent));
            for (node, sent) in now.into_iter().chain(again).map(|index| &earlier[index]) {
                pair.deliver(*node, sent);
            }
        }
        pair.compare_expiries();
        pair.compare_records();
        redis.query::<()>(&["FLUSHALL"]);
    }
}

#[test]
fn the_model_admits_as_the_engine_does() {
    for seed in simulation::seeds(500) {
        let rng = &mut Rng::with_seed(seed);
        let window = pick(rng, &WINDOWS);
        let start = Duration::from_micros(START + rng.u64(..40 * DAY));
        let (spec, clock) = (any_terms(rng, window), ManualClock::at(start));
        let (plans, mut own) = (any_plans(rng, &spec), None);
        let builder = Limiter::builder(&spec.rate.to_string()).algorithm(spec.algorithm);
        let builder = spec
            .period
            .zone()
            .map(Zone::name)
            .into_iter()
            .fold(builder, |it, zone| it.time_zone(zone));
        let rate_set =
            builder.clock(&clock).max_keys(1).check().unwrap().1.private_tables(None).unwrap();
        let (table, mut model) = (&rate_set.tables[0], Model::default());
        model.ignores_clock = true;
        for sequence in 1..60 {
            let pause = pick(rng, &[3, window / 20, window / 2]);
            clock.advance(Duration::from_micros(up_to(pause, rng)));
            own = if rng.u8(..5) == 0 { pick(rng, &plans) } else { own };
            let charges = rng.u8(..5) > 0;
            let (cost, at) =
                (up_to(spec.rate_under(own).burst(), rng), table.clock.unix(table.clock.now()));
            let ask = Ask {
                digest: Digest(0),
                at,
                stepped_back: 0,
                cost,
                charges,
                switches: charges,
                rates: vec![(spec.clone(), own)],
                lease: None,
            };
            let answer = model.ask(
                0,
                &"api".into(),
                AskAttempt { ask: &ask, caller: Caller { number: 0, sequence }, is_retry: false },
            );
            let (rule, state) = table.view_of(answer.usages[0], own);
            let (intent, quotas) = (
                if charges { Intent::Check } else { Intent::Peek },
                [own.unwrap_or(Quota::NONE); _],
            );
            let mut request = Request { quotas, ..Request::new(b"k", cost, intent) };
            let decision = rate_set.decide(&mut request, false);
            let reset_after = Duration::from_micros(rule.reset_after(state));
            assert_eq!(
                (answer.fits, rule.remaining(state), reset_after),
                (decision.allowed, decision.remaining, decision.reset_after),
                "seed {seed}: {ask:?}"
            );
        }
    }
}
