//! The first attempt at several limits, which charges all of them or none.
//!
//! Each limit is judged, then hands on to the next, and writes only when all have been judged. As
//! calls, and not a loop over stored plans, each step is compiled for its own table's shape and
//! stores no plan, which takes a quarter fewer instructions.

use arrayvec::ArrayVec;

use super::check::Check;
use super::outcome::{Answer, Verdict};
use super::rate_table::Shape;
use crate::base::clock::{Micros, coarse_monotonic};
use crate::limit::rate::MAX_RATES;
use crate::limit::state::Receipt;

#[derive(Default)]
pub(crate) struct Chain<'c> {
    checks: ArrayVec<Check<'c>, MAX_RATES>,
    /// The receipts of the limits that have been charged, which are the first so many.
    receipts: ArrayVec<Receipt, MAX_RATES>,
    /// A bit for each limit that refused.
    refusing: u32,
}

type Step<A> = fn(&mut Chain, usize, Micros) -> Option<<A as Answer>::Draft>;

impl<'c> Chain<'c> {
    pub(crate) const MOST: usize = MAX_RATES;

    #[inline(always)]
    pub(crate) fn add(&mut self, check: Check<'c>) {
        self.checks.push(check);
    }

    /// The tightest answer. If it gives up, the caller must undo [`Self::charged`].
    #[inline(always)]
    pub(crate) fn attempt<A: Answer>(&mut self) -> Option<A::Draft> {
        self.run::<A>(self.checks.len().checked_sub(1)?, coarse_monotonic())
    }

    pub(crate) fn charged(&self) -> &[Receipt] {
        &self.receipts
    }

    pub(crate) fn has_refused(&self, number: usize) -> bool {
        self.refusing >> number & 1 == 1
    }

    /// Attempts the limits up to this one. `earlier` is a coarse reading of the system's clock.
    #[inline(always)]
    fn run<A: Answer>(&mut self, last: usize, earlier: Micros) -> Option<A::Draft> {
        const fn steps<A: Answer, const SYNCED: bool>() -> [Step<A>; 3] {
            [step::<A, 0, SYNCED>, step::<A, 1, SYNCED>, step::<A, 2, SYNCED>]
        }
        let steps = const { &[steps::<A, false>(), steps::<A, true>()] };
        let Shape { algorithm, is_synced } = self.checks.get(last)?.table.shape();
        steps[usize::from(is_synced)][algorithm as usize](self, last, earlier)
    }
}

fn step<A: Answer, const ALGORITHM: usize, const SYNCED: bool>(
    chain: &mut Chain,
    number: usize,
    earlier: Micros,
) -> Option<A::Draft> {
    let (shape, check) = (Shape::of(ALGORITHM, SYNCED), *chain.checks.get(number)?);
    let attempt = check.on(shape, check.table.table.find_torn(check.fingerprint)?)?;
    if !check.table.decides_alone(shape) {
        return None;
    }
    // What fits by an earlier reading fits now, so one reading serves all that admit.
    let Some((answer, plan)) =
        attempt.plan_admission::<A>(shape, check.table.clock.coarse_given(earlier))
    else {
        return refuse::<A>(chain, number, earlier);
    };
    let mut answer = A::numbered(answer, number);
    if number > 0 {
        answer = chain.run::<A>(number - 1, earlier)?.tighter(answer);
    }
    if chain.refusing != 0 {
        return Some(answer);
    }
    if attempt.write(shape, &plan) {
        chain.receipts.push(plan.receipt);
    } else {
        let (again, receipt) = check.admit_again::<A>()?;
        chain.receipts.push(receipt);
        answer = answer.tighter(A::numbered(again, number));
    }
    Some(answer)
}

/// For a limit that did not admit. The others are still judged, for the longest wait.
#[inline(never)]
fn refuse<A: Answer>(chain: &mut Chain, number: usize, earlier: Micros) -> Option<A::Draft> {
    let check = chain.checks[number];
    let (table, shape) = (check.table, check.table.shape());
    let attempt = check.on(shape, table.table.find_torn(check.fingerprint)?)?;
    let rule = attempt.current_rule(shape, table.clock.coarse()).filter(|it| !attempt.fits(it))?;
    let (answer, plan) = attempt.plan::<A>(shape, rule, false)?;
    if !attempt.write(shape, &plan) {
        return None;
    }
    chain.refusing |= 1 << number;
    let answer = A::numbered(answer, number);
    match number {
        0 => Some(answer),
        _ => Some(chain.run::<A>(number - 1, earlier)?.tighter(answer)),
    }
}
