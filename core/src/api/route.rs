//! Which compiled form of the check a limiter runs. Each makes a first attempt, and leaves what that
//! cannot settle to the full check.

use std::sync::Arc;

use super::limiter::{Attempts, Limiter, Routes};
use crate::limit::decision::Decision;
use crate::limit::options::{Algorithm, Mode};
use crate::local::check::Check;
use crate::local::controls::Ruling;
use crate::local::outcome::{Answer, Intent};
use crate::local::rate_table::{RateTable, Shape};
use crate::store::interface::Store;
use crate::store::settings::Settings;

/// A way to answer for a key with this fingerprint.
trait Route {
    fn answer<A: Answer>(limiter: &Limiter, key: &[u8], fingerprint: u64, cost: u64) -> A;

    const ROUTES: Routes = Routes {
        allow: |limiter, key, given| {
            Self::answer(limiter, key, limiter.first.hasher.complete(key, given), 1)
        },
        check: |limiter, key, given, cost| {
            let fingerprint = limiter.first.hasher.complete(key, given);
            Decision { name: limiter.shared.name, ..Self::answer(limiter, key, fingerprint, cost) }
        },
    };
}

pub(super) const fn shape(algorithm: usize, is_synced: bool) -> Shape {
    Shape { algorithm: Algorithm::ALL[algorithm], is_synced, is_usual: true }
}

/// `OWN` is false for a limiter that is not from `with_rate`.
struct OneTable<const ALGORITHM: usize, const SYNCED: bool, const OWN: bool>;

impl<const ALGORITHM: usize, const SYNCED: bool, const OWN: bool> Route
    for OneTable<ALGORITHM, SYNCED, OWN>
{
    #[inline(always)]
    fn answer<A: Answer>(limiter: &Limiter, key: &[u8], fingerprint: u64, cost: u64) -> A {
        let own = if OWN { limiter.own(0) } else { None };
        match limiter.first.check(key, fingerprint, own, cost).attempt(shape(ALGORITHM, SYNCED)) {
            Some(answer) => limiter.conclude(answer, key, fingerprint),
            None => answer_from_table::<A, ALGORITHM, SYNCED>(limiter, key, fingerprint, cost),
        }
    }
}

#[cold]
#[inline(never)]
fn answer_from_table<A: Answer, const ALGORITHM: usize, const SYNCED: bool>(
    limiter: &Limiter,
    key: &[u8],
    fingerprint: u64,
    cost: u64,
) -> A {
    let (table, check) = (limiter.first_table(), limiter.first_check(key, fingerprint, cost));
    let shape = Shape { is_usual: false, ..shape(ALGORITHM, SYNCED) };
    if !table.decides_alone(shape) || !check.can_fit(shape) {
        return limiter.answer_through_store(key, cost);
    }
    let attempted = if table.is_usual() { None } else { check.attempt(shape) };
    let answer = match attempted {
        Some(answer) => answer,
        None => A::finish(check.decide_as::<A>(shape, Intent::Check, false).0),
    };
    limiter.conclude(answer, key, fingerprint)
}

struct TwoTables<const FIRST: usize, const SECOND: usize, const SYNCED: bool, const OWN: bool>;

impl<const FIRST: usize, const SECOND: usize, const SYNCED: bool, const OWN: bool> Route
    for TwoTables<FIRST, SECOND, SYNCED, OWN>
{
    #[inline(always)]
    fn answer<A: Answer>(limiter: &Limiter, key: &[u8], fingerprint: u64, cost: u64) -> A {
        let shapes = [shape(FIRST, SYNCED), shape(SECOND, SYNCED)];
        match attempt_two::<A, true, OWN>(limiter, shapes, key, fingerprint, cost) {
            Some(answer) => answer,
            None => answer_from_two(limiter, key, fingerprint, cost),
        }
    }
}

#[inline(always)]
fn attempt_two<A: Answer, const ADMITS: bool, const OWN: bool>(
    limiter: &Limiter,
    shapes: [Shape; 2],
    key: &[u8],
    fingerprint: u64,
    cost: u64,
) -> Option<A> {
    let own = |table| if OWN { limiter.own(table) } else { None };
    let first = limiter.first.check(key, fingerprint, own(0), cost);
    let second = first.beside(&limiter.shared.last, own(1));
    let undo = |receipt| limiter.undo(key, cost, &[receipt]);
    let answer = first.attempt_with::<A, ADMITS>(&second, shapes, undo, |_, draft| draft)?;
    Some(limiter.conclude(answer, key, fingerprint))
}

#[cold]
#[inline(never)]
fn answer_from_two<A: Answer>(limiter: &Limiter, key: &[u8], fingerprint: u64, cost: u64) -> A {
    let shapes = [limiter.first.shape(), limiter.shared.last.shape()];
    attempt_two::<A, false, true>(limiter, shapes, key, fingerprint, cost)
        .unwrap_or_else(|| limiter.answer_through_store(key, cost))
}

struct Credit<const ALGORITHM: usize>;

impl<const ALGORITHM: usize> Route for Credit<ALGORITHM> {
    #[inline(always)]
    fn answer<A: Answer>(limiter: &Limiter, key: &[u8], fingerprint: u64, cost: u64) -> A {
        let shape = shape(ALGORITHM, true);
        if limiter.first.decides_alone(shape)
            && let Some((answer, _)) = limiter.first_check(key, fingerprint, cost).spend(shape)
        {
            return answer;
        }
        limiter.answer_through_store(key, cost)
    }
}

