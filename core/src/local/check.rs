//! The check: load a key's state, read the clock, judge, and swap the result in.
//!
//! [`judge`] decides every check. The first attempt runs it once, and [`Check::decide`] in a loop
//! that also inserts keys, moves them between rates and follows an outage.
//!
//! The clock is read after the state, so a thread that is held up never judges a newer state by an
//! older time.

use super::feed::Feed;
use super::outcome::{Answer, Intent, Outcome, Refusal};
use super::rate_table::{Applied, RateTable, Shape};
use super::signals::ALL_TAGS;
use crate::base::atomic::back_off;
use crate::base::clock::{COARSE_LAG, Micros};
use crate::base::digest::Digest;
use crate::limit::options::OnOutage;
use crate::limit::quota::Quota;
use crate::limit::rule::Rule;
use crate::limit::state::{REFUSED, Receipt, Share, State};
use crate::table::slot::{Entry, Swap};

/// What an outage does to one key.
#[derive(Clone, Copy)]
pub(super) enum Restriction {
    None,
    Share(Share),
    Deny,
}

/// A cost for one table, and the key that it is for, known by its fingerprint alone.
#[derive(Clone, Copy)]
pub(crate) struct Check<'c> {
    pub(super) table: &'c RateTable,
    pub(super) fingerprint: u64,
    pub(super) applied: Applied,
    pub(super) cost: u64,
}

/// Decides every check, given whether its cost fits. The outcome has the state to write. `None` if
/// the coarse clock is not exact enough to decide.
#[inline(always)]
pub(super) fn judge<'t, A: Answer>(
    rule: Rule<'t>,
    state: State,
    fits: bool,
    cost: u64,
    intent: Intent,
    restriction: Restriction,
    is_coarse: bool,
) -> Option<Outcome<'t>> {
    if is_coarse
        && (!rule.is_settled(state, cost, fits) || A::HAS_FIGURES && rule.rounds_on_lag(state))
    {
        return None;
    }
    let charged = match (intent, restriction, rule) {
        (Intent::Charge, _, Rule::Bucket(bucket)) => Ok(bucket.cap_debt(rule.charge(state, cost))),
        (Intent::Charge, ..) => Ok(rule.charge(state, cost)),
        (_, Restriction::None, _) if fits => Ok(rule.charge(state, cost)),
        (_, Restriction::None, _) => Err(Refusal::OverLimit),
        (_, Restriction::Deny, _) => Err(Refusal::StoreUnreachable),
        (_, Restriction::Share(share), _) => match rule.charge_share(state, cost, share) {
            Err(wait) if is_coarse && wait <= COARSE_LAG => return None,
            charged => charged.map_err(|wait| Refusal::OverShare { wait }),
        },
    };
    let admits_in_full =
        fits && matches!((intent, restriction), (Intent::Check, Restriction::None));
    let before_and_cost = admits_in_full.then_some((state, cost));
    let state = match (intent, charged) {
        (Intent::Check | Intent::Charge, Ok(charged)) => charged,
        (Intent::Peek, _) | (_, Ok(_) | Err(Refusal::StoreUnreachable)) => state,
        (_, Err(_)) => state | REFUSED,
    };
    Some(Outcome { rule, state, before_and_cost, cost, refusal: charged.err() })
}

impl RateTable {
    /// `own` is a quota from `with_rate`, and `None` means the table's.
    #[inline(always)]
    pub(crate) fn check(&self, fingerprint: u64, own: Option<Quota>, cost: u64) -> Check<'_> {
        Check { table: self, fingerprint, applied: self.applied(own), cost }
    }
}

