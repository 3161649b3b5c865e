//! Several limits checked as one.

use std::borrow::Borrow;
use std::time::Instant;

use super::limiter::Limiter;
use super::waiting::unanswered;
use crate::base::future::Pending;
use crate::base::key::Key;
use crate::limit::decision::{Decision, Reason};
use crate::local::chain::Chain;
use crate::local::outcome::{Answer, Intent, Verdict};
use crate::local::rate_set::Receipts;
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
    attempt_all(checks)
        .unwrap_or_else(|| check_all_by(checks, slowest(checks).map(Limiter::deadline), &mut []))
}

/// The first attempt, for limiters of one rate that never wait, admit nothing anyway and ban nobody.
#[inline]
fn attempt_all<K: Key>(checks: &[(&Limiter, K, u64)]) -> Option<Decision> {
    if checks.len() > Chain::MOST {
        return None;
    }
    let mut chain = Chain::default();
    for (limiter, key, cost) in checks {
        let fingerprint = key.fingerprint(&limiter.first.hasher);
        let is_simple = limiter.shared.is_one_local_rate && limiter.shared.only_counts_refusals;
        if !is_simple || limiter.needs_request(fingerprint) {
            return None;
        }
        chain.add(limiter.first_check(fingerprint, *cost));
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
    Some(Decision::finish(tightest).named(checks[tightest.number()].0.shared.name))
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
        receipts.inspect(|it| key.with_bytes(|key| limiter.borrow().undo(key, *cost, it)));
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
