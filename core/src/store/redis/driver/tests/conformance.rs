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
    Ask, Attempt, Batch, Beat, Call, Caller, Change, Entry, LeaseAsk, Listing, Pages, Reply,
    Section, Terms,
};

const YEAR: Micros = 366 * 86_400 * SECOND;
/// 20 February 2028: a leap day and the changes to daylight time are near.
const START: Micros = 21_234 * DAY;
const ZONES: [&str; 5] =
    ["UTC", "Europe/Berlin", "America/Havana", "Australia/Lord_Howe", "Asia/Kathmandu"];
const WINDOWS: [Micros; 9] =
    [MILLISECOND, 7 * MILLISECOND, SECOND, 3600 * SECOND, DAY, WEEK, MONTH, MONTH, YEAR - SECOND];
const SLACK: Micros = 60 * SECOND;

fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}

/// Up to `most`, with small numbers and both ends likely.
fn up_to(most: u64, dice: &mut Rng) -> u64 {
    let choices = [0, 1, most, dice.u64(..=most), dice.u64(..=most / 8), dice.u64(..=most / 8)];
    pick(dice, &choices).min(most)
}

fn any_rate(dice: &mut Rng, window: Micros, algorithm: Algorithm) -> Rate {
    let largest = if algorithm == Algorithm::FixedWindow { MAX_QUOTA } else { u32::MAX.into() };
    let mut amount = || -> u64 {
        let any = dice.u64(1..=largest);
        pick(dice, &[1, 7, 1000, 1 << 26, any, largest - 4, largest])
    };
    let (limit, burst) = (amount(), amount());
    let has_burst = algorithm == Algorithm::TokenBucket && burst != limit && dice.bool();
    let billing_day = if window == MONTH { pick(dice, &[1, 1, 17, 29, 30, 31]) } else { 0 };
    Rate { limit, window, burst: has_burst.then_some(burst), billing_day }
}

fn any_terms(dice: &mut Rng, window: Micros) -> Terms {
    let algorithm =
        if window == MONTH { Algorithm::FixedWindow } else { pick(dice, &Algorithm::ALL) };
    let zone = (dice.u8(..4) > 0).then(|| Zone::named(pick(dice, &ZONES)).unwrap());
    let period = Period::new(window, algorithm, zone.as_ref());
    Terms { rate: any_rate(dice, window, algorithm), algorithm, period }
}

/// The limiter's rate, and two from `with_rate`.
fn any_plans(dice: &mut Rng, terms: &Terms) -> [Option<Quota>; 3] {
    let mut own =
        || Quota::of(any_rate(dice, terms.rate.window, terms.algorithm), terms.algorithm).ok();
    [None, own(), own()]
}

/// Shortest window first.
fn any_rates(dice: &mut Rng) -> Vec<Terms> {
    let windows = [pick(dice, &WINDOWS), YEAR];
    windows[..dice.usize(1..=2)].iter().map(|window| any_terms(dice, *window)).collect()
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
    terms: Vec<Terms>,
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
    dice: Rng,
}

impl<'r> Pair<'r> {
    fn new(redis: &'r Redis, (client, wires): (&'r Client, &'r [Wire; 2]), seed: u64) -> Self {
        let (mut dice, mut model) = (Rng::with_seed(seed), Model::default());
        model.ignores_clock = true;
        let terms = any_rates(&mut dice);
        Self {
            redis,
            model,
            client,
            wires,
            name: format!("seed{seed}").into(),
            plans: terms.iter().map(|terms| any_plans(&mut dice, terms)).collect(),
            plan: 0,
            terms,
            digests: [(); 2].map(|()| Digest(dice.u128(..))),
            now: START + dice.u64(..40 * DAY),
            calls: 0,
            granted: 0,
            started: Instant::now(),
            dice,
        }
    }

    fn rate(&self, number: usize) -> (Terms, Option<Quota>) {
        (self.terms[number].clone(), self.plans[number][self.plan])
    }

