//! The check in full: any cost, any intent, new keys, contention and outages.
//!
//! A thread that was held up must not write an old window over a newer one. So a reading that is
//! behind the state's window is not trusted, and the fine clock is read after the state.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Kind, Lane, Outbox};
use crate::algorithm::{FULL, REFUSED, Receipt, Rule, Share, State};
use crate::clock::{Micros, SECOND};
use crate::decision::{Decision, Reason};
use crate::key::Digest;
use crate::options::OnOutage;
use crate::primitives::back_off;
use crate::table::{Entry, Swap};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    /// Changes nothing.
    Peek,
    /// Charges nothing, but a refusal is real and is recorded.
    Probe,
    Check,
    /// Charges whether or not the cost fits.
    Charge,
}

#[derive(Clone, Copy, Debug)]
enum Refusal {
    NeverFits,
    OverLimit,
    OverShare { wait: Micros },
    StoreUnreachable,
}

/// What a check did. Turning it into a [`Decision`] takes divisions that `allow` has no use for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outcome {
    rule: Rule,
    state: State,
    cost: u32,
    refusal: Option<Refusal>,
}

impl Outcome {
    /// An answer that the store gave, with the state that it reported.
    pub(crate) fn from_store(rule: Rule, state: State, cost: u32, admitted: bool) -> Self {
        Self { rule, state, cost, refusal: (!admitted).then_some(Refusal::OverLimit) }
    }

    #[inline]
    pub(crate) fn admitted(&self) -> bool {
        self.refusal.is_none()
    }

    #[inline]
    pub(crate) fn receipt(&self) -> Receipt {
        self.rule.receipt(self.state)
    }

    #[inline(always)]
    pub(crate) fn decision(&self, lane: &Lane) -> Decision {
        let Self { rule, state, cost, refusal } = *self;
        let (reason, wait, remaining) = match refusal {
            None => (None, 0, rule.remaining(state)),
            Some(Refusal::NeverFits) => {
                (Some(Reason::NeverFits), lane.window, rule.remaining(state))
            }
            Some(Refusal::OverLimit) => {
                (Some(Reason::OverLimit), rule.wait(state, cost).max(1), rule.remaining(state))
            }
            Some(Refusal::OverShare { wait }) => (Some(Reason::OverLimit), wait, 0),
            Some(Refusal::StoreUnreachable) => (Some(Reason::StoreUnreachable), SECOND, 0),
        };
        Decision {
            allowed: refusal.is_none(),
            limit: lane.limits().0.into(),
            window: Duration::from_micros(lane.window),
            remaining,
            retry_after: Duration::from_micros(wait),
            reset_after: Duration::from_micros(rule.reset_after(state)),
            reason,
        }
    }
}

/// What an outage does to one key.
#[derive(Clone, Copy)]
enum Restriction {
    None,
    Share(Share),
    Deny,
}

impl Lane {
    /// With `unreachable`, the key is treated as in an outage even if none is declared yet.
    pub(crate) fn decide(
        &self,
        key: &[u8],
        cost: u64,
        intent: Intent,
        unreachable: bool,
    ) -> Outcome {
        self.decide_as(self.kind(), key, cost, intent, unreachable)
    }

    /// [`Self::decide`] compiled for a check on each kind of lane, so that the branches for the
    /// others fall away and the outcome stays in registers.
    #[inline(always)]
    pub(crate) fn check<T>(&self, key: &[u8], cost: u64, describe: impl Fn(Outcome) -> T) -> T {
        let (intent, kind) = (Intent::Check, |bucket, shared| Kind { bucket, shared });
        match (self.is_bucket(), self.outbox.is_some()) {
            (true, false) => describe(self.decide_as(kind(true, false), key, cost, intent, false)),
            (true, true) => describe(self.decide_as(kind(true, true), key, cost, intent, false)),
            (false, shared) => {
                describe(self.decide_as(kind(false, shared), key, cost, intent, false))
            }
        }
    }

