//! `leased`: credit that the store granted in advance, spent here at local speed.
//!
//! A key has at most one ask about its lease out at a time. The store counts credit as in use from
//! the grant, so whatever is lost on the way (a reply, a node, an evicted slot) only admits less.
//!
//! Credit that is to go back is first suspended: it cannot be spent, but it shows until the store
//! has it, so that no check is refused for want of it. Only the store knows if a reset voided it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::ask::{Ask, AskReply, LeaseAsk, outcome_of};
use super::messages::{BatchEntry, Change, CounterSpec};
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::thread::lock;
use crate::limit::decision::Decision;
use crate::limit::quota::Quota;
use crate::limit::state::{Merge, Receipt};
use crate::local::credit::{Credit, LIFETIME};
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::local::rate_table::RateTable;

/// The store keeps a lease this much longer, to cover the error in nodes' clocks.
const GRACE: Micros = SECOND;
/// How long after a grant its credit has been spent or given back, unless a call was lost.
pub(crate) const CREDIT_RETURNS: Micros = LIFETIME + GRACE;
/// A grant aims to cover this much of the key's recent demand, and goes back after this long
/// unused.
const HORIZON: Micros = 500 * MILLISECOND;
/// A grant is at most this many times what was spent of the last.
const GROWTH: u64 = 8;
/// The most leases that one poll reviews. A refund waits for their lock meanwhile.
const LEASES_PER_POLL: usize = 512;

/// One key's lease, from this node's side.
#[derive(Debug)]
struct Lease {
    digest: Digest,
    owner: u64,
    /// The rate of the last check that asked, if that came from `with_rate`.
    own: Option<Quota>,
    /// The number of the ask that is out.
    asking: Option<u64>,
    /// Whether the ask in flight may bring credit, or give some back.
    moves_credit: bool,
    /// All credit must go back, with any that the ask now out brings.
    recall: Option<Recall>,
    /// What the store takes the node to hold. Less the credit in hand, it has been spent since.
    held: u32,
    /// The Unix time of the last ask, which places the credit in its window.
    asked_at: Micros,
    /// The credit when last looked at, and when that last differed.
    seen: (u32, Micros),
    /// Refunds that must follow the ask that is out.
    deferred: Vec<BatchEntry>,
    /// The number of the last ask that kept no credit and has ended. At first, the node's last ask
    /// before this lease began.
    emptied_by: u64,
}

/// Why a key's credit must go back. After a reset the credit may be void.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Recall {
    ByRefund,
    ByReset,
}

/// What a check that lacks credit must do next.
pub(crate) enum LeaseStep {
    /// Another ask for the key is out, with this slot and number. Try again when it has finished.
    Busy(usize, u64),
    /// The ask that is out moves no credit, so ask for the cost alone.
    Beside,
    /// Make this ask for the key's slot, and pass its outcome to [`Leases::finish`].
    Ask(usize, Ask),
}

#[derive(Default)]
struct LeaseMap {
    by_slot: BTreeMap<usize, Lease>,
    /// The slot of each key's lease.
    slot_of: BTreeMap<Digest, usize>,
    /// The leases that hold credit or have an ask in flight, each as its `emptied_by` and its slot.
    unsettled: BTreeSet<(u64, usize)>,
    /// A flush waits for the credit of each lease that has not been emptied by this number.
    recalled_by: u64,
    /// Refunds for the node to send.
    owed: Vec<BatchEntry>,
    next_review: Micros,
    /// The slot at which the review that is under way goes on.
    review_from: Option<usize>,
}

impl LeaseMap {
    fn remove(&mut self, index: usize) -> Option<Lease> {
        let lease = self.by_slot.remove(&index)?;
        self.slot_of.remove(&lease.digest);
        self.unsettled.remove(&(lease.emptied_by, index));
        Some(lease)
    }
}

/// The leases of one table. A forked child makes its own, so it inherits no credit.
pub(crate) struct Leases {
    pub table: Arc<RateTable>,
    leases: Mutex<LeaseMap>,
    /// The number of the node's last ask. The store orders a lease's asks by node, and a node
    /// outlives its limiters.
    asks: Arc<AtomicU64>,
}

