//! A limiter's rates together: one lane for each, charged all or not at all.

use std::sync::Arc;

use crate::Error;
use crate::algorithm::Receipt;
use crate::clock::Clock;
use crate::decision::Decision;
use crate::lane::{Intent, Lane, Signals};
use crate::process;
use crate::rate::MAX_RATES;
use crate::settings::Settings;
use crate::table::Table;

/// Where each lane's charge landed.
pub(crate) type Receipts = [Receipt; MAX_RATES];

#[derive(Clone)]
pub(crate) struct Engine {
    /// Shortest window first; never empty.
    pub(crate) lanes: Arc<[Arc<Lane>]>,
}

impl Engine {
    /// With tables for this process alone. `signals` is for a store that a sync thread serves.
    pub(crate) fn private(
        settings: &Settings,
        signals: Option<&Arc<Signals>>,
    ) -> Result<Self, Error> {
        let clock = Clock::new(settings.clock.clone());
        let lanes = settings.rates.iter().map(|&(rate, algorithm)| {
            let table = Table::private(settings.max_keys, process::random()?)?;
            Lane::new(rate, algorithm, table, clock.clone(), signals.cloned()).map(Arc::new)
        });
        Ok(Self { lanes: lanes.collect::<Result<_, _>>()? })
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.lanes[0].clock
    }

    /// Decides from what this node knows.
    #[inline]
    pub(crate) fn decide(&self, request: &mut Request, unreachable: bool) -> Decision {
        self.decide_undoing(request, unreachable, |_, _, _| {})
    }

    /// `unsend` gets the lane, cost and receipt of any undone charge that was already taken to be
    /// sent to the store.
    #[inline]
    pub(crate) fn decide_undoing(
        &self,
        request: &mut Request,
        unreachable: bool,
        mut unsend: impl FnMut(usize, u32, Receipt),
    ) -> Decision {
        let Request { key, cost, intent, .. } = *request;
        if let [lane] = &self.lanes[..] {
            let outcome = lane.decide(key, cost, intent, unreachable);
            request.receipts[0] = outcome.receipt();
            return outcome.decision(lane);
        }
        let each = |intent| {
            self.lanes.iter().map(move |lane| (lane, lane.decide(key, cost, intent, unreachable)))
        };
        let looking = |intent| tightest(each(intent).map(|(lane, seen)| seen.decision(lane)));
        if intent != Intent::Charge {
            let seen = looking(if intent == Intent::Peek { intent } else { Intent::Probe });
            if intent != Intent::Check || !seen.allowed {
                return seen;
            }
        }
        let mut verdict: Option<Decision> = None;
        for (number, (lane, outcome)) in each(intent).enumerate() {
            let decision = outcome.decision(lane);
            if !decision.allowed {
                for (earlier, lane) in self.lanes[..number].iter().enumerate() {
                    let receipt = request.receipts[earlier];
                    unsend(earlier, lane.refund(key, cost as u32, Some(receipt)), receipt);
                }
                return decision;
            }
            request.receipts[number] = outcome.receipt();
            verdict = Some(verdict.map_or(decision, |so_far| so_far.tighter(decision)));
        }
        tightest(verdict)
    }
}

pub(crate) fn tightest(decisions: impl IntoIterator<Item = Decision>) -> Decision {
    decisions.into_iter().reduce(Decision::tighter).unwrap_or(Decision::UNLIMITED)
}

/// One check on its way through a store.
pub(crate) struct Request<'k> {
    pub key: &'k [u8],
    pub cost: u64,
    pub intent: Intent,
    /// Filled in by an admission.
    pub receipts: Receipts,
}

impl<'k> Request<'k> {
    #[inline]
    pub(crate) fn new(key: &'k [u8], cost: u64, intent: Intent) -> Self {
        Self { key, cost, intent, receipts: Receipts::default() }
    }
}
