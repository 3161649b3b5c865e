//! Several limits checked as one.

use std::borrow::Borrow;
use std::time::Instant;

use super::async_verbs::unanswered;
use super::limiter::Limiter;
use crate::base::clock::coarse_monotonic;
use crate::base::future::Pending;
use crate::base::key::Key;
use crate::limit::decision::{Decision, Reason};
use crate::limit::state::Receipt;
use crate::local::attempt::Attempt;
use crate::local::chain::Chain;
use crate::local::outcome::{Answer, Intent, Verdict};
use crate::local::rate_set::Receipts;
use crate::local::rate_table::Shape;
use crate::local::together::all_or_nothing;
use crate::store::task;

/// Checks each `(limiter, key, cost)`, and charges all of them or none. The decision is the
/// tightest; for an empty list it admits, with a limit of `u64::MAX`. The whole call waits for at
/// most the longest of the limiters' timeouts.
///
/// ```
/// use tidegate::{Limiter, check_all};
///
/// let (team, route) = (Limiter::new("10/hour")?, Limiter::new("1/hour")?);
/// let both = [(&team, "acme", 1), (&route, "acme /export", 1)];
/// assert!(check_all(&both).allowed && !check_all(&both).allowed);
/// assert_eq!(team.peek("acme", 1).remaining, 9);
/// # Ok::<(), tidegate::Error>(())
/// ```
pub fn check_all<K: Key>(checks: &[(&Limiter, K, u64)]) -> Decision {
    if let Some(decision) = admit_pair(checks).or_else(|| attempt_all(checks)) {
        return decision;
    }
    check_all_by(checks, slowest(checks).map(Limiter::deadline), &mut [])
}

/// The key's fingerprint, if the limiter has one rate, never waits, is no dry run and bans nobody,
/// and no control bears on the key.
#[inline(always)]
fn fast_path_fingerprint(limiter: &Limiter, key: &impl Key) -> Option<u64> {
    let fingerprint = key.fingerprint(&limiter.first.hasher);
    let is_simple = limiter.as_built.is_one_local_rate && limiter.as_built.only_counts_refusals;
    (is_simple && !limiter.needs_request(fingerprint)).then_some(fingerprint)
}

/// Two limiters, each with a fingerprint and a cost.
type Pair<'l> = [(&'l Limiter, u64, u64); 2];
type AdmitPair = fn(&Pair, &dyn Fn(Receipt)) -> Option<Decision>;

/// The commonest case of [`attempt_all`], which would take half as long again: two that both admit.
#[inline(always)]
fn admit_pair<K: Key>(checks: &[(&Limiter, K, u64)]) -> Option<Decision> {
    const fn after<const FIRST: usize, const SYNCED: bool>() -> [AdmitPair; 3] {
        [admit_as::<FIRST, 0, SYNCED>, admit_as::<FIRST, 1, SYNCED>, admit_as::<FIRST, 2, SYNCED>]
    }
    const fn forms<const SYNCED: bool>() -> [[AdmitPair; 3]; 3] {
        [after::<0, SYNCED>(), after::<1, SYNCED>(), after::<2, SYNCED>()]
    }
    let [(first, key, cost), (second, second_key, second_cost)] = checks else { return None };
    let [ours, theirs] = [first.first.shape(), second.first.shape()];
    let is_manual = |limiter: &Limiter| limiter.first.clock.manual().is_some();
    if ours.is_synced != theirs.is_synced || is_manual(first) || is_manual(second) {
        return None;
    }
    let pair = [
        (*first, fast_path_fingerprint(first, key)?, *cost),
        (*second, fast_path_fingerprint(second, second_key)?, *second_cost),
    ];
    let forms = &const { &[forms::<false>(), forms::<true>()] }[usize::from(ours.is_synced)];
    let undo = |receipt| key.with_bytes(|key| first.undo(key, *cost, &[receipt]));
    forms[ours.algorithm as usize][theirs.algorithm as usize](&pair, &undo)
}

fn admit_as<const FIRST: usize, const SECOND: usize, const SYNCED: bool>(
    pair: &Pair,
    undo: &dyn Fn(Receipt),
) -> Option<Decision> {
    let shapes = [Shape::of(FIRST, SYNCED), Shape::of(SECOND, SYNCED)];
    let [(first, ours, cost), (second, theirs, second_cost)] = *pair;
    let entries = (first.first.guess(shapes[0], ours)?, second.first.guess(shapes[1], theirs)?);
    let now = coarse_monotonic();
    let attempts = [
        first.first_check(ours, cost).on(shapes[0], entries.0)?,
        second.first_check(theirs, second_cost).on(shapes[1], entries.1)?,
    ];
    let tightest = Attempt::admit_both::<Decision>(attempts, shapes, now, undo)?;
    Some(Decision::finish(tightest).named(pair[tightest.number() % 2].0.as_built.name))
}

/// The first attempt, where each entry has a [`fast_path_fingerprint`].
#[inline]
fn attempt_all<K: Key>(checks: &[(&Limiter, K, u64)]) -> Option<Decision> {
    if checks.len() > Chain::MOST {
        return None;
    }
    let mut chain = Chain::default();
    for (limiter, key, cost) in checks {
        chain.add(limiter.first_check(fast_path_fingerprint(limiter, key)?, *cost));
    }
    let Some(tightest) = chain.attempt::<Decision>() else {
        for ((limiter, key, cost), receipt) in checks.iter().zip(chain.charged()) {
            key.with_bytes(|key| limiter.undo(key, *cost, &[*receipt]));
        }
        return None;
    };
    if !tightest.is_allowed() {
        let refusing = checks.iter().enumerate().filter(|(number, _)| chain.has_refused(*number));
        for (_, (limiter, key, _)) in refusing {
            key.with_bytes(|key| limiter.count_refusal(key, Reason::OverLimit));
        }
    }
    Some(Decision::finish(tightest).named(checks[tightest.number()].0.as_built.name))
}