impl Leases {
    pub(crate) const REVIEW_EVERY: Micros = HORIZON / 4;

    pub(crate) fn new(table: Arc<RateTable>, asks: Arc<AtomicU64>) -> Self {
        Self { table, leases: Mutex::default(), asks }
    }

    /// Starts an ask for a check that the credit in hand could not cover.
    pub(crate) fn begin(&self, request: &Request, own: Option<Quota>, digest: Digest) -> LeaseStep {
        let owner = self.table.fingerprint(request.key);
        let switches = request.intent != Intent::Peek;
        let key = if switches {
            self.table.track(request.key, own)
        } else {
            self.table.find(request.key)
        };
        let Some(index) = key.map(|key| key.slot()) else { return LeaseStep::Beside };
        let mut leases = lock(&self.leases);
        let now = self.table.clock.now();
        // The store keeps one lease for a node and a key, so a lease that an eviction left under
        // another slot would settle this one's credit.
        let known_slot = leases.slot_of.get(&digest).copied();
        if known_slot != Some(index) {
            if let Some(former) = known_slot
                && let Some(lease) = leases.remove(former)
            {
                self.table.credits().update(former, lease.owner, |_| Credit::default());
            }
            leases.remove(index);
            leases.slot_of.insert(digest, index);
        }
        let lease = leases.by_slot.entry(index).or_insert_with(|| Lease {
            digest,
            owner,
            own,
            asking: None,
            moves_credit: false,
            recall: None,
            held: 0,
            asked_at: 0,
            seen: (0, now),
            deferred: Vec::new(),
            emptied_by: self.asks.load(Relaxed),
        });
        if let Some(number) = lease.asking {
            // The ask that is out may bring credit that this rate would not grant.
            if switches && lease.own != own {
                self.recall_from(index, lease, Recall::ByRefund);
            }
            // Only an ask with a lease can start a ban.
            let must_wait = lease.moves_credit || !lease.deferred.is_empty() || request.bans;
            return if must_wait { LeaseStep::Busy(index, number) } else { LeaseStep::Beside };
        }
        let charges = request.intent == Intent::Check;
        let ask = self.ask(&mut leases, index, request.cost, charges, false);
        if let Some(lease) = leases.by_slot.get_mut(&index).filter(|_| switches) {
            lease.own = own;
        }
        let rates = vec![(CounterSpec::of(&self.table), own)];
        LeaseStep::Ask(index, Ask { switches, rates, ..ask })
    }

    /// With `keeps`, the credit in hand stays spendable while the ask is out.
    fn ask(
        &self,
        leases: &mut LeaseMap,
        index: usize,
        cost: u64,
        charges: bool,
        keeps: bool,
    ) -> Ask {
        let lease = leases.by_slot.get_mut(&index).expect("the caller has just seen the lease");
        let (table, at) = (&self.table, self.table.clock.unix(self.table.clock.now()));
        let same_window = self.is_in_window(lease, at);
        let may_be_void = lease.recall.take() == Some(Recall::ByReset);
        let keeps = keeps && same_window;
        let in_hand = if keeps {
            self.table.credits().get(index, lease.owner).amount
        } else {
            self.table.credits().suspend(index, lease.owner)
        };
        // A plain refund is not checked against resets.
        if !same_window && in_hand > 0 && !may_be_void {
            let change = Change::Refund(in_hand.into());
            leases.owed.push(BatchEntry {
                digest: lease.digest,
                at: lease.asked_at,
                own: lease.own,
                change,
            });
        }
        let demand = u64::from(lease.held.saturating_sub(in_hand)) + cost.min(u32::MAX.into());
        let elapsed = at.saturating_sub(lease.asked_at).max(1);
        let target = if charges && elapsed < LIFETIME {
            (demand * HORIZON / elapsed).min(demand * GROWTH)
        } else {
            0
        };
        let (keep, give_back) =
            if keeps { (in_hand, 0) } else { (0, if same_window { in_hand } else { 0 }) };
        let lease_ask = LeaseAsk {
            number: self.asks.fetch_add(1, Relaxed) + 1,
            keep,
            give_back,
            want: (target.min(u32::MAX.into()) as u32).saturating_sub(keep),
            steps: table.signals().steps(),
            expires: at + CREDIT_RETURNS,
        };
        (lease.asking, lease.held, lease.asked_at) = (Some(lease_ask.number), keep, at);
        lease.moves_credit = lease_ask.want > 0 || in_hand > 0;
        leases.unsettled.insert((lease.emptied_by, index));
        Ask {
            digest: lease.digest,
            at,
            stepped_back: table.clock.stepped_back(),
            cost,
            charges,
            switches: false,
            rates: vec![(CounterSpec::of(table), lease.own)],
            lease: Some(lease_ask),
        }
    }

