//! Which compiled form of the check a limiter runs. Each makes a first attempt, and leaves what
//! that cannot settle to the full check.

use std::sync::Arc;

use super::limiter::{CheckFns, Limiter};
use crate::base::clock::coarse_monotonic;
use crate::base::key::AnyKey;
use crate::limit::options::Mode;
use crate::local::attempt::Attempt;
use crate::local::chain::Chain;
use crate::local::outcome::Answer;
use crate::local::rate_table::Shape;
use crate::store::interface::Store;
use crate::store::settings::Settings;

/// One compiled form of the check.
trait CheckForm {
    fn answer<A: Answer>(limiter: &Limiter, key: &dyn AnyKey, fingerprint: u64, cost: u64) -> A;

    const FNS: CheckFns = CheckFns {
        allow: |limiter, key, fingerprint| Self::answer(limiter, key, fingerprint, 1),
        check: |limiter, key, fingerprint, cost| Self::answer(limiter, key, fingerprint, cost),
    };
}

/// Whether admissions are being sampled, or `None` if the key in this slot may have a control.
#[inline(always)]
fn pass_controls(
    limiter: &Limiter,
    slot: impl FnOnce() -> Option<usize>,
    fingerprint: u64,
) -> Option<bool> {
    let controls = &limiter.as_built.controls;
    if !controls.may_apply() {
        return Some(false);
    }
    limiter.is_uncontrolled(slot()?, fingerprint).then(|| controls.samples_admissions())
}

/// One rate, on the system's clock. `OWN` is for a limiter from `with_rate`.
struct OneRate<const ALGORITHM: usize, const SYNCED: bool, const OWN: bool>;

impl<const ALGORITHM: usize, const SYNCED: bool, const OWN: bool> CheckForm
    for OneRate<ALGORITHM, SYNCED, OWN>
{
    #[inline(always)]
    fn answer<A: Answer>(limiter: &Limiter, key: &dyn AnyKey, fingerprint: u64, cost: u64) -> A {
        let (table, shape) = (&*limiter.first, Shape::of(ALGORITHM, SYNCED));
        // Read the clock early, so that few values must be kept across that call.
        if let Some(entry) = table.guess(shape, fingerprint)
            && let now = coarse_monotonic()
            && let own = if OWN { limiter.own(0) } else { None }
            && own.is_some() == OWN
            && let Some(attempt) = table.check(fingerprint, own, cost).on(shape, entry)
            && let Some(is_sampled) = pass_controls(limiter, || Some(attempt.slot()), fingerprint)
            && let Some(answer) = attempt.finish(shape, now)
        {
            return limiter.conclude_quickly(answer, is_sampled, key, fingerprint);
        }
        limiter.answer_in_full(key, fingerprint, cost)
    }
}

/// The commonest case of [`SeveralRates`], which would take half as long again: two that both
/// admit.
struct TwoRates<const FIRST: usize, const SECOND: usize, const SYNCED: bool>;

impl<const FIRST: usize, const SECOND: usize, const SYNCED: bool> CheckForm
    for TwoRates<FIRST, SECOND, SYNCED>
{
    #[inline(always)]
    fn answer<A: Answer>(limiter: &Limiter, key: &dyn AnyKey, fingerprint: u64, cost: u64) -> A {
        let shapes = [Shape::of(FIRST, SYNCED), Shape::of(SECOND, SYNCED)];
        let undo = |receipt| key.with_bytes(|key| limiter.undo(key, cost, &[receipt]));
        if let [_, table] = &*limiter.as_built.tables
            && let Some(first) = limiter.first.guess(shapes[0], fingerprint)
            && let Some(second) = table.guess(shapes[1], fingerprint)
            && let now = coarse_monotonic()
            && let Some(first) = limiter.first_check(fingerprint, cost).on(shapes[0], first)
            && let Some(second) =
                table.check(fingerprint, limiter.own(1), cost).on(shapes[1], second)
            && let Some(is_sampled) = pass_controls(limiter, || Some(first.slot()), fingerprint)
            && let Some(answer) = Attempt::admit_both::<A>([first, second], shapes, now, undo)
        {
            return limiter.conclude_quickly(A::finish(answer), is_sampled, key, fingerprint);
        }
        SeveralRates::answer(limiter, key, fingerprint, cost)
    }
}