/// Of the limiters that can wait, the one with the longest timeout.
fn slowest<'l, K>(checks: &[(&'l Limiter, K, u64)]) -> Option<&'l Limiter> {
    let waiting = checks.iter().map(|(limiter, ..)| *limiter).filter(|it| it.may_wait());
    waiting.max_by_key(|limiter| limiter.timeout())
}

/// Checks a list that is not empty. `decide` gives one entry's decision and receipts for a cost and
/// an intent. It is a macro so that `decide` can `await`.
macro_rules! check_list {
    ($checks:expr, $receipts:expr, |$number:ident, $cost:ident, $intent:ident| $decide:expr) => {{
        let (checks, mut repeated) = ($checks, None);
        let decision = all_or_nothing! {
            limits: checks.len(), intent: Intent::Check, probes: true,
            decide: |$number, $intent| {
                let $cost = checks[$number].2;
                let (decision, receipts): (Decision, _) = $decide;
                // A dry run that would have refused has charged nothing.
                $receipts[$number] = decision.reason.is_none().then_some(receipts);
                decision
            },
            undo: |charged| {
                undo(&checks[..charged], &$receipts);
                repeated = whole_cost(checks, charged).map(|whole| (charged, whole, Intent::Peek));
            },
        };
        // A key that is listed twice was refused by its own charge, which is gone again.
        match repeated {
            Some(($number, $cost, $intent)) => {
                Some($decide.0).filter(|whole| !whole.allowed).unwrap_or(decision)
            }
            None => decision,
        }
    }};
}

fn undo<L: Borrow<Limiter>, K: Key>(charged: &[(L, K, u64)], receipts: &[Option<Receipts>]) {
    for ((limiter, key, cost), receipts) in charged.iter().zip(receipts) {
        if let Some(receipts) = receipts {
            key.with_bytes(|key| limiter.borrow().undo(key, *cost, receipts));
        }
    }
}

/// What a list asks of one entry's counts, if that is more than the entry does.
fn whole_cost<L: Borrow<Limiter>, K: Key>(checks: &[(L, K, u64)], number: usize) -> Option<u64> {
    let (limiter, key, cost) = &checks[number];
    let same = checks.iter().filter(|(other, theirs, _)| {
        other.borrow().id() == limiter.borrow().id()
            && key.with_bytes(|key| theirs.with_bytes(|theirs| key == theirs))
    });
    Some(same.fold(0, |sum: u64, (.., cost)| sum.saturating_add(*cost))).filter(|sum| sum > cost)
}

/// Notes each entry's own decision in `each`, unless that is empty.
fn check_all_by<K: Key>(
    checks: &[(&Limiter, K, u64)],
    deadline: Option<Instant>,
    each: &mut [Decision],
) -> Decision {
    /// Only a longer list allocates.
    const ON_STACK: usize = 8;
    if checks.is_empty() {
        return Decision::UNLIMITED;
    }
    let mut few = [None; ON_STACK];
    let mut many = vec![None; if checks.len() > ON_STACK { checks.len() } else { 0 }];
    let receipts: &mut [Option<Receipts>] = if many.is_empty() { &mut few } else { &mut many };
    check_list!(checks, receipts, |number, cost, intent| {
        let (limiter, key, _) = &checks[number];
        key.with_bytes(|key| {
            let mut request = limiter.request(key, cost, intent);
            let decision = limiter.decide(&mut request, deadline);
            if let Some(own) = each.get_mut(number) {
                *own = decision;
            }
            (decision, request.receipts)
        })
    })
}

/// [`check_all`] for any executor. The check starts at once.
pub fn check_all_async<K: Key>(checks: &[(&Limiter, K, u64)]) -> Pending<Decision> {
    let Some(slow) = slowest(checks) else {
        return Pending::ready(check_all(checks));
    };
    let asked = ask_all(owned(checks), slow.deadline());
    task::start(async move { asked.await.0 }, unanswered)
}

/// [`check_all_async`] that also gives each entry's own decision, if all were admitted. A later
/// peek would include the requests that came meanwhile.
#[doc(hidden)]
pub fn check_each_async<K: Key>(
    checks: &[(&Limiter, K, u64)],
) -> Pending<(Decision, Vec<Decision>)> {
    let Some(slow) = slowest(checks) else {
        let mut each = vec![Decision::UNLIMITED; checks.len()];
        return Pending::ready((check_all_by(checks, None, &mut each), each));
    };
    task::start(ask_all(owned(checks), slow.deadline()), || (unanswered(), Vec::new()))
}

fn owned<K: Key>(checks: &[(&Limiter, K, u64)]) -> Vec<(Limiter, Vec<u8>, u64)> {
    let own = |(limiter, key, cost): &(&Limiter, K, u64)| {
        ((*limiter).clone(), key.with_bytes(<[u8]>::to_vec), *cost)
    };
    checks.iter().map(own).collect()
}

async fn ask_all(
    owned: Vec<(Limiter, Vec<u8>, u64)>,
    deadline: Instant,
) -> (Decision, Vec<Decision>) {
    let mut receipts = vec![None; owned.len()];
    let mut each = vec![Decision::UNLIMITED; owned.len()];
    let tightest = check_list!(&owned[..], receipts, |number, cost, intent| {
        let (limiter, key, _) = &owned[number];
        let mut request = limiter.request(key, cost, intent);
        let decision = match limiter.try_decide(&mut request) {
            Some(decision) => decision,
            None => limiter.ask(&mut request, deadline).await,
        };
        each[number] = decision;
        (decision, request.receipts)
    });
    (tightest, each)
}