struct ThroughStore;

impl Route for ThroughStore {
    fn answer<A: Answer>(limiter: &Limiter, key: &[u8], _: u64, cost: u64) -> A {
        limiter.answer_through_store(key, cost)
    }
}

const fn attempts<const ALGORITHM: usize, const SYNCED: bool>() -> Attempts {
    Attempts {
        allow: |check| check.attempt(shape(ALGORITHM, SYNCED)),
        check: |check| check.attempt_for_receipt(shape(ALGORITHM, SYNCED)),
        settle: |check, receipt, adds| {
            check.attempt_to_settle(shape(ALGORITHM, SYNCED), receipt, adds)
        },
    }
}

static ATTEMPTS: [[Attempts; 3]; 2] = [
    [attempts::<0, false>(), attempts::<1, false>(), attempts::<2, false>()],
    [attempts::<0, true>(), attempts::<1, true>(), attempts::<2, true>()],
];

/// Most keys have no control, and go on to their limiter's own route.
static CONTROLLED: Routes = Routes {
    allow: |limiter, key, given| {
        let fingerprint = limiter.first.hasher.complete(key, given);
        let answer = match limiter.shared.controls.ruling(&limiter.first, key, fingerprint) {
            None => (limiter.routes.allow)(limiter, key, fingerprint),
            Some(ruling) => answer_as_ruled(
                limiter,
                &ruling,
                (key, fingerprint, 1),
                limiter.shared.attempts.allow,
            ),
        };
        sampled(limiter, answer, key, fingerprint)
    },
    check: |limiter, key, given, cost| {
        let fingerprint = limiter.first.hasher.complete(key, given);
        let answer = match limiter.shared.controls.ruling(&limiter.first, key, fingerprint) {
            None => (limiter.routes.check)(limiter, key, fingerprint, cost),
            Some(ruling) => {
                let attempt = |check: &Check| Some((limiter.shared.attempts.check)(check)?.0);
                let decision = answer_as_ruled(limiter, &ruling, (key, fingerprint, cost), attempt);
                Decision { name: limiter.shared.name, ..decision }
            }
        };
        sampled(limiter, answer, key, fingerprint)
    },
};

#[inline(always)]
fn sampled<A: Answer>(limiter: &Limiter, answer: A, key: &[u8], fingerprint: u64) -> A {
    if answer.is_allowed() && limiter.shared.controls.samples_admissions() {
        limiter.shared.refusals.sample_admission(&limiter.first, key, fingerprint);
    }
    answer
}

#[inline(never)]
fn answer_as_ruled<A: Answer>(
    limiter: &Limiter,
    ruling: &Ruling,
    (key, fingerprint, cost): (&[u8], u64, u64),
    attempt: impl FnOnce(&Check) -> Option<A>,
) -> A {
    let (table, is_usual) =
        (limiter.first_table(), ruling.dry_run().is_none() && !ruling.is_exempt);
    let attempt =
        || attempt(&table.check(key, fingerprint, limiter.ruled_quota(ruling, 0, table), cost));
    let is_plain = is_usual && limiter.shared.is_plain && ruling.blocked_for() == 0;
    match is_plain.then(attempt).flatten() {
        Some(answer) => limiter.conclude(answer, key, fingerprint),
        None => limiter.answer_through_store(key, cost),
    }
}

impl Limiter {
    pub(crate) fn over(store: Arc<dyn Store>, settings: Settings) -> Self {
        let (tables, mode) = (&store.rate_set().tables, settings.mode);
        let routes = match store.judges_every_check() {
            true => [&ThroughStore::ROUTES, &ThroughStore::ROUTES, &CONTROLLED],
            false => [choose::<false>(tables, mode), choose::<true>(tables, mode), &CONTROLLED],
        };
        let attempts = &ATTEMPTS[usize::from(tables[0].is_synced())][tables[0].algorithm as usize];
        Self::with_routes(store, settings, routes, attempts)
    }
}

fn choose<const OWN: bool>(tables: &[Arc<RateTable>], mode: Mode) -> &'static Routes {
    fn direct<const SYNCED: bool, const OWN: bool>(algorithms: &[usize]) -> &'static Routes {
        macro_rules! by_algorithms {
            ($($route:ident[$($number:literal),+])+) => {
                match algorithms {
                    $([$($number),+] => &$route::<$($number),+, SYNCED, OWN>::ROUTES,)+
                    _ => &ThroughStore::ROUTES,
                }
            };
        }
        // A limiter's rates have one algorithm, or else the shorter has the default for its length.
        by_algorithms! {
            OneTable[0] OneTable[1] OneTable[2]
            TwoTables[0, 0] TwoTables[0, 1] TwoTables[1, 1]
            TwoTables[2, 1] TwoTables[2, 2]
        }
    }
    let algorithms: Vec<_> = tables.iter().map(|table| table.algorithm as usize).collect();
    match (tables[0].is_synced(), mode, tables.len()) {
        (false, ..) => direct::<false, OWN>(&algorithms),
        (true, Mode::Eventual, _) => direct::<true, OWN>(&algorithms),
        (true, Mode::Leased, 1) => {
            [&Credit::<0>::ROUTES, &Credit::<1>::ROUTES, &Credit::<2>::ROUTES][algorithms[0]]
        }
        _ => &ThroughStore::ROUTES,
    }
}
