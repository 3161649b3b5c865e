//! The check: a quick first attempt, and the loop that handles everything else.
//!
//! The clock is read after the state, and again after each failed swap, so a thread that was held
//! up never writes an old window over a newer one.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Lane;
use crate::algorithm::{REFUSED, Receipt, Rule, Share, State};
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

    #[inline]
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
    /// A check of cost 1 for a known key, in one attempt on the coarse clock. `None` leaves it,
    /// with nothing changed, to [`Self::decide`]. With `SHARED` the store must be healthy.
    #[inline(always)]
    pub(crate) fn quick<const BUCKET: bool, const SHARED: bool>(&self, key: &[u8]) -> Option<bool> {
        let mut entry = self.table.glance(self.table.fingerprint(key))?;
        if !self.trusts_coarse_clock.load(Relaxed) {
            return None;
        }
        let (rule, state) = (self.rule_as(BUCKET, SHARED, self.clock.coarse()), entry.state());
        let fits = rule.fits(state, 1);
        if !rule.is_settled(state, 1, fits) {
            return None;
        }
        if fits {
            let Swap::Done = entry.swap(rule.charge(state, 1)) else {
                back_off(3);
                return None;
            };
        } else if state & REFUSED == 0 {
            return None;
        }
        if SHARED {
            self.tell_store(&entry, &rule, fits);
        }
        Some(fits)
    }

    /// With `unreachable`, the key is treated as in an outage even if none is declared yet.
    #[inline]
    pub(crate) fn decide(
        &self,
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
            let rule = self.rule(if coarse { self.clock.coarse() } else { self.clock.now() });
            let fits = rule.fits(state, cost);
            let misleads = || matches!(rule, Rule::Bucket(bucket) if bucket.rounds_on_lag(state));
            if coarse && (!rule.is_settled(state, cost, fits) || misleads()) {
                coarse = false;
                continue;
            }
            let charged = match (intent, self.restriction(key, entry, unreachable), rule) {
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
                Err(_) => state | REFUSED,
            };
            let swapped = if next == state { Swap::Done } else { held.swap(next) };
            match swapped {
                Swap::Done => {
                    self.tell_store(held, &rule, charged.is_ok());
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
    #[inline]
    pub(crate) fn enter(&self, key: &[u8], fingerprint: u64) -> Entry<'_> {
        self.table.glance(fingerprint).unwrap_or_else(|| {
            self.table.insert(fingerprint, self, |index| match &self.outbox {
                Some(outbox) => outbox.prepare(index, Digest::of(key)),
                None => 0,
            })
        })
    }

    #[cold]
    fn first_state(&self, key: &[u8]) -> State {
        self.outbox.as_ref().map_or(0, |outbox| outbox.heard_state(Digest::of(key)))
    }

    #[inline(always)]
    fn tell_store(&self, entry: &Entry, rule: &Rule, admitted: bool) {
        let Some(outbox) = &self.outbox else { return };
        if admitted {
            outbox.changed.mark(entry.index());
            if rule.unsent_reaches_step(entry.state(), outbox.signals.steps()) {
                outbox.hurry(entry.index());
            }
        } else {
            outbox.refused.mark(entry.index());
        }
    }

    #[inline]
    fn restriction(&self, key: &[u8], entry: Option<Entry>, unreachable: bool) -> Restriction {
        let Some(outbox) = &self.outbox else { return Restriction::None };
        let down = outbox.signals.down();
        let digest = || entry.map_or_else(|| Digest::of(key), |entry| outbox.digest(entry.index()));
        let in_outage = down == super::ALL_TAGS || (down != 0 && down >> digest().tag() & 1 == 1);
        if !(in_outage || unreachable) {
            return Restriction::None;
        }
        let share = match outbox.signals.on_outage {
            OnOutage::Deny => return Restriction::Deny,
            OnOutage::Divide => Some(Share { part: 1, whole: outbox.signals.nodes() }),
            OnOutage::Local => entry.and_then(|entry| outbox.share(entry.index())),
        };
        share.map_or(Restriction::None, Restriction::Share)
    }
}