    fn cost(&mut self, number: usize) -> u64 {
        let (terms, own) = self.rate(number);
        up_to(terms.rate_under(own).burst(), &mut self.dice)
    }

    fn entry(&mut self, number: usize) -> Entry {
        let (terms, own) = self.rate(number);
        let (window, cost) = (terms.rate.window, self.cost(number).max(1));
        let latest = if terms.is_month() { 28 * DAY } else { window.min(SECOND) };
        let at = self.now - up_to(latest, &mut self.dice);
        let (count, is_bucket) =
            (self.cost(number).min(cost), terms.algorithm == Algorithm::TokenBucket);
        let most_extra =
            if is_bucket { (window - 1) * u64::from(count > 0) } else { terms.rate.limit() };
        let usage = Usage { at, count, extra: up_to(most_extra, &mut self.dice) };
        let change = match self.dice.u8(..15) {
            14 => Change::Offset(cost),
            0 => Change::Read,
            1 => Change::Switch,
            2 | 3 => Change::Refund(cost),
            4 => Change::Reset,
            5 => Change::Restore(usage),
            6 | 7 if is_bucket => Change::AddLate { cost, undrained: usage },
            8 | 9 if is_bucket => Change::Undo { cost: self.cost(number), level: usage },
            _ => Change::Add { cost, age: up_to(window, &mut self.dice), undrained: usage },
        };
        Entry { digest: pick(&mut self.dice, &self.digests), at, own, change }
    }

    fn ask(&mut self) -> Ask {
        let (number, is_lease) = (self.dice.usize(..self.terms.len()), self.dice.bool());
        let charges = self.dice.u8(..5) > 0;
        let numbers = if is_lease { number..number + 1 } else { 0..self.terms.len() };
        let held = u64::from(self.granted);
        let keep = up_to(held, &mut self.dice);
        let lease = LeaseAsk {
            number: self.calls,
            keep: keep as u32,
            give_back: up_to(held - keep, &mut self.dice) as u32,
            want: self.cost(number).min(u32::MAX.into()) as u32,
            steps: pick(&mut self.dice, &[4, 12, 4000]),
            expires: self.now + 1 + up_to(2 * self.terms[number].rate.window, &mut self.dice),
        };
        Ask {
            digest: pick(&mut self.dice, &self.digests),
            at: self.now,
            stepped_back: 0,
            cost: self.cost(number) / 4,
            charges,
            switches: charges && !is_lease || self.dice.bool(),
            rates: numbers.map(|number| self.rate(number)).collect(),
            lease: is_lease.then_some(lease),
        }
    }

    fn next_call(&mut self) -> Sent {
        let number = self.dice.usize(..self.terms.len());
        let terms = self.terms[number].clone();
        if self.dice.u8(..5) == 0 {
            self.plan = self.dice.usize(..3);
        }
        self.calls += 1;
        let pause = pick(
            &mut self.dice,
            &[0, 3, terms.rate.window / 20, terms.rate.window / 20, terms.rate.window],
        );
        self.now += up_to(pause, &mut self.dice);
        match self.dice.u8(..12) {
            0 | 1 => Sent::Call(Call::Beat(self.beat())),
            2..7 => {
                let sections = (0..self.dice.usize(..3)).map(|_| self.section()).collect();
                let (series, sequence) = (self.dice.u64(..2), self.calls);
                Sent::Call(Call::Batch(Batch {
                    label: crate::local::journal::Label { series, shard: None, sequence },
                    follows_store: false,
                    sections,
                }))
            }
            _ => {
                let caller = Caller { number: self.dice.u64(..2), sequence: self.calls };
                Sent::Ask(self.ask(), caller, self.dice.u8(..4) == 0)
            }
        }
    }

