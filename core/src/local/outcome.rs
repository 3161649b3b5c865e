//! What a check did, and the answers that can be made of that.

use std::cmp::Reverse;
use std::time::Duration;

use crate::base::clock::{Micros, SECOND};
use crate::limit::decision::{Decision, Reason};
use crate::limit::rule::Rule;
use crate::limit::state::{Receipt, State};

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
pub(super) enum Refusal {
    NeverFits,
    OverLimit,
    OverShare { wait: Micros },
    StoreUnreachable,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Outcome<'t> {
    pub(super) rule: Rule<'t>,
    /// After the check.
    pub(super) state: State,
    /// The state before and the cost added, where that is all that happened. The figures come
    /// quicker from those.
    pub(super) before_and_cost: Option<(State, u64)>,
    pub(super) cost: u64,
    pub(super) refusal: Option<Refusal>,
}

impl<'t> Outcome<'t> {
    /// An answer that the store gave, with the state that it reported.
    #[inline(always)]
    pub(crate) fn from_store(rule: Rule<'t>, state: State, cost: u64, admitted: bool) -> Self {
        Self {
            rule,
            state,
            before_and_cost: None,
            cost,
            refusal: (!admitted).then_some(Refusal::OverLimit),
        }
    }

    #[inline(always)]
    pub(crate) fn admitted(&self) -> bool {
        self.refusal.is_none()
    }

    #[inline(always)]
    pub(crate) fn receipt(&self) -> Receipt {
        self.rule.receipt(self.state)
    }

    #[inline(always)]
    fn figures(&self) -> Figures {
        let Self { rule, state, before_and_cost, cost, refusal } = *self;
        let (before, charged) = before_and_cost.unwrap_or((state, 0));
        let (used, reset) = rule.standing(before, charged);
        let remaining = rule.capacity().saturating_sub(used);
        let (reason, wait, remaining) = match refusal {
            None => (None, 0, remaining),
            Some(Refusal::NeverFits) => (Some(Reason::NeverFits), rule.length(), remaining),
            Some(Refusal::OverLimit) => {
                (Some(Reason::OverLimit), rule.wait(state, cost).max(1), remaining)
            }
            Some(Refusal::OverShare { wait }) => (Some(Reason::OverLimit), wait, 0),
            Some(Refusal::StoreUnreachable) => (Some(Reason::StoreUnreachable), SECOND, 0),
        };
        let (limit, window) = (rule.limit(), rule.length());
        Figures { number: 0, reason, limit, window, remaining, wait, reset }
    }

    pub(crate) fn decision(&self) -> Decision {
        Decision::finish(self.figures())
    }
}

/// A [`Decision`] in whole microseconds, which is cheaper to compare and to keep.
#[derive(Clone, Copy)]
pub(crate) struct Figures {
    /// Of several limits, the one that it describes.
    number: u8,
    reason: Option<Reason>,
    limit: u64,
    window: Micros,
    remaining: u64,
    wait: Micros,
    reset: Micros,
}

impl Figures {
    #[inline(always)]
    pub(crate) fn number(&self) -> usize {
        self.number.into()
    }
}

/// A refusal is tighter than an admission, the longer wait among refusals, and otherwise the one
/// with less left.
#[inline(always)]
fn tightness<T>(
    allowed: bool,
    reason: Option<Reason>,
    [wait, reset]: [T; 2],
    remaining: u64,
) -> impl Ord
where
    T: Ord,
{
    (!allowed, reason == Some(Reason::NeverFits), wait, Reverse(remaining), reset)
}

/// An answer that can be combined with those of other limits.
pub(crate) trait Verdict: Sized {
    fn is_allowed(&self) -> bool;

    /// The one to report.
    fn tighter(self, other: Self) -> Self;
}

/// What a caller reads of a check. The figures of a [`Decision`] take divisions that a `bool`
/// spares.
pub(crate) trait Answer: Verdict + Copy {
    /// Its form until the tightest is known.
    type Draft: Verdict + Copy;

    const HAS_FIGURES: bool;

    fn draft(outcome: &Outcome) -> Self::Draft;

    /// As the answer of the limit with this number.
    fn numbered(draft: Self::Draft, number: usize) -> Self::Draft;

    fn finish(draft: Self::Draft) -> Self;

    fn from_decision(decision: Decision) -> Self;

    fn admission(figures: impl FnOnce() -> Decision) -> Self;

    /// As a dry run reports it.
    fn admitted_anyway(self) -> Self;

