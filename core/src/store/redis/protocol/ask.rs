//! Asking the store before admitting, as `strict` and `leased` do.

use std::sync::Mutex;

use super::messages::CounterSpec;
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::base::thread::lock;
use crate::limit::decision::Decision;
use crate::limit::quota::Quota;
use crate::limit::state::Usage;
use crate::local::outcome::Verdict;
use crate::local::outcome::{Intent, Outcome};
use crate::local::rate_set::{RateSet, Request};
use crate::local::rate_table::RateTable;

/// One atomic question: does this cost fit every one of these rates?
#[derive(Clone, Debug)]
pub(crate) struct Ask {
    pub digest: Digest,
    /// The Unix time of asking.
    pub at: Micros,
    /// See [`Clock::stepped_back`](crate::base::clock::Clock::stepped_back).
    pub stepped_back: Micros,
    pub cost: u64,
    /// Whether to charge the cost if it fits.
    pub charges: bool,
    /// Whether the key moves to these rates, even if the cost does not fit.
    pub switches: bool,
    pub rates: Vec<(CounterSpec, Option<Quota>)>,
    /// Only with a single rate.
    pub lease: Option<LeaseAsk>,
}

/// Numbers a series of asks that are made one after another, so that the store can detect a repeat.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller {
    pub number: u64,
    pub sequence: u64,
}

/// One sending of an ask. The store applies a caller's sequence number at most once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AskAttempt<'a> {
    pub ask: &'a Ask,
    pub caller: Caller,
    /// Whether an earlier attempt may have been applied, or may yet be.
    pub is_retry: bool,
}

/// A node's idle callers, and how many it has made.
#[derive(Default)]
pub(super) struct Callers(Mutex<(Vec<Caller>, u64)>);

impl Callers {
    pub(super) fn take(&self) -> Caller {
        let (idle, made) = &mut *lock(&self.0);
        let caller = idle.pop().unwrap_or_else(|| {
            *made += 1;
            Caller { number: *made, sequence: 0 }
        });
        Caller { sequence: caller.sequence + 1, ..caller }
    }

    pub(super) fn put(&self, caller: Caller) {
        lock(&self.0).0.push(caller);
    }
}

/// A change to this node's lease on the key, made before the cost is judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LeaseAsk {
    /// Grows with each ask of a node, so that one which arrives late is ignored.
    pub number: u64,
    /// Credit that the node may still spend. What it neither keeps nor gives back was spent.
    pub keep: u32,
    pub give_back: u32,
    /// More credit wanted, of which the store grants at most a `steps`th of what is free.
    pub want: u32,
    pub steps: u32,
    /// The Unix time at which the store takes the credit as spent.
    pub expires: Micros,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct AskReply {
    pub fits: bool,
    /// For a refusal of an ask with a lease: the cost would fit if no node spent the credit it
    /// holds.
    pub fits_but_for_credit: bool,
    /// False if the store no longer had the lease, so that the kept credit is void.
    pub kept: bool,
    pub granted: u32,
    /// For each rate, afterwards, with all credit counted as in use.
    pub usages: Vec<Usage>,
}

/// The ask for a strict check of a cost that every table could hold.
pub(crate) fn strict_ask(rate_set: &RateSet, request: &Request, digest: Digest) -> Ask {
    Ask {
        digest,
        at: rate_set.clock().unix(rate_set.clock().now()),
        stepped_back: rate_set.clock().stepped_back(),
        cost: request.cost,
        charges: request.intent == Intent::Check,
        switches: request.intent != Intent::Peek,
        rates: (0..)
            .zip(&*rate_set.tables)
            .map(|(at, table)| (CounterSpec::of(table), request.own(at)))
            .collect(),
        lease: None,
    }
}

/// The decision for a strict check that the store answered.
pub(crate) fn conclude(rate_set: &RateSet, request: &mut Request, answer: &AskReply) -> Decision {
    let tables = rate_set.tables.iter().zip(&answer.usages).enumerate();
    // Of a refusal's rates, the one with the longest wait is the one that had no room.
    let decisions = tables.map(|(number, (table, usage))| {
        let outcome = outcome_of(table, request.own(number), request, *usage, answer.fits);
        request.receipts[number] = match table.is_bucket() {
            true => outcome.receipt(),
            // The window that was charged may have ended while the answer was on its way.
            false => table.window_receipt(request.own(number), usage.at),
        };
        outcome.decision()
    });
    decisions.reduce(Verdict::tighter).unwrap_or(Decision::UNLIMITED)
}

/// The outcome of a check, given the store's answer and the usage that it reported.
pub(super) fn outcome_of<'t>(
    table: &'t RateTable,
    own: Option<Quota>,
    request: &Request,
    usage: Usage,
    fits: bool,
) -> Outcome<'t> {
    let (rule, state) = table.view_of(usage, own);
    Outcome::from_store(rule, state, request.cost, fits)
}