    /// Ends an ask, with its answer if one came. `has_crossed` says that the answer may be from
    /// before a refund or a reset. Returns whether a flush is waiting for this key.
    pub(crate) fn finish(
        &self,
        index: usize,
        ask: &Ask,
        answer: Option<&AskReply>,
        has_crossed: bool,
    ) -> bool {
        let leases = &mut *lock(&self.leases);
        let Some(lease_ask) = ask.lease else { return false };
        let is_this_ask = |lease: &&mut Lease| lease.asking == Some(lease_ask.number);
        let Some(lease) = leases.by_slot.get_mut(&index).filter(is_this_ask) else { return false };
        let (has_crossed, was_awaited) =
            (has_crossed || !lease.deferred.is_empty(), lease.emptied_by < leases.recalled_by);
        lease.asking = None;
        leases.owed.append(&mut lease.deferred);
        leases.unsettled.remove(&(lease.emptied_by, index));
        if lease_ask.keep == 0 {
            lease.emptied_by = lease_ask.number;
        }
        if answer.map_or(lease.held > 0, |it| it.granted > 0 || it.kept && lease.held > 0) {
            leases.unsettled.insert((lease.emptied_by, index));
            if lease.emptied_by < leases.recalled_by {
                leases.next_review = 0;
            }
        }
        // What the ask gave back is gone, whether or not it arrived.
        let kept = |credit: Credit| Credit { amount: credit.amount.min(lease.held), ..credit };
        let Some(answer) = answer else {
            self.table.credits().update(index, lease.owner, kept);
            return was_awaited;
        };
        let (table, now) = (&self.table, self.table.clock.now());
        let mut key = table.still_at(index, lease.digest);
        // A check must see the room that was made before it sees the credit gone.
        if let Some(key) = key.as_mut().filter(|_| lease_ask.give_back > 0) {
            let (rule, state) = key.view(now);
            let known = rule.sent_usage(state, table.clock.unix(now));
            if !has_crossed || answer.usages[0].count < known.count {
                key.learn(answer.usages[0], Merge::Replace);
            }
        }
        let window_ends = ask.rates[0].0.span(lease.own, ask.at).end;
        let ends =
            if lease.recall.is_some() { 0 } else { now + window_ends.min(ask.at + LIFETIME) };
        // The store's clock may have stepped back since the ask.
        let deadline = ends.saturating_sub(table.clock.unix(now)).min(now + LIFETIME);
        let topped_up = |credit: Credit| {
            let kept = if answer.kept { kept(credit).amount } else { 0 };
            let amount = answer.granted.saturating_add(kept);
            let renew_below =
                if answer.granted > 0 { amount.ilog2().saturating_sub(1).max(1) as u8 } else { 0 };
            Credit { amount, deadline, renew_below }
        };
        let amount = topped_up(self.table.credits().update(index, lease.owner, topped_up)).amount;
        lease.held = answer.granted.saturating_add(if answer.kept { lease.held } else { 0 });
        lease.seen = (amount, now);
        if let Some(mut key) = key.filter(|_| !has_crossed) {
            key.learn(answer.usages[0], Merge::Raise);
        }
        was_awaited
    }