struct SeveralRates;

impl CheckForm for SeveralRates {
    #[inline(never)]
    fn answer<A: Answer>(limiter: &Limiter, key: &dyn AnyKey, fingerprint: u64, cost: u64) -> A {
        let mut chain = Chain::default();
        for (number, table) in limiter.as_built.tables.iter().enumerate() {
            chain.add(table.check(fingerprint, limiter.own(number), cost));
        }
        let slot = || limiter.first.slot_of(fingerprint);
        if let Some(is_sampled) = pass_controls(limiter, slot, fingerprint)
            && let Some(answer) = chain.attempt::<A>()
        {
            return limiter.conclude_quickly(A::finish(answer), is_sampled, key, fingerprint);
        }
        if !chain.charged().is_empty() {
            key.with_bytes(|key| limiter.undo(key, cost, chain.charged()));
        }
        limiter.answer_in_full(key, fingerprint, cost)
    }
}

/// One rate in `leased` mode.
struct FromCredit;

impl CheckForm for FromCredit {
    #[inline(always)]
    fn answer<A: Answer>(limiter: &Limiter, key: &dyn AnyKey, fingerprint: u64, cost: u64) -> A {
        let shape = limiter.first.shape();
        if let Some(entry) = limiter.first.guess(shape, fingerprint)
            && let Some(attempt) = limiter.first_check(fingerprint, cost).on(shape, entry)
            && let Some(is_sampled) = pass_controls(limiter, || Some(attempt.slot()), fingerprint)
            && let Some((answer, _)) = attempt.spend()
        {
            return limiter.conclude_quickly(answer, is_sampled, key, fingerprint);
        }
        limiter.answer_in_full(key, fingerprint, cost)
    }
}

struct InFull;

impl CheckForm for InFull {
    fn answer<A: Answer>(limiter: &Limiter, key: &dyn AnyKey, fingerprint: u64, cost: u64) -> A {
        limiter.answer_in_full(key, fingerprint, cost)
    }
}

/// The check functions of a limiter whose checks never wait, and of the limiters from its
/// `with_rate`.
fn by_algorithms<const SYNCED: bool>(algorithms: &[usize]) -> [CheckFns; 2] {
    const fn one_rate<const ALGORITHM: usize, const SYNCED: bool>() -> [CheckFns; 2] {
        [OneRate::<ALGORITHM, SYNCED, false>::FNS, OneRate::<ALGORITHM, SYNCED, true>::FNS]
    }
    match algorithms {
        [0] => one_rate::<0, SYNCED>(),
        [1] => one_rate::<1, SYNCED>(),
        [2] => one_rate::<2, SYNCED>(),
        // Rates have one algorithm, or else each has the default for its length.
        [0, 0] => [TwoRates::<0, 0, SYNCED>::FNS; 2],
        [0, 1] => [TwoRates::<0, 1, SYNCED>::FNS; 2],
        [1, 1] => [TwoRates::<1, 1, SYNCED>::FNS; 2],
        [2, 2] => [TwoRates::<2, 2, SYNCED>::FNS; 2],
        _ => [SeveralRates::FNS; 2],
    }
}

impl Limiter {
    pub(crate) fn over(store: Arc<dyn Store>, settings: Settings) -> Self {
        let tables = &store.rate_set().tables;
        let algorithms: Vec<_> = tables.iter().map(|table| table.algorithm as usize).collect();
        let is_synced = tables[0].is_synced();
        // Files that were made at different times can have different seeds.
        let has_one_hash = tables.iter().all(|table| table.hashes_like(&tables[0]));
        let check_fns = match if is_synced { settings.mode } else { Mode::Eventual } {
            _ if store.judges_every_check() || !has_one_hash => [InFull::FNS; 2],
            Mode::Eventual if settings.clock.is_some() => [SeveralRates::FNS; 2],
            Mode::Eventual if is_synced => by_algorithms::<true>(&algorithms),
            Mode::Eventual => by_algorithms::<false>(&algorithms),
            Mode::Leased if tables.len() == 1 => [FromCredit::FNS; 2],
            Mode::Leased | Mode::Strict => [InFull::FNS; 2],
        };
        Self::with_check_fns(store, settings, check_fns)
    }
}