impl Check<'_> {
    /// Whether the cost is within what the rate admits at once.
    #[inline(always)]
    pub(crate) fn can_fit(&self, shape: Shape) -> bool {
        self.cost.max(1) <= self.applied.quota.capacity(shape.algorithm)
    }

    pub(super) fn with_cost(&self, cost: u64) -> Self {
        Self { cost, ..*self }
    }

    #[inline(always)]
    pub(super) fn is_urgent(&self, shape: Shape, outcome: &Outcome) -> bool {
        match self.table.feed_as(shape) {
            Some(feed) if outcome.admitted() => {
                outcome.rule.unsent_reaches_step(outcome.state, feed.signals.steps())
            }
            _ => false,
        }
    }

    /// Writes a judged state and tells the store. False if the key has changed since it was read.
    #[inline(always)]
    pub(super) fn commit(
        &self,
        shape: Shape,
        mut entry: Entry,
        next: State,
        admits: bool,
        is_urgent: bool,
    ) -> bool {
        // A refusal after the first does no compare-and-swap, so it must confirm what it read.
        let is_written = match !admits && next == entry.state() {
            true => entry.is_unchanged(),
            false => entry.swap(next) == Swap::Done,
        };
        if is_written && let Some(feed) = self.table.feed_as(shape) {
            let dirty = if admits { &feed.changed } else { &feed.refused };
            if is_urgent || !dirty.contains(entry.index()) {
                tell_store(feed, entry.index(), self.applied.own(), admits, is_urgent);
            }
        }
        is_written
    }

    /// Decides any check. With `unreachable`, the key is treated as in an outage even if none is
    /// declared yet.
    #[inline(never)]
    pub(crate) fn decide<A: Answer>(
        &self,
        key: &[u8],
        intent: Intent,
        unreachable: bool,
    ) -> (A, Receipt) {
        let (Self { table, fingerprint, applied, cost }, shape) = (*self, self.table.shape());
        let algorithm = shape.algorithm;
        let never_fits = intent != Intent::Charge && !self.can_fit(shape);
        let writes = intent != Intent::Peek && !never_fits;
        let load = || match writes {
            true => table.enter(key, fingerprint, applied),
            false => table.table.find(fingerprint),
        };
        let (mut entry, mut failures) = (load(), 0);
        let mut is_coarse = table.trusts_coarse_clock(algorithm, applied.quota) && !never_fits;
        loop {
            let mut quota = applied.quota;
            let mut is_read_as_is =
                entry.is_some_and(|it| RateTable::is_applied(shape, &it, applied));
            if let Some(held) = entry.as_mut().filter(|_| writes && !is_read_as_is) {
                table.note_burst(held.index(), applied.own());
                match table.switch(held, applied) {
                    Some(Swap::Done) => {}
                    Some(_) => {
                        entry = load();
                        continue;
                    }
                    None => quota = Quota::bucket(RateTable::refill_of(held, true), quota.burst()),
                }
                is_read_as_is = true;
            }
            // A state that another rate stamped may be ahead of the coarse clock.
            is_coarse &= is_read_as_is || entry.is_none();
            let now = if is_coarse { table.clock.coarse() } else { table.clock.now() };
            let rule = table.rule_as(shape, quota, now);
            let state = match entry {
                Some(entry) if is_read_as_is => entry.state(),
                _ => self.state_without_moving(key, entry, now),
            };
            let outcome = match never_fits {
                true => Some(Outcome {
                    rule,
                    state,
                    before_and_cost: None,
                    cost,
                    refusal: Some(Refusal::NeverFits),
                }),
                false => {
                    let restriction = self.restriction(key, entry, unreachable);
                    judge::<A>(
                        rule,
                        state,
                        rule.fits(state, cost),
                        cost,
                        intent,
                        restriction,
                        is_coarse,
                    )
                }
            };
            let Some(outcome) = outcome else {
                is_coarse = false;
                continue;
            };
            let has_effect = match outcome.refusal {
                None => intent != Intent::Probe,
                Some(refusal) => !matches!(refusal, Refusal::StoreUnreachable),
            };
            let is_final = match entry {
                None => true,
                Some(entry) => match writes && has_effect {
                    true => self.commit(
                        shape,
                        entry,
                        outcome.state,
                        outcome.admitted(),
                        self.is_urgent(shape, &outcome),
                    ),
                    false => entry.is_unchanged(),
                },
            };
            if is_final {
                let mut outcome = outcome;
                let receipt = outcome.receipt();
                // While another thread moves the key, the figures are still this check's own.
                if quota != applied.quota {
                    outcome.before_and_cost = None;
                    outcome.rule = table.rule_as(shape, applied.quota, now);
                    outcome.state = outcome.rule.adopt(outcome.state, &rule);
                }
                return (A::finish(A::draft(&outcome)), receipt);
            }
            back_off(failures);
            failures += 1;
            entry = load();
        }
    }

    /// The key's state under this check's rate, if the table has it under another or not at all.
    #[cold]
    fn state_without_moving(&self, key: &[u8], entry: Option<Entry>, now: Micros) -> State {
        let (table, quota) = (self.table, self.applied.quota);
        match (entry, &table.feed) {
            (Some(entry), _) => table.view_under(&entry, quota, now).1,
            (None, Some(feed)) => table.remote_state(feed, Digest::of(key), quota, || now),
            (None, None) => 0,
        }
    }

    #[inline(always)]
    fn restriction(&self, key: &[u8], entry: Option<Entry>, unreachable: bool) -> Restriction {
        match &self.table.feed {
            Some(feed) if unreachable || feed.signals.down() != 0 => {
                in_outage(self.table, key, entry.map(|entry| entry.index()), unreachable)
            }
            _ => Restriction::None,
        }
    }
}

#[inline(never)]
fn tell_store(feed: &Feed, slot: usize, own: Option<Quota>, admits: bool, is_urgent: bool) {
    if let Some(quota) = own {
        feed.set_burst(slot, quota.burst());
    }
    // A refusal that is counted goes in `changed` and not in `refused`, so that the key's next
    // refusal comes here too.
    let is_counted = !admits && feed.signals.looks_for_floods() && feed.count_refusal(slot);
    if admits || is_counted { &feed.changed } else { &feed.refused }.insert(slot);
    feed.signals.activity.wake(false);
    if is_urgent {
        feed.set_urgent(slot);
    }
}

#[cold]
fn in_outage(table: &RateTable, key: &[u8], slot: Option<usize>, unreachable: bool) -> Restriction {
    let (feed, down) = (table.feed(), table.signals().down());
    let digest = || slot.map_or_else(|| Digest::of(key), |slot| feed.digest(slot));
    if !(unreachable || down == ALL_TAGS || down >> digest().tag() & 1 == 1) {
        return Restriction::None;
    }
    let share = match feed.signals.on_outage {
        OnOutage::Deny => return Restriction::Deny,
        OnOutage::Divide => Some(Share { part: 1, whole: feed.signals.nodes() }),
        OnOutage::Local => slot.and_then(|slot| table.share(slot)),
    };
    share.map_or(Restriction::None, Restriction::Share)
}