    /// The decision for a check whose ask was answered.
    pub(crate) fn conclude(
        &self,
        request: &Request,
        own: Option<Quota>,
        ask: &Ask,
        answer: &AskReply,
    ) -> (Decision, Receipt) {
        let outcome = outcome_of(&self.table, own, request, answer.usages[0], answer.fits);
        let (now, clock) = (self.table.clock.now(), &self.table.clock);
        let asked = now.saturating_sub(clock.unix(now).saturating_sub(ask.at));
        (
            self.table.with_credit(own, outcome.decision(), answer.granted),
            self.table.credit_receipt(own, asked, ask.cost),
        )
    }

    fn with_lease<T>(&self, key: &[u8], work: impl FnOnce(usize, &mut Lease) -> T) -> Option<T> {
        let owner = self.table.fingerprint(key);
        let index = self.table.find(key)?.slot();
        let mut leases = lock(&self.leases);
        let lease = leases.by_slot.get_mut(&index).filter(|lease| lease.owner == owner)?;
        Some(work(index, lease))
    }

    /// Whether a Unix time is in the window of the lease's credit.
    fn is_in_window(&self, lease: &Lease, at: Micros) -> bool {
        let table = &self.table;
        table.is_bucket() || table.span(lease.own, lease.asked_at) == table.span(lease.own, at)
    }

    /// Turns a refund for the window at `at` into credit, as far as the store has not been told
    /// that it was spent. Returns the rest, for the store to give back.
    pub(crate) fn refund(&self, key: &[u8], cost: u64, at: Micros) -> u64 {
        let refill = |index, lease: &mut Lease| {
            let cost = if self.is_in_window(lease, at) { cost } else { 0 };
            let refilled = |credit: Credit| Credit {
                amount: credit
                    .amount
                    .saturating_add(cost.try_into().unwrap_or(u32::MAX))
                    .min(lease.held.max(credit.amount)),
                ..credit
            };
            let before = self.table.credits().update(index, lease.owner, refilled);
            let taken = u64::from(refilled(before).amount - before.amount);
            if cost > taken && self.would_uncount_credit(index, lease, cost - taken) {
                self.recall_from(index, lease, Recall::ByRefund);
            }
            taken
        };
        cost - self.with_lease(key, refill).unwrap_or(0)
    }

    /// A window's count includes credit, so a refund of more than was used takes that away too.
    fn would_uncount_credit(&self, index: usize, lease: &Lease, refund: u64) -> bool {
        let (table, now) = (&self.table, self.table.clock.now());
        let view = table.still_at(index, lease.digest).map(|key| key.view(now));
        let count =
            view.map_or(0, |(rule, state)| rule.sent_usage(state, table.clock.unix(now)).count);
        !table.is_bucket() && refund + u64::from(lease.held) > count
    }

    /// Keeps a refund until the key's ask has ended, if one is out: it may carry the charge.
    pub(crate) fn defer(&self, key: &[u8], refund: BatchEntry) -> bool {
        let defer = |_, lease: &mut Lease| {
            if lease.asking.is_some() {
                lease.deferred.push(refund);
            }
            lease.asking.is_some()
        };
        self.with_lease(key, defer) == Some(true)
    }

    /// After a reset, the key's credit may be void. It goes back with the next check or review.
    pub(crate) fn recall(&self, index: usize) {
        if let Some(lease) = lock(&self.leases).by_slot.get_mut(&index) {
            self.recall_from(index, lease, Recall::ByReset);
        }
    }

    /// Has all credit go back in the next review. Returns a number for [`Self::has_returned`].
    pub(crate) fn recall_all(&self) -> u64 {
        let mut leases = lock(&self.leases);
        (leases.recalled_by, leases.next_review) = (self.asks.fetch_add(1, Relaxed) + 1, 0);
        leases.recalled_by
    }

    /// Whether the credit of that recall has gone back. Checks may have taken more since.
    pub(crate) fn has_returned(&self, recall: u64) -> bool {
        lock(&self.leases).unsettled.first().is_none_or(|(emptied_by, _)| *emptied_by >= recall)
    }

