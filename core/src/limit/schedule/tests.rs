//! A fleet's schedule against each kind of provider, in simulated time.

use std::collections::VecDeque;

use super::entry::Allowance;
use super::*;

const SECOND: f64 = 1e6;
const WINDOW: f64 = 60.0 * SECOND;
const LIMIT: f64 = 100_000.0;

fn rate(name: u64, limit: f64) -> PacedRate {
    PacedRate { name, window: WINDOW, limit, burst: Some(1.0) }
}

fn costs(first: u64, second: u64) -> Costs {
    [first, second, 0, 0, 0, 0, 0, 0]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Bucket,
    Fixed,
    /// Its reset is when its oldest call is forgotten.
    LogByOldest,
    /// Its reset is when its newest call is.
    LogByNewest,
}

struct Partner {
    kind: Kind,
    rounding: f64,
    level: f64,
    at: f64,
    log: VecDeque<(f64, f64)>,
}

impl Partner {
    /// Whether it takes the cost, and its headers.
    fn call(&mut self, cost: f64, now: f64) -> (bool, Allowance) {
        let window_of = |time: f64| ((time + 0.3 * WINDOW) / WINDOW).floor();
        match self.kind {
            Kind::Bucket => self.level = (self.level - (now - self.at) * LIMIT / WINDOW).max(0.0),
            Kind::Fixed if window_of(now) > window_of(self.at) => self.level = 0.0,
            Kind::Fixed => {}
            _ => {
                while let Some((_, old)) = self.log.front().filter(|(at, _)| at + WINDOW <= now) {
                    self.level -= old;
                    self.log.pop_front();
                }
            }
        }
        self.at = now;
        let fits = self.level + cost <= LIMIT;
        if fits {
            self.level += cost;
            self.log.push_back((now, cost));
        }
        let mut reset = match self.kind {
            Kind::Bucket => self.level * WINDOW / LIMIT,
            Kind::Fixed => (window_of(now) + 0.7) * WINDOW - now,
            Kind::LogByOldest => self.log[0].0 + WINDOW - now,
            Kind::LogByNewest => self.log[self.log.len() - 1].0 + WINDOW - now,
        };
        if self.rounding > 0.0 {
            reset = (reset / self.rounding).ceil() * self.rounding;
        }
        (
            fits,
            Allowance {
                remaining: LIMIT - self.level,
                reset: Some(reset),
                rounding: self.rounding,
            },
        )
    }
}

struct Outcome {
    /// Of the limit, after the first window.
    share: f64,
    calls: usize,
    refused: usize,
}

/// Calls of up to 1% of the limit always wait. A stranger spends a quarter of the limit, in `parts`
/// calls in each window.
fn run(kind: Kind, rounding: f64, latency: f64, parts: u32) -> Outcome {
    const STEP: f64 = WINDOW / 1000.0;
    const WINDOWS: f64 = 9.0;
    let mut random = fastrand::Rng::with_seed(7);
    let mut partner = Partner { kind, rounding, level: 0.0, at: 0.0, log: VecDeque::new() };
    let (mut schedule, mut entry) = (
        Schedule::default(),
        ScheduleEntry { rates: vec![rate(0, LIMIT)], ..ScheduleEntry::default() },
    );
    let (mut sent, mut answers) =
        (Vec::<(f64, f64, Admission)>::new(), Vec::<(f64, CallReport)>::new());
    let (mut outcome, mut ids, mut stranger_at) =
        (Outcome { share: 0.0, calls: 0, refused: 0 }, 0.., STEP);
    for step in 0..(WINDOWS * WINDOW / STEP) as u32 {
        let now = f64::from(step) * STEP;
        if parts > 0 && now >= stranger_at {
            let each = LIMIT / 4.0 / f64::from(parts);
            (0..(each / 500.0).ceil() as u32).for_each(|_| _ = partner.call(each.min(500.0), now));
            stranger_at +=
                WINDOW / f64::from(parts) * if parts < 10 { 0.5 + random.f64() } else { 1.0 };
        }
        for (_, cost, admission) in sent.extract_if(.., |(arrives, ..)| *arrives <= now) {
            let (fits, allowance) = partner.call(cost, now);
            outcome.calls += 1;
            outcome.refused += usize::from(!fits);
            outcome.share +=
                if fits && now >= WINDOW { cost / LIMIT / (WINDOWS - 1.0) } else { 0.0 };
            let mut position = admission.positions[0];
            position.in_window -= if fits { 0.0 } else { cost };
            let observed = CallReport::Observed { rate: 0, at: admission.at, position, allowance };
            answers.push((now + if fits { latency * (0.5 + random.f64()) } else { 0.0 }, observed));
            let delayed =
                CallReport::Delayed { at: admission.at, until: now, costs: costs(cost as u64, 0) };
            answers.extend((admission.at < WINDOW / 40.0).then_some((now + latency, delayed)));
            answers.extend((!fits).then_some((now, CallReport::Paused { length: SECOND })));
        }
        entry.reports = answers.extract_if(.., |(at, _)| *at <= now).map(|(_, it)| it).collect();
        while entry.calls.len() < 4 {
            let costs = costs(random.u64(1..=LIMIT as u64 / 100), 0);
            entry.calls.push(WaitingCall { id: ids.next().unwrap(), flow: Flow::default(), costs });
        }
        for (id, admission) in schedule.apply(&entry, now) {
            let call = entry.calls.extract_if(.., |call| call.id == id).next().unwrap();
            // The first calls have to connect.
            let delay = (random.f64() * WINDOW / 200.0).max(WINDOW / 40.0 - now);
            sent.push((now + delay, call.costs[0] as f64, admission));
        }
    }
    outcome
}