    #[inline(always)]
    fn decide_as(
        &self,
        kind: Kind,
        key: &[u8],
        cost: u64,
        intent: Intent,
        unreachable: bool,
    ) -> Outcome {
        let capacity = u64::from(self.limits().1);
        let never_fits = intent != Intent::Charge && (cost > capacity || capacity == 0);
        let writes = intent != Intent::Peek && !never_fits;
        let cost = cost.min(u32::MAX.into()) as u32;
        let fingerprint = self.table.fingerprint(key);
        let mut entry =
            if writes { Some(self.enter(key, fingerprint)) } else { self.table.find(fingerprint) };
        let mut coarse = self.trusts_coarse_clock.load(Relaxed);
        let mut failures = 0;
        loop {
            let state = entry.map_or_else(|| self.first_state(key), |entry| entry.state());
            let version = kind.bucket.then(|| self.drain_version());
            let now = if coarse { self.clock.coarse() } else { self.clock.now() };
            let rule = self.rule_as(kind, now);
            if version.is_some_and(|version| version != self.drain_version()) {
                continue;
            }
            let fits = rule.fits(state, cost);
            let misleads = || matches!(rule, Rule::Bucket(bucket) if bucket.rounds_on_lag(state));
            if coarse && (!rule.is_settled(state, cost, fits) || misleads()) {
                coarse = false;
                continue;
            }
            let restriction = match &self.outbox {
                Some(outbox) if kind.shared && (unreachable || outbox.signals.down() != 0) => {
                    restriction(outbox, key, entry.map(|entry| entry.index()), unreachable)
                }
                _ => Restriction::None,
            };
            let charged = match (intent, restriction, rule) {
                _ if never_fits => Err(Refusal::NeverFits),
                (Intent::Charge, _, Rule::Bucket(bucket)) => {
                    Ok(bucket.cap_debt(rule.charge(state, cost)))
                }
                (Intent::Charge, ..) => Ok(rule.charge(state, cost)),
                (_, Restriction::None, _) if fits => Ok(rule.charge(state, cost)),
                (_, Restriction::None, _) => Err(Refusal::OverLimit),
                (_, Restriction::Deny, _) => Err(Refusal::StoreUnreachable),
                (_, Restriction::Share(share), _) => match rule.charge_share(state, cost, share) {
                    Err(wait) if coarse && wait <= crate::clock::COARSE_LAG => {
                        coarse = false;
                        continue;
                    }
                    charged => charged.map_err(|wait| Refusal::OverShare { wait }),
                },
            };
            let outcome = Outcome { rule, state, cost, refusal: charged.err() };
            let Some(held) = entry.as_mut().filter(|_| writes) else { return outcome };
            let next = match charged {
                Ok(_) if intent == Intent::Probe => return outcome,
                Err(Refusal::StoreUnreachable) => return outcome,
                Ok(next) => next,
                Err(_) if rule.fits(state, 1) || coarse && !rule.is_settled(state, 1, false) => {
                    state | REFUSED
                }
                Err(_) => state | REFUSED | FULL,
            };
            let swapped = if next == state { Swap::Done } else { held.swap(next) };
            match swapped {
                Swap::Done => {
                    match charged {
                        _ if !kind.shared => {}
                        Ok(_) => self.tell_store(
                            held.index(),
                            rule.unsent_reaches_step(next, self.outbox().signals.steps()),
                        ),
                        Err(_) => self.note_refusal(held.index()),
                    }
                    return Outcome { state: next, ..outcome };
                }
                Swap::Changed => {
                    back_off(failures);
                    failures += 1;
                    // The pause made the state stale, and a stale state is a sure failure.
                    if let Swap::Evicted = held.reload() {
                        entry = Some(self.enter(key, fingerprint));
                    }
                }
                Swap::Evicted => entry = Some(self.enter(key, fingerprint)),
            }
        }
    }

    /// The key's entry, made if need be.
    #[inline(always)]
    pub(crate) fn enter(&self, key: &[u8], fingerprint: u64) -> Entry<'_> {
        match self.table.glance(fingerprint) {
            Some(entry) => entry,
            None => self.insert(key, fingerprint),
        }
    }

    #[cold]
    #[inline(never)]
    fn insert(&self, key: &[u8], fingerprint: u64) -> Entry<'_> {
        self.table.insert(fingerprint, self, |index| match &self.outbox {
            Some(outbox) => outbox.prepare(index, Digest::of(key)),
            None => 0,
        })
    }

    #[cold]
    fn first_state(&self, key: &[u8]) -> State {
        self.outbox.as_ref().map_or(0, |outbox| outbox.heard_state(Digest::of(key)))
    }

    #[inline(always)]
    pub(super) fn tell_store(&self, index: usize, is_urgent: bool) {
        let Some(outbox) = &self.outbox else { return };
        outbox.changed.mark(index);
        if is_urgent {
            outbox.hurry(index);
        }
    }

    #[inline(always)]
    pub(super) fn note_refusal(&self, index: usize) {
        if let Some(outbox) = &self.outbox {
            outbox.refused.mark(index);
        }
    }
}

#[inline(never)]
fn restriction(outbox: &Outbox, key: &[u8], slot: Option<usize>, unreachable: bool) -> Restriction {
    let down = outbox.signals.down();
    let digest = || slot.map_or_else(|| Digest::of(key), |index| outbox.digest(index));
    if !(unreachable || down == super::ALL_TAGS || down >> digest().tag() & 1 == 1) {
        return Restriction::None;
    }
    let share = match outbox.signals.on_outage {
        OnOutage::Deny => return Restriction::Deny,
        OnOutage::Divide => Some(Share { part: 1, whole: outbox.signals.nodes() }),
        OnOutage::Local => slot.and_then(|index| outbox.share(index)),
    };
    share.map_or(Restriction::None, Restriction::Share)
}