    fn recall_from(&self, index: usize, lease: &mut Lease, cause: Recall) {
        lease.recall = lease.recall.max(Some(cause));
        self.table.credits().suspend(index, lease.owner);
    }

    /// The asks to make in the background: renewals, and returns of credit that lies unused.
    /// Call it when its credits wake the thread, every `REVIEW_EVERY`, and soon again while it
    /// [is reviewing](Self::is_reviewing). With `closing`, all credit goes back.
    pub(crate) fn poll(&self, closing: bool) -> Vec<(usize, Ask)> {
        self.table.credits().notify.arm();
        let (leases, now) = (&mut *lock(&self.leases), self.table.clock.now());
        let mut due = BTreeMap::new();
        self.table.credits().drain_running_low(self.table.slots(), |index| {
            due.insert(index, true);
        });
        if leases.review_from.is_none() && (closing || now >= leases.next_review) {
            (leases.review_from, leases.next_review) = (Some(0), now + Self::REVIEW_EVERY / 2);
        }
        if let Some(first) = leases.review_from {
            leases.review_from = self.review(leases, first, closing, &mut due);
        }
        let down = self.table.signals().down();
        let mut asks = Vec::new();
        for (index, renews) in due {
            let is_free =
                |lease: &Lease| lease.asking.is_none() && down >> lease.digest.tag() & 1 == 0;
            let Some(lease) = leases.by_slot.get(&index) else { continue };
            if is_free(lease) && !(closing && renews) {
                let is_awaited = lease.held > 0 && lease.emptied_by < leases.recalled_by;
                let renews = renews && lease.recall.is_none() && !is_awaited;
                asks.push((index, self.ask(leases, index, 0, renews, renews)));
            }
        }
        asks
    }

    /// Looks at some leases from this slot on, and drops the idle ones. Adds those that need an ask
    /// to `due`, with whether that is a renewal. Returns the slot to go on from, if there are more.
    fn review(
        &self,
        leases: &mut LeaseMap,
        first: usize,
        closing: bool,
        due: &mut BTreeMap<usize, bool>,
    ) -> Option<usize> {
        let (now, mut idle) = (self.table.clock.now(), Vec::new());
        let mut rest = leases.by_slot.range_mut(first..);
        for (index, lease) in rest.by_ref().take(LEASES_PER_POLL) {
            let credit = self.table.credits().get(*index, lease.owner);
            if credit.amount != lease.seen.0 {
                lease.seen = (credit.amount, now);
            }
            let unused_for = now.saturating_sub(lease.seen.1);
            let age = self.table.clock.unix(now).saturating_sub(lease.asked_at);
            if lease.held == 0 {
                if lease.asking.is_none() && unused_for >= LIFETIME {
                    idle.push(*index);
                }
            } else if closing || lease.emptied_by < leases.recalled_by || unused_for >= HORIZON {
                due.insert(*index, false);
            } else if age >= LIFETIME / 2 || now >= credit.deadline {
                due.insert(*index, true);
            }
        }
        let next = rest.next().map(|(index, _)| *index);
        for index in idle {
            leases.remove(index);
        }
        next
    }

    /// Whether a review has leases left, or another is wanted at once.
    pub(crate) fn is_reviewing(&self) -> bool {
        let leases = lock(&self.leases);
        leases.review_from.is_some() || leases.next_review == 0
    }

    /// Credit from a window that has ended, and refunds that waited for an ask.
    pub(crate) fn take_owed(&self) -> Vec<BatchEntry> {
        std::mem::take(&mut lock(&self.leases).owed)
    }

    pub(crate) fn is_asking(&self, index: usize, number: u64) -> bool {
        lock(&self.leases).by_slot.get(&index).is_some_and(|lease| lease.asking == Some(number))
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.leases).by_slot.is_empty()
    }

    /// Whether no credit is held and no ask is out.
    pub(crate) fn is_settled(&self) -> bool {
        lock(&self.leases).unsettled.is_empty()
    }
}