/// `is_good` is also told whether answers are slow, taking a twelfth of the window.
fn for_each_partner(parts: u32, is_good: impl Fn(&Outcome, bool) -> bool) {
    let mut failures = Vec::new();
    for kind in [Kind::Bucket, Kind::Fixed, Kind::LogByOldest, Kind::LogByNewest] {
        for (rounding, latency) in [(0.0, 0.2), (1.0, 0.2), (1.0, 5.0)] {
            let outcome = run(kind, rounding * SECOND, latency * SECOND, parts);
            let Outcome { share, calls, refused } = outcome;
            let line =
                format!("{kind:?} {rounding} {latency}: {share:.3}, {refused} of {calls} refused");
            failures.extend((!is_good(&outcome, latency > 1.0)).then_some(line));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn alone_it_spends_97_percent_and_is_never_refused() {
    for_each_partner(0, |outcome, _| outcome.share >= 0.97 && outcome.refused == 0);
}

#[test]
fn beside_a_steady_stranger_it_spends_95_percent_of_the_rest() {
    for_each_partner(50, |Outcome { share, calls, refused }, is_slow| {
        *share >= 0.95 * 0.75 && *refused <= if is_slow { calls / 200 } else { 0 }
    });
}

#[test]
fn beside_a_strangers_bursts_few_calls_are_refused() {
    for_each_partner(2, |Outcome { share, calls, refused }, is_slow| {
        *share >= 0.6 && *refused < if is_slow { calls / 50 } else { calls / 100 }
    });
}

/// Each flow is one process, whose calls always wait. Returns what each got of both rates.
fn shares(flows: &[(Flow, Costs, u64)]) -> Vec<[u64; 2]> {
    let (mut schedule, mut got) = (Schedule::default(), vec![[0; 2]; flows.len()]);
    let mut firsts = vec![0; flows.len()];
    for step in 0..2400 {
        for (process, &(flow, costs, depth)) in flows.iter().enumerate() {
            let calls = (0..depth)
                .map(|it| WaitingCall { id: firsts[process] + it, flow, costs })
                .collect();
            let rates = vec![rate(0, 600.0), rate(1, LIMIT)];
            let entry =
                ScheduleEntry { process: process as u64, rates, calls, ..ScheduleEntry::default() };
            let granted = schedule.apply(&entry, f64::from(step) * SECOND / 20.0).len() as u64;
            firsts[process] += granted;
            got[process] = [0, 1].map(|rate| got[process][rate] + granted * costs[rate]);
        }
    }
    got
}

#[test]
fn tenants_get_equal_shares_of_the_scarcest_rate() {
    let (ada, bo) = (Flow { priority: 1, tenant: 1 }, Flow { priority: 1, tenant: 2 });
    for (rate, of_ada, of_bo) in [(1, 900, 200), (0, 90, 10)] {
        let got = shares(&[
            (ada, costs(1, of_ada), 20),
            (ada, costs(1, of_ada), 20),
            (bo, costs(1, of_bo), 6),
        ]);
        let ratio = (got[0][rate] + got[1][rate]) as f64 / got[2][rate] as f64;
        assert!((0.97..1.03).contains(&ratio), "{got:?}");
    }
}

#[test]
fn a_higher_priority_takes_all_and_a_large_cost_is_not_starved() {
    let (high, low) = (Flow { priority: 0, tenant: 1 }, Flow { priority: 2, tenant: 1 });
    let got = shares(&[(low, costs(1, 1), 6), (high, costs(1, 1), 6)]);
    assert!(got[0][0] == 1 && got[1][0] > 1150, "{got:?}");
    let got = shares(&[(low, costs(1, 100), 6), (low, costs(1, 45_000), 1)]);
    assert!(got[1][0] >= 3, "{got:?}");
}

#[test]
fn processes_that_differ_in_their_rates_share_those_that_they_have_in_common() {
    let mut schedule = Schedule::default();
    let mut ask = |process, rates, costs, seconds: f64| {
        let calls = vec![WaitingCall { id: 1, flow: Flow::default(), costs }];
        schedule
            .apply(
                &ScheduleEntry { process, rates, calls, ..ScheduleEntry::default() },
                seconds * SECOND,
            )
            .len()
    };
    let (old, new) = (vec![rate(0, 60.0)], vec![rate(1, 600.0), rate(0, 60.0)]);
    assert_eq!(ask(1, new.clone(), costs(100, 1), 0.0), 1);
    assert_eq!(ask(2, old.clone(), costs(1, 0), 0.5), 0);
    assert_eq!(ask(2, old, costs(1, 0), 1.1), 1);
    assert_eq!(ask(1, new.clone(), costs(100, 1), 9.0), 0);
    assert_eq!(ask(1, new, costs(100, 1), 10.5), 1);
}

#[test]
fn an_answer_that_comes_late_does_not_replace_a_newer_one() {
    let mut schedule = Schedule::default();
    schedule.set_rates(&[rate(0, 600.0)]);
    let [first, second] = [0.0, SECOND].map(|time| schedule.admit(&costs(1, 0), time).unwrap());
    let observed = |admission: Admission, remaining| {
        let allowance = Allowance { remaining, reset: Some(10.0 * SECOND), rounding: 0.0 };
        CallReport::Observed {
            rate: 0,
            at: admission.at,
            position: admission.positions[0],
            allowance,
        }
    };
    schedule.report(&[observed(second, 0.0), observed(first, 599.0)], SECOND);
    assert!(schedule.admit(&costs(1, 0), 10.9 * SECOND).is_none());
    assert!(schedule.admit(&costs(1, 0), 11.1 * SECOND).is_some());
    assert!(schedule.admit(&costs(1, 0), 11.15 * SECOND).is_none(), "a pause earns no burst");
}
