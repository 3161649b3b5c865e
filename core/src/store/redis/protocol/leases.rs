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

use super::ask::{Answer, Ask, LeaseAsk, outcome_of};
use super::messages::{Change, Entry, Terms};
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
/// A grant aims to cover this much of the key's recent demand, and goes back after this long unused.
const HORIZON: Micros = 500 * MILLISECOND;
/// A grant is at most this many times what was spent of the last.
const GROWTH: u64 = 8;
/// The most books that one poll reviews. A refund waits for the books while it does.
const BOOKS_PER_POLL: usize = 512;

/// One key's lease, from this node's side.
#[derive(Debug)]
struct Book {
    digest: Digest,
    owner: u64,
    /// The rate of the last check that asked, if that came from `with_rate`.
    own: Option<Quota>,
    /// The number of the ask that is out.
    asking: Option<u64>,
    /// Whether that ask may bring credit, or give some back.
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
    deferred: Vec<Entry>,
    /// The number of the last ask that kept no credit and has ended, or any from before the book.
    emptied_by: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Recall {
    ByRefund,
    ByReset,
}

pub(crate) enum Begin {
    /// Another ask for the key is out, with this slot and number. Try again when it has finished.
    Busy(usize, u64),
    /// The ask that is out moves no credit, so ask for the cost alone.
    Beside,
    /// Make this ask for the key's slot, and pass its outcome to [`Leases::finish`].
    Ask(usize, Ask),
}

#[derive(Default)]
struct Books {
    by_slot: BTreeMap<usize, Book>,
    /// The slot of each key's book.
    homes: BTreeMap<Digest, usize>,
    /// The books that hold credit or have an ask out, each as its `emptied_by` and its slot.
    unsettled: BTreeSet<(u64, usize)>,
    /// A flush waits for the credit of each book that has not been emptied by this number.
    recalled_by: u64,
    /// Refunds for the sync machine to send.
    owed: Vec<Entry>,
    next_review: Micros,
    /// The slot at which the review that is under way goes on.
    review_from: Option<usize>,
}

impl Books {
    fn remove(&mut self, index: usize) -> Option<Book> {
        let book = self.by_slot.remove(&index)?;
        self.homes.remove(&book.digest);
        self.unsettled.remove(&(book.emptied_by, index));
        Some(book)
    }
}

/// The leases of one table. A forked child makes its own, so it inherits no credit.
pub(crate) struct Leases {
    pub table: Arc<RateTable>,
    books: Mutex<Books>,
    /// The node's last ask. The store orders a lease's asks by node, which outlives a limiter.
    asks: Arc<AtomicU64>,
}

impl Leases {
    pub(crate) const REVIEW_EVERY: Micros = HORIZON / 4;

    pub(crate) fn new(table: Arc<RateTable>, asks: Arc<AtomicU64>) -> Self {
        Self { table, books: Mutex::default(), asks }
    }