    fn named(self, name: Option<&'static str>) -> Self;

    /// Of a refusal. One with no figures must be for being over the limit.
    fn reason(&self) -> Reason;

    /// A refusal that starts a ban of this length.
    fn banned_for(self, length: Micros) -> Self;
}

impl Verdict for bool {
    #[inline(always)]
    fn is_allowed(&self) -> bool {
        *self
    }

    #[inline(always)]
    fn tighter(self, other: Self) -> Self {
        self && other
    }
}

impl Answer for bool {
    type Draft = Self;

    const HAS_FIGURES: bool = false;

    #[inline(always)]
    fn draft(outcome: &Outcome) -> Self {
        outcome.admitted()
    }

    #[inline(always)]
    fn numbered(draft: Self, _: usize) -> Self {
        draft
    }

    #[inline(always)]
    fn finish(draft: Self) -> Self {
        draft
    }

    fn from_decision(decision: Decision) -> Self {
        decision.allowed
    }

    #[inline(always)]
    fn admission(_: impl FnOnce() -> Decision) -> Self {
        true
    }

    fn admitted_anyway(self) -> Self {
        true
    }

    #[inline(always)]
    fn named(self, _: Option<&'static str>) -> Self {
        self
    }

    #[inline(always)]
    fn reason(&self) -> Reason {
        Reason::OverLimit
    }

    fn banned_for(self, _: Micros) -> Self {
        self
    }
}

impl Verdict for Figures {
    #[inline(always)]
    fn is_allowed(&self) -> bool {
        self.reason.is_none()
    }

    #[inline(always)]
    fn tighter(self, other: Self) -> Self {
        let of =
            |it: Self| tightness(it.is_allowed(), it.reason, [it.wait, it.reset], it.remaining);
        if of(other) > of(self) { other } else { self }
    }
}

impl Verdict for Decision {
    #[inline(always)]
    fn is_allowed(&self) -> bool {
        self.allowed
    }

    fn tighter(self, other: Self) -> Self {
        let of = |it: Self| {
            tightness(it.allowed, it.reason, [it.retry_after, it.reset_after], it.remaining)
        };
        if of(other) > of(self) { other } else { self }
    }
}

impl Answer for Decision {
    type Draft = Figures;

    const HAS_FIGURES: bool = true;

    #[inline(always)]
    fn draft(outcome: &Outcome) -> Figures {
        outcome.figures()
    }

    #[inline(always)]
    fn numbered(draft: Figures, number: usize) -> Figures {
        Figures { number: number as u8, ..draft }
    }

    #[inline(always)]
    fn finish(Figures { reason, limit, window, remaining, wait, reset, .. }: Figures) -> Self {
        let (window, retry_after, reset_after) = (
            Duration::from_micros(window),
            Duration::from_micros(wait),
            Duration::from_micros(reset),
        );
        Self {
            allowed: reason.is_none(),
            limit,
            window,
            remaining,
            retry_after,
            reset_after,
            reason,
            name: None,
        }
    }

    fn from_decision(decision: Decision) -> Self {
        decision
    }

    #[inline(always)]
    fn admission(figures: impl FnOnce() -> Decision) -> Self {
        figures()
    }

    #[inline(always)]
    fn admitted_anyway(self) -> Self {
        Self { allowed: true, ..self }
    }

    #[inline(always)]
    fn named(self, name: Option<&'static str>) -> Self {
        Self { name, ..self }
    }

    #[inline(always)]
    fn reason(&self) -> Reason {
        self.reason.unwrap_or(Reason::OverLimit)
    }

    fn banned_for(self, length: Micros) -> Self {
        let [retry_after, reset_after] =
            [self.retry_after, self.reset_after].map(|it| it.max(Duration::from_micros(length)));
        Self { retry_after, reset_after, ..self }
    }
}

/// An answer that could not be had counts for less than a refusal, and more than an admission.
impl<V: Verdict, E> Verdict for Result<V, E> {
    fn is_allowed(&self) -> bool {
        self.as_ref().is_ok_and(V::is_allowed)
    }

    fn tighter(self, other: Self) -> Self {
        match (self, other) {
            (Ok(first), Ok(second)) => Ok(first.tighter(second)),
            (Ok(refusal), _) | (_, Ok(refusal)) if !refusal.is_allowed() => Ok(refusal),
            (Err(failure), _) | (_, Err(failure)) => Err(failure),
        }
    }
}