    fn section(&mut self) -> Section {
        let number = self.dice.usize(..self.terms.len());
        Section {
            name: self.name.clone(),
            terms: self.terms[number].clone(),
            // So that the window before, however near its end, outlives the test.
            now: self.now - SLACK - SECOND,
            stepped_back: 0,
            entries: (0..self.dice.usize(..4)).map(|_| self.entry(number)).collect(),
        }
    }

    fn beat(&mut self) -> Beat {
        let listing =
            |name: &str, rates| Listing { name: name.into(), terms: self.terms[..rates].into() };
        let counts = vec![listing("a", 1), listing("a", self.terms.len()), listing("b", 1)];
        let dice = &mut self.dice;
        let seat = |_| (dice.usize(..3), counts.get(dice.usize(..4)).cloned());
        let seats = (0..2).map(seat).collect();
        let (number, now, leaving) =
            (self.calls, self.now / SECOND * SECOND, self.dice.u8(..4) == 0);
        Beat {
            number,
            now,
            lifetime: SLACK,
            retention: SLACK,
            leaving,
            seats,
            counts,
            struck_off: Default::default(),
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
                let attempt = Attempt { ask, caller: *caller, is_retry: *is_retry };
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
        for terms in self.terms.clone() {
            let read = Call::Records {
                name: self.name.clone(),
                terms: terms.clone(),
                pages: Pages::of(0..TAGS),
            };
            let [real, modelled] = self.call(0, &read).map(|reply| match reply {
                Reply::Records { notices, .. } => notices,
                other => panic!("{other:?}"),
            });
            assert!(real.iter().all(|it| modelled.contains(it)), "{}: {real:?}", self.name);
            for swept in modelled.iter().filter(|it| !real.contains(it)) {
                let (rate, Usage { at, count, .. }) = (terms.rate_under(swept.own), swept.usage);
                let drains = (u128::from(count) * u128::from(rate.window) / u128::from(rate.limit))
                    .min(1 << 48);
                let is_bucket = terms.algorithm == Algorithm::TokenBucket;
                let lapses =
                    if is_bucket { at + drains as u64 } else { terms.span(swept.own, at).end };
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
            let terms = self.terms.iter().find(|terms| terms.rate.window == window).unwrap();
            let digest = Digest(u128::from_str_radix(digest, 16).unwrap());
            let number = number.first().map_or(0, |number| number.parse().unwrap());
            let modelled =
                self.model.counters(&self.name).time_to_live(terms, digest, number).expect(&key)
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
            let node = pair.dice.usize(..2);
            earlier.push((node, pair.next_call()));
            // One in five is held up, and one in three is followed by a recent one, late or again.
            let recent = earlier.len().saturating_sub(4)..earlier.len();
            let now = (pair.dice.u8(..5) > 0).then_some(recent.end - 1);
            let again = (pair.dice.u8(..3) == 0).then(|| pair.dice.usize(recent));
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
        let dice = &mut Rng::with_seed(seed);
        let window = pick(dice, &WINDOWS);
        let start = Duration::from_micros(START + dice.u64(..40 * DAY));
        let (terms, clock) = (any_terms(dice, window), ManualClock::at(start));
        let (plans, mut own) = (any_plans(dice, &terms), None);
        let builder = Limiter::builder(&terms.rate.to_string()).algorithm(terms.algorithm);
        let builder = terms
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
            let pause = pick(dice, &[3, window / 20, window / 2]);
            clock.advance(Duration::from_micros(up_to(pause, dice)));
            own = if dice.u8(..5) == 0 { pick(dice, &plans) } else { own };
            let charges = dice.u8(..5) > 0;
            let (cost, at) =
                (up_to(terms.rate_under(own).burst(), dice), table.clock.unix(table.clock.now()));
            let ask = Ask {
                digest: Digest(0),
                at,
                stepped_back: 0,
                cost,
                charges,
                switches: charges,
                rates: vec![(terms.clone(), own)],
                lease: None,
            };
            let answer = model.ask(
                0,
                &"api".into(),
                Attempt { ask: &ask, caller: Caller { number: 0, sequence }, is_retry: false },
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