    /// Starts an ask for a check that the credit in hand could not cover.
    pub(crate) fn begin(&self, request: &Request, own: Option<Quota>, digest: Digest) -> Begin {
        let owner = self.table.fingerprint(request.key);
        let switches = request.intent != Intent::Peek;
        let key = if switches {
            self.table.track(request.key, own)
        } else {
            self.table.find(request.key)
        };
        let Some(index) = key.map(|key| key.slot()) else { return Begin::Beside };
        let mut books = lock(&self.books);
        let now = self.table.clock.now();
        // The store keeps one lease for a node and a key, so a book that an eviction left behind
        // would settle this one's credit.
        let home = books.homes.get(&digest).copied();
        if home != Some(index) {
            if let Some(former) = home
                && let Some(book) = books.remove(former)
            {
                self.table.credits().update(former, book.owner, |_| Credit::default());
            }
            books.remove(index);
            books.homes.insert(digest, index);
        }
        let book = books.by_slot.entry(index).or_insert_with(|| Book {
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
        if let Some(number) = book.asking {
            // The ask that is out may bring credit that this rate would not grant.
            if switches && book.own != own {
                self.recall_from(index, book, Recall::ByRefund);
            }
            let must_wait = book.moves_credit || !book.deferred.is_empty();
            return if must_wait { Begin::Busy(index, number) } else { Begin::Beside };
        }
        let charges = request.intent == Intent::Check;
        let ask = self.ask(&mut books, index, request.cost, charges, false);
        if let Some(book) = books.by_slot.get_mut(&index).filter(|_| switches) {
            book.own = own;
        }
        Begin::Ask(index, Ask { switches, rates: vec![(Terms::of(&self.table), own)], ..ask })
    }

    /// With `keeps`, the credit in hand stays spendable while the ask is out.
    fn ask(&self, books: &mut Books, index: usize, cost: u64, charges: bool, keeps: bool) -> Ask {
        let book = books.by_slot.get_mut(&index).expect("the caller has just seen the book");
        let (table, at) = (&self.table, self.table.clock.unix(self.table.clock.now()));
        let same_window = self.is_in_window(book, at);
        let may_be_void = book.recall.take() == Some(Recall::ByReset);
        let keeps = keeps && same_window;
        let in_hand = if keeps {
            self.table.credits().get(index, book.owner).amount
        } else {
            self.table.credits().suspend(index, book.owner)
        };
        // A plain refund is not checked against resets.
        if !same_window && in_hand > 0 && !may_be_void {
            let change = Change::Refund(in_hand.into());
            books.owed.push(Entry {
                digest: book.digest,
                at: book.asked_at,
                own: book.own,
                change,
            });
        }
        let demand = u64::from(book.held.saturating_sub(in_hand)) + cost.min(u32::MAX.into());
        let elapsed = at.saturating_sub(book.asked_at).max(1);
        let target = if charges && elapsed < LIFETIME {
            (demand * HORIZON / elapsed).min(demand * GROWTH)
        } else {
            0
        };
        let (keep, give_back) =
            if keeps { (in_hand, 0) } else { (0, if same_window { in_hand } else { 0 }) };
        let lease = LeaseAsk {
            number: self.asks.fetch_add(1, Relaxed) + 1,
            keep,
            give_back,
            want: (target.min(u32::MAX.into()) as u32).saturating_sub(keep),
            steps: table.signals().steps(),
            expires: at + CREDIT_RETURNS,
        };
        (book.asking, book.held, book.asked_at) = (Some(lease.number), keep, at);
        book.moves_credit = lease.want > 0 || in_hand > 0;
        books.unsettled.insert((book.emptied_by, index));
        Ask {
            digest: book.digest,
            at,
            stepped_back: table.clock.stepped_back(),
            cost,
            charges,
            switches: false,
            rates: vec![(Terms::of(table), book.own)],
            lease: Some(lease),
        }
    }

    /// Ends an ask, with its answer if one came. `has_crossed` says that the answer may be from before
    /// a refund or a reset. Returns whether a flush is waiting for this key.
    pub(crate) fn finish(
        &self,
        index: usize,
        ask: &Ask,
        answer: Option<&Answer>,
        has_crossed: bool,
    ) -> bool {
        let books = &mut *lock(&self.books);
        let Some(lease) = ask.lease else { return false };
        let is_this_ask = |book: &&mut Book| book.asking == Some(lease.number);
        let Some(book) = books.by_slot.get_mut(&index).filter(is_this_ask) else { return false };
        let (has_crossed, was_awaited) =
            (has_crossed || !book.deferred.is_empty(), book.emptied_by < books.recalled_by);
        book.asking = None;
        books.owed.append(&mut book.deferred);
        books.unsettled.remove(&(book.emptied_by, index));
        if lease.keep == 0 {
            book.emptied_by = lease.number;
        }
        if answer.map_or(book.held > 0, |it| it.granted > 0 || it.kept && book.held > 0) {
            books.unsettled.insert((book.emptied_by, index));
            if book.emptied_by < books.recalled_by {
                books.next_review = 0;
            }
        }
        // What the ask gave back is gone, whether or not it arrived.
        let kept = |credit: Credit| Credit { amount: credit.amount.min(book.held), ..credit };
        let Some(answer) = answer else {
            self.table.credits().update(index, book.owner, kept);
            return was_awaited;
        };
        let (table, now) = (&self.table, self.table.clock.now());
        let mut key = table.still_at(index, book.digest);
        // A check must see the room that was made before it sees the credit gone.
        if let Some(key) = key.as_mut().filter(|_| lease.give_back > 0) {
            let (rule, state) = key.view(now);
            let known = rule.sent_usage(state, table.clock.unix(now));
            if !has_crossed || answer.usages[0].count < known.count {
                key.learn(answer.usages[0], Merge::Replace);
            }
        }
        let window_ends = ask.rates[0].0.span(book.own, ask.at).end;
        let ends = if book.recall.is_some() { 0 } else { now + window_ends.min(ask.at + LIFETIME) };
        // The store's clock may have stepped back since the ask.
        let deadline = ends.saturating_sub(table.clock.unix(now)).min(now + LIFETIME);
        let topped_up = |credit: Credit| {
            let kept = if answer.kept { kept(credit).amount } else { 0 };
            let amount = answer.granted.saturating_add(kept);
            let renew_below =
                if answer.granted > 0 { amount.ilog2().saturating_sub(1).max(1) as u8 } else { 0 };
            Credit { amount, deadline, renew_below }
        };
        let amount = topped_up(self.table.credits().update(index, book.owner, topped_up)).amount;
        book.held = answer.granted.saturating_add(if answer.kept { book.held } else { 0 });
        book.seen = (amount, now);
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
        answer: &Answer,
    ) -> (Decision, Receipt) {
        let outcome = outcome_of(&self.table, own, request, answer.usages[0], answer.fits);
        let (now, clock) = (self.table.clock.now(), &self.table.clock);
        let asked = now.saturating_sub(clock.unix(now).saturating_sub(ask.at));
        (
            self.table.with_credit(own, outcome.decision(), answer.granted),
            self.table.credit_receipt(own, asked, ask.cost),
        )
    }

    fn with_book<T>(&self, key: &[u8], work: impl FnOnce(usize, &mut Book) -> T) -> Option<T> {
        let owner = self.table.fingerprint(key);
        let index = self.table.find(key)?.slot();
        let mut books = lock(&self.books);
        books
            .by_slot
            .get_mut(&index)
            .filter(|book| book.owner == owner)
            .map(|book| work(index, book))
    }

    /// Whether a Unix time is in the window of the book's credit.
    fn is_in_window(&self, book: &Book, at: Micros) -> bool {
        let table = &self.table;
        table.is_bucket() || table.span(book.own, book.asked_at) == table.span(book.own, at)
    }

    /// Turns a refund for the window at `at` into credit, as far as the store has not been told
    /// that it was spent. Returns the rest, for the store to give back.
    pub(crate) fn refund(&self, key: &[u8], cost: u64, at: Micros) -> u64 {
        let refill = |index, book: &mut Book| {
            let cost = if self.is_in_window(book, at) { cost } else { 0 };
            let refilled = |credit: Credit| Credit {
                amount: credit
                    .amount
                    .saturating_add(cost.try_into().unwrap_or(u32::MAX))
                    .min(book.held.max(credit.amount)),
                ..credit
            };
            let before = self.table.credits().update(index, book.owner, refilled);
            let taken = u64::from(refilled(before).amount - before.amount);
            if cost > taken && self.would_uncount_credit(index, book, cost - taken) {
                self.recall_from(index, book, Recall::ByRefund);
            }
            taken
        };
        cost - self.with_book(key, refill).unwrap_or(0)
    }

    /// A window's count includes credit, so a refund of more than was used takes that away too.
    fn would_uncount_credit(&self, index: usize, book: &Book, refund: u64) -> bool {
        let (table, now) = (&self.table, self.table.clock.now());
        let view = table.still_at(index, book.digest).map(|key| key.view(now));
        let count =
            view.map_or(0, |(rule, state)| rule.sent_usage(state, table.clock.unix(now)).count);
        !table.is_bucket() && refund + u64::from(book.held) > count
    }

    /// Keeps a refund until the key's ask has ended, if one is out: it may carry the charge.
    pub(crate) fn defer(&self, key: &[u8], refund: Entry) -> bool {
        self.with_book(key, |_, book| book.asking.map(|_| book.deferred.push(refund)))
            .flatten()
            .is_some()
    }

    /// After a reset, the key's credit may be void. It goes back with the next check or review.
    pub(crate) fn recall(&self, index: usize) {
        if let Some(book) = lock(&self.books).by_slot.get_mut(&index) {
            self.recall_from(index, book, Recall::ByReset);
        }
    }

    /// Has all credit go back in the next review. Returns a number for [`Self::has_returned`].
    pub(crate) fn recall_all(&self) -> u64 {
        let mut books = lock(&self.books);
        (books.recalled_by, books.next_review) = (self.asks.fetch_add(1, Relaxed) + 1, 0);
        books.recalled_by
    }

    /// Whether the credit of that recall has gone back. Checks may have taken more since.
    pub(crate) fn has_returned(&self, recall: u64) -> bool {
        lock(&self.books).unsettled.first().is_none_or(|(emptied_by, _)| *emptied_by >= recall)
    }

    fn recall_from(&self, index: usize, book: &mut Book, cause: Recall) {
        book.recall = book.recall.max(Some(cause));
        self.table.credits().suspend(index, book.owner);
    }

    /// The asks to make in the background: renewals, and returns of credit that lies unused.
    /// Call it when its credits wake the thread, every `REVIEW_EVERY`, and soon again while it
    /// [is reviewing](Self::is_reviewing). With `closing`, all credit goes back.
    pub(crate) fn poll(&self, closing: bool) -> Vec<(usize, Ask)> {
        self.table.credits().notify.arm();
        let (books, now) = (&mut *lock(&self.books), self.table.clock.now());
        let mut due = BTreeMap::new();
        self.table.credits().drain_running_low(self.table.slots(), |index| {
            due.insert(index, true);
        });
        if books.review_from.is_none() && (closing || now >= books.next_review) {
            (books.review_from, books.next_review) = (Some(0), now + Self::REVIEW_EVERY / 2);
        }
        if let Some(first) = books.review_from {
            books.review_from = self.review(books, (first, closing), &mut due);
        }
        let down = self.table.signals().down();
        let mut asks = Vec::new();
        for (index, renews) in due {
            let is_free = |book: &Book| book.asking.is_none() && down >> book.digest.tag() & 1 == 0;
            let Some(book) = books.by_slot.get(&index) else { continue };
            if is_free(book) && !(closing && renews) {
                let is_awaited = book.held > 0 && book.emptied_by < books.recalled_by;
                let renews = renews && book.recall.is_none() && !is_awaited;
                asks.push((index, self.ask(books, index, 0, renews, renews)));
            }
        }
        asks
    }

    /// Looks at some books from this slot on, and drops the idle ones. Adds those that need an ask to
    /// `due`, with whether that is a renewal. Returns the slot to go on from, if there are more.
    fn review(
        &self,
        books: &mut Books,
        (first, closing): (usize, bool),
        due: &mut BTreeMap<usize, bool>,
    ) -> Option<usize> {
        let (now, mut idle) = (self.table.clock.now(), Vec::new());
        let mut rest = books.by_slot.range_mut(first..);
        for (index, book) in rest.by_ref().take(BOOKS_PER_POLL) {
            let credit = self.table.credits().get(*index, book.owner);
            if credit.amount != book.seen.0 {
                book.seen = (credit.amount, now);
            }
            let unused_for = now.saturating_sub(book.seen.1);
            let age = self.table.clock.unix(now).saturating_sub(book.asked_at);
            if book.held == 0 {
                idle.extend((book.asking.is_none() && unused_for >= LIFETIME).then_some(*index));
            } else if closing || book.emptied_by < books.recalled_by || unused_for >= HORIZON {
                due.insert(*index, false);
            } else if age >= LIFETIME / 2 || now >= credit.deadline {
                due.insert(*index, true);
            }
        }
        let next = rest.next().map(|(index, _)| *index);
        for index in idle {
            books.remove(index);
        }
        next
    }

    /// Whether a review has books left, or another is wanted at once.
    pub(crate) fn is_reviewing(&self) -> bool {
        let books = lock(&self.books);
        books.review_from.is_some() || books.next_review == 0
    }

    /// Credit from a window that has ended, and refunds that waited for an ask.
    pub(crate) fn take_owed(&self) -> Vec<Entry> {
        std::mem::take(&mut lock(&self.books).owed)
    }

    pub(crate) fn is_asking(&self, index: usize, number: u64) -> bool {
        lock(&self.books).by_slot.get(&index).is_some_and(|book| book.asking == Some(number))
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.books).by_slot.is_empty()
    }

    /// Whether no credit is held and no ask is out.
    pub(crate) fn is_settled(&self) -> bool {
        lock(&self.books).unsettled.is_empty()
    }
}
