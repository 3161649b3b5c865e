//! A limiter's verbs: a check's way through credit, the store and the outage policy, and the calls
//! that wait for the node.
//!
//! The steps that wait are `async`, so that one piece of code serves a caller that blocks, a future
//! and the simulation.

use std::future::poll_fn;
use std::ops::Range;
use std::task::Poll;

use super::ask::{Ask, AskAttempt, AskReply, conclude, strict_ask};
use super::host_state::{HostState, IS_READY, IS_REJECTED, KNOWS_THE_TIME};
use super::leases::LeaseStep;
use super::ledger::{FlushScope, Ledger};
use super::messages::{BatchEntry, Change, CounterSpec, LedgerId};
use super::node::{Handle, Node, Renewal};
use super::posting::{Posted, ask_for_flush, post};
use super::waiters::Topic;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::limit::decision::Decision;
use crate::limit::rate::MAX_RATES;
use crate::limit::rule::Rule;
use crate::limit::state::{Merge, Receipt};
use crate::local::exchange::Dirty;
use crate::local::journal::Journal;
use crate::local::outcome::{Intent, Verdict};
use crate::local::rate_set::{RateSet, Request};
use crate::local::rate_table::RateTable;
use crate::local::together::all_or_nothing;
use crate::store::redis::client::{Fault, FaultKind};

/// Half of the time for which `ask.lua` remembers a call. A later retry could charge twice.
const RETRY_WITHIN: Micros = 30 * SECOND;

/// Runs a node for one of its limiters, over real connections or in the simulation. Times are on
/// the node's clock.
pub(crate) trait Driver {
    fn handle(&self) -> &Handle;

    fn now(&self) -> Micros;

    /// Gives the node an input, and does what follows from it. `None` if that panicked.
    fn input<T>(&self, input: impl FnOnce(&mut Node, Micros) -> T) -> Option<T>;

    /// Locks the node for work that needs no poll. The work may bring [`Node::wake_at`] forward.
    fn inspect<T>(&self, look: impl FnOnce(&mut Node) -> T) -> T;

    async fn send(&self, attempt: AskAttempt<'_>, deadline: Micros) -> Result<AskReply, Fault>;
}

/// An ask that got no answer.
pub(super) struct Unanswered {
    /// The tables whose counters may have been charged.
    in_doubt: Range<usize>,
}

/// For each table, the version of a key's adjustments before an ask.
type Versions = [u64; MAX_RATES];

const NOT_ASKED: Unanswered = Unanswered { in_doubt: 0..0 };

/// One table's answer in `leased` mode.
struct Leased {
    decision: Decision,
    receipt: Receipt,
    /// The store refused it, and not just for credit that nodes hold.
    is_over_limit: bool,
}

/// A key's adjustments so far: a barrier for each ledger, or the cells in a host's journals.
struct PendingAdjustments {
    barriers: [u64; MAX_RATES],
    posted: Posted,
}

/// One limiter's verbs, over the driver that runs its node.
pub(crate) struct Verbs<D>(pub D);

impl<D: Driver> Verbs<D> {
    pub(super) fn rate_set(&self) -> &RateSet {
        &self.0.handle().rate_set
    }

    pub(super) fn is_down(&self, digest: impl FnOnce() -> Digest) -> bool {
        let signals = self.rate_set().tables[0].signals();
        signals.down() != 0 && signals.is_down(digest())
    }

    fn ledger_id(&self, table: usize) -> LedgerId {
        LedgerId { member: self.0.handle().id, table: table as u8 }
    }

    fn ledgers<'n>(&self, node: &'n Node) -> &'n [Ledger] {
        node.ledgers(self.0.handle().id)
    }

    fn has_room(&self, node: &Node) -> bool {
        self.ledgers(node).iter().all(Ledger::has_room) && self.journals().all(Journal::has_room)
    }

    /// Only a host's limiter has these.
    fn journals(&self) -> impl Iterator<Item = &Journal> {
        self.rate_set().tables.iter().flat_map(|table| table.journal())
    }

    fn host_state(&self) -> Option<&HostState> {
        self.0.handle().host_state.as_ref().map(|host_state| &***host_state)
    }

    fn knows_the_time(&self, node: &Node) -> bool {
        self.host_state()
            .map_or_else(|| node.knows_the_time(), |host_state| host_state.has(KNOWS_THE_TIME))
    }

    pub(super) fn adjust(&self, node: &mut Node, table: usize, key: &[u8], entry: BatchEntry) {
        if self.host_state().is_some() {
            post(&self.rate_set().tables[table], key, entry);
        } else if let Some((ledger, backlog)) = node.ledger(self.ledger_id(table)) {
            ledger.adjust(backlog, entry);
        }
    }

    /// Notes the key's adjustments so far, to wait for. Waiting for later ones too might never end.
    fn barriers(&self, node: &Node, digest: Digest) -> PendingAdjustments {
        let ledgers = self.ledgers(node);
        let barrier =
            |table| ledgers.get(table).map_or(0, |it: &Ledger| it.adjustments().barrier(digest));
        PendingAdjustments {
            barriers: std::array::from_fn(barrier),
            posted: Posted::of(self.rate_set(), digest),
        }
    }

    fn versions(&self, node: &Node, digest: Digest) -> Versions {
        let ledgers = self.ledgers(node);
        std::array::from_fn(|at| match self.journals().nth(at) {
            Some(journal) => journal.posts(),
            None => ledgers.get(at).map_or(0, |it| it.adjustments().version(digest)),
        })
    }

    fn may_have_crossed(&self, node: &Node, table: usize, ask: &Ask, before: &Versions) -> bool {
        let ledger = self.ledgers(node).get(table);
        ledger.is_some_and(|it| it.adjustments().may_have_crossed(ask.digest, before[table]))
            || self.journals().nth(table).is_some_and(|journal| journal.posts() != before[table])
    }

    /// Keeps an answer for later refusals, an outage or a restore, unless that would undo a refund
    /// or a reset. Those lower the tables under the node's lock, so this holds it too.
    fn learn(
        &self,
        key: &[u8],
        first_table: usize,
        ask: &Ask,
        answer: &AskReply,
        before: &Versions,
    ) {
        if !ask.switches {
            return;
        }
        self.0.inspect(|node| {
            for (number, ((_, own), usage)) in
                (first_table..).zip(ask.rates.iter().zip(&answer.usages))
            {
                let table = &self.rate_set().tables[number];
                let Some(mut key) = table.track(key, *own) else { continue };
                if !self.may_have_crossed(node, number, ask, before) {
                    // Only raised: an answer from a store that has lost its data must not erase
                    // ours.
                    key.learn(*usage, Merge::Raise);
                }
                if !answer.fits {
                    table.set_dirty(Dirty::Refused, key.slot());
                }
            }
        });
    }

    fn has_reached(&self, node: &Node, digest: Digest, earlier: &PendingAdjustments) -> bool {
        let mut ledgers = self.ledgers(node).iter().zip(earlier.barriers);
        ledgers.all(|(it, barrier)| it.adjustments().has_reached(digest, barrier))
            && earlier.posted.is_confirmed(self.rate_set())
    }

    pub(crate) fn failure(&self, what: &str) -> Error {
        Error::Store(self.0.inspect(|node| match node.limiter(self.0.handle().id) {
            None => format!("{what}: the limiter was closed"),
            Some(member) => {
                let cause = member.last_error().map(String::from);
                let cause = self.host_state().and_then(HostState::error).or(cause);
                cause.map_or_else(|| what.into(), |cause| format!("{what}: {cause}"))
            }
        }))
    }

    /// Tries `ready` whenever there is news on the topic, until it gives a value or time is up.
    pub(super) async fn wait_for<T>(
        &self,
        topic: Topic,
        deadline: Micros,
        mut ready: impl FnMut(&mut Node) -> Option<T>,
    ) -> Option<T> {
        let began = self.0.now();
        // What another process does wakes nobody here, so a participant looks again, ever less
        // often.
        let look_at = |now: Micros| match self.host_state() {
            Some(_) => deadline.min(now + ((now - began) / 4).clamp(100, 20 * MILLISECOND)),
            None => deadline,
        };
        poll_fn(|context| {
            self.0.inspect(|node| match ready(node) {
                None if self.0.now() < deadline
                    && node.wake_on(topic, look_at(self.0.now()), context.waker()) =>
                {
                    Poll::Pending
                }
                value => Poll::Ready(value),
            })
        })
        .await
    }

    /// Decides if that needs no waiting. Otherwise it changes nothing.
    pub(crate) fn try_decide(&self, request: &mut Request) -> Option<Decision> {
        match request.intent {
            _ if !self.0.handle().config.checks_wait && !request.is_waiting => {
                Some(self.decide_here(request, false))
            }
            Intent::Charge => Some(self.decide_and_send(request, 0..0)),
            _ => self.decide_at_once(request),
        }
    }

    /// Decides from credit, or from what needs no store: an outage, or a cost that never fits.
    fn decide_at_once(&self, request: &mut Request) -> Option<Decision> {
        let (tables, cost) = (&self.rate_set().tables, request.cost);
        let mut rates = (0..).zip(&**tables).map(|(at, table)| table.rate_under(request.own(at)));
        if rates.any(|rate| cost.max(1) > rate.burst()) {
            return Some(self.decide_here(&mut request.with_intent(Intent::Peek), false));
        }
        let from_credit = (!self.0.handle().leases.is_empty()).then(|| {
            all_or_nothing! {
                limits: tables.len(), intent: request.intent, probes: true,
                decide: |number, intent| {
                    let decided = request.check(number, &tables[number]).decide_from_credit(request.key, intent);
                    decided.map(|decided| request.keep_receipt(number, decided)).ok_or(())
                },
                undo: |charged| self.give_back(request.key, cost, Some(&request.receipts[..charged])),
            }
        });
        let is_down = || self.is_down(|| Digest::of(request.key));
        match from_credit {
            // Only the store can tell a key that is over its limit from one whose room is credit.
            Some(Ok(decision)) if decision.allowed || !request.bans => Some(decision),
            _ => is_down().then(|| self.decide_here(request, true)),
        }
    }

    /// Decides from the tables alone.
    fn decide_here(&self, request: &mut Request, unreachable: bool) -> Decision {
        let (rate_set, key) = (self.rate_set(), request.key);
        request.bans &= self.0.handle().leases.is_empty();
        rate_set.decide_undoing(request, unreachable, &mut |table, cost, receipt| {
            if cost > 0 {
                let entry = refund(&rate_set.tables[table], key, cost, Some(receipt));
                self.0.input(|node, _| self.adjust(node, table, key, entry));
            }
        })
    }

    /// Decides what [`Self::try_decide`] could not. A blocked request is judged and not charged.
    pub(crate) async fn decide(&self, request: &mut Request<'_>, deadline: Micros) -> Decision {
        let mut probe = (request.is_blocked() && request.intent == Intent::Check)
            .then(|| request.with_intent(Intent::Probe));
        let request = probe.as_mut().unwrap_or(request);
        match self.ask_store(request, deadline).await {
            Ok(decision) => decision,
            // The store may have this admission already, and none is stored twice.
            Err(Unanswered { in_doubt })
                if !in_doubt.is_empty() && request.intent == Intent::Check =>
            {
                self.decide_and_send(request, in_doubt)
            }
            Err(_) => self.decide_here(request, true),
        }
    }

    async fn ask_store(
        &self,
        request: &mut Request<'_>,
        deadline: Micros,
    ) -> Result<Decision, Unanswered> {
        let (rate_set, digest) = (self.rate_set(), Digest::of(request.key));
        if !self.0.handle().config.checks_wait {
            rate_set.tables[0].signals().note_pacing();
            // Send first. Otherwise the reply to an earlier batch could come after the answer, and
            // replace it.
            self.send_all_of(request.key);
        }
        if self.0.handle().leases.is_empty() {
            let before = self.prepare(request, digest, deadline).await?;
            let ask = strict_ask(rate_set, request, digest);
            let answer = self.ask(0, &ask, deadline).await?;
            self.learn(request.key, 0, &ask, &answer, &before);
            return Ok(conclude(rate_set, request, &answer));
        }
        let (mut asked, mut is_over_limit) = (0, false);
        // A probe would cost a round trip.
        let mut decided = all_or_nothing! {
            limits: rate_set.tables.len(), intent: request.intent, probes: false,
            decide: |number, intent| {
                asked += 1;
                let leased = self.lease(number, &request.with_intent(intent), digest, deadline).await;
                is_over_limit |= leased.as_ref().is_ok_and(|it| it.is_over_limit);
                leased.map(|it| request.keep_receipt(number, (it.decision, it.receipt)))
            },
            undo: |charged| self.give_back(request.key, request.cost, Some(&request.receipts[..charged])),
        }?;
        // A rate after the one that refused may have a longer wait.
        for number in asked..rate_set.tables.len() {
            let probe = request.with_intent(Intent::Probe);
            let Ok(leased) = self.lease(number, &probe, digest, deadline).await else { break };
            is_over_limit |= leased.is_over_limit;
            decided = decided.tighter(leased.decision);
        }
        request.bans &= is_over_limit;
        Ok(decided)
    }

    /// Sends what this node has admitted by itself ahead of its next ask about the key.
    fn send_unsent(&self, key: &[u8]) {
        for (number, table) in self.rate_set().tables.iter().enumerate() {
            let unsent =
                table.find(key).map(|key| key.slot()).filter(|it| table.unsent_at(*it) > 0);
            let Some(slot) = unsent else { continue };
            if self.host_state().is_some() {
                post(table, key, read(table, key));
                continue;
            }
            self.0.input(|node, _| {
                let ledger = node.ledger(self.ledger_id(number)).filter(|(it, _)| it.has_room());
                ledger.map(|(ledger, backlog)| ledger.send_now(backlog, slot, 0))
            });
        }
    }

    /// Makes sure that the store's next answer about the key includes all that this node has
    /// admitted.
    pub(super) fn send_all_of(&self, key: &[u8]) {
        self.send_unsent(key);
        // Some may be in a batch that is out, and a read goes after that.
        self.0.input(|node, _| {
            for (number, table) in self.rate_set().tables.iter().enumerate() {
                if self.ledgers(node).get(number).is_some_and(|it| it.is_sending() && it.has_room())
                {
                    self.adjust(node, number, key, read(table, key));
                }
            }
        });
    }

    /// An ask needs the store's time, and must follow this node's earlier refunds and charges.
    pub(super) async fn prepare(
        &self,
        request: &Request<'_>,
        digest: Digest,
        deadline: Micros,
    ) -> Result<Versions, Unanswered> {
        let mut earlier = None;
        let ready = |node: &mut Node| {
            if self.is_down(|| digest) {
                return Some(Err(NOT_ASKED));
            }
            let earlier = earlier.get_or_insert_with(|| self.barriers(node, digest));
            if !self.knows_the_time(node) || !self.has_reached(node, digest, earlier) {
                return None;
            }
            if request.intent != Intent::Peek {
                for (number, table) in self.rate_set().tables.iter().enumerate() {
                    // A lease moves the key itself, as it gives back the former rate's credit.
                    let leased =
                        self.0.handle().leases.get(number).and_then(|_| table.find(request.key));
                    if let Some(key) =
                        leased.or_else(|| table.track(request.key, request.own(number)))
                        && let Some((ledger, _)) = node.ledger(self.ledger_id(number))
                    {
                        ledger.note_asked(key.slot(), key.own());
                    }
                }
            }
            Some(Ok(self.versions(node, digest)))
        };
        self.wait_for(Topic::Progress, deadline, ready).await.unwrap_or(Err(NOT_ASKED))
    }

    /// The ask's rates are those of the tables from `first_table` on.
    pub(super) async fn ask(
        &self,
        first_table: usize,
        ask: &Ask,
        deadline: Micros,
    ) -> Result<AskReply, Unanswered> {
        let (handle, began) = (self.0.handle(), self.0.now());
        if began >= deadline {
            return Err(NOT_ASKED);
        }
        let attempt = AskAttempt { ask, caller: handle.callers.take(), is_retry: false };
        let mut answer = self.0.send(attempt, deadline).await;
        // A failure that leaves time is tried once more, under the same number.
        if let Err(first) = &answer
            && first.kind != FaultKind::Credentials
            && self.0.now() < deadline.min(began + RETRY_WITHIN)
        {
            let is_retry = first.kind == FaultKind::MaybeApplied;
            let second = self.0.send(AskAttempt { is_retry, ..attempt }, deadline).await;
            answer = if is_retry { second.or(answer) } else { second };
        }
        handle.callers.put(attempt.caller);
        answer.map_err(|fault| {
            let tables = if fault.kind == FaultKind::MaybeApplied { ask.rates.len() } else { 0 };
            self.0.input(|node, now| node.handle_failed_ask(handle.id, ask.digest, &fault, now));
            Unanswered { in_doubt: first_table..first_table + tables }
        })
    }

    async fn lease(
        &self,
        table: usize,
        request: &Request<'_>,
        digest: Digest,
        deadline: Micros,
    ) -> Result<Leased, Unanswered> {
        let (leases, own) = (&self.0.handle().leases[table], request.own(table));
        let mut has_waited = false;
        let (before, ask, answer) = loop {
            let before = self.prepare(request, digest, deadline).await?;
            let known =
                request.check(table, &leases.table).decide_from_credit(request.key, request.intent);
            if let Some((decision, receipt)) = known.filter(|(it, _)| it.allowed || !request.bans) {
                return Ok(Leased { decision, receipt, is_over_limit: false });
            }
            match leases.begin(request, own, digest) {
                LeaseStep::Ask(index, ask) => {
                    let answer = self.ask_for_lease(table, index, &ask, &before, deadline).await?;
                    break (before, ask, answer);
                }
                LeaseStep::Busy(index, number) if !has_waited => {
                    has_waited = true;
                    let is_free = |_: &mut Node| (!leases.is_asking(index, number)).then_some(());
                    let freed = self
                        .wait_for(Topic::Lease(self.0.handle().id, number), deadline, is_free)
                        .await;
                    if freed.is_none() || self.0.now() >= deadline {
                        return Err(NOT_ASKED);
                    }
                }
                // Near the limit a grant serves few waiters, and taking turns would time them out.
                LeaseStep::Busy(..) | LeaseStep::Beside => {
                    let rates = vec![(CounterSpec::of(&leases.table), own)];
                    let ask = Ask { rates, ..strict_ask(self.rate_set(), request, digest) };
                    let answer = self.ask(table, &ask, deadline).await?;
                    break (before, ask, answer);
                }
            }
        };
        self.learn(request.key, table, &ask, &answer, &before);
        let (decision, receipt) = leases.conclude(request, own, &ask, &answer);
        // The store looks at the credit only for an ask with a lease.
        let is_over_limit = ask.lease.is_some() && !answer.fits && !answer.fits_but_for_credit;
        Ok(Leased { decision, receipt, is_over_limit })
    }

    pub(crate) async fn renew(&self, Renewal { table, slot, ask, .. }: Renewal) {
        // A failure is on the node's record, and the credit lapses by itself.
        let deadline = self.0.now() + self.0.handle().config.timeout;
        let before = self.0.inspect(|node| self.versions(node, ask.digest));
        let _ = self.ask_for_lease(table, slot, &ask, &before, deadline).await;
    }

    async fn ask_for_lease(
        &self,
        table: usize,
        index: usize,
        ask: &Ask,
        before: &Versions,
        deadline: Micros,
    ) -> Result<AskReply, Unanswered> {
        let (leases, answer) =
            (&self.0.handle().leases[table], self.ask(table, ask, deadline).await);
        let (number, given_back) = ask.lease.map_or((0, 0), |it| (it.number, it.give_back));
        let returned =
            answer.as_ref().ok().filter(|_| given_back > 0 && ask.cost == 0).map(|answer| {
                let change = Change::Refund(given_back.into());
                (
                    BatchEntry { digest: ask.digest, at: ask.at, own: ask.rates[0].1, change },
                    answer.usages[0],
                )
            });
        self.0.input(|node, now| {
            let has_crossed = self.may_have_crossed(node, table, ask, before);
            if leases.finish(index, ask, answer.as_ref().ok(), has_crossed) {
                node.review_credit(self.0.handle().id);
            }
            leases.take_owed().into_iter().for_each(|owed| self.adjust(node, table, &[], owed));
            node.end_lease_ask(self.ledger_id(table), number, returned, now);
        });
        answer
    }

    /// Decides from the tables, and sends what that charged ahead of this node's next ask about
    /// the key, except in the tables where the store may have it. The lock keeps an ordinary batch
    /// from taking it first.
    fn decide_and_send(&self, request: &mut Request, in_doubt: Range<usize>) -> Decision {
        let rate_set = self.rate_set();
        request.bans &= self.0.handle().leases.is_empty();
        let decision = self.0.input(|node, _| {
            let decision = rate_set.decide(request, true);
            let is_charged = decision.allowed || request.intent == Intent::Charge;
            for (number, table) in rate_set.tables.iter().enumerate() {
                if self.host_state().is_some() && is_charged && in_doubt.contains(&number) {
                    // The leader may take it at any moment, so it is refunded, and the key read
                    // again.
                    let (key, cost) = (request.key, table.refund(request.key, request.cost, None));
                    let entry =
                        if cost > 0 { refund(table, key, cost, None) } else { read(table, key) };
                    post(table, key, entry);
                } else if let Some(key) =
                    table.find(request.key).filter(|_| is_charged && self.has_room(node))
                    && let Some((ledger, backlog)) = node.ledger(self.ledger_id(number))
                {
                    let in_store = if in_doubt.contains(&number) { request.cost } else { 0 };
                    ledger.send_now(backlog, key.slot(), in_store);
                }
            }
            decision
        });
        decision.unwrap_or_else(|| rate_set.decide(&mut request.with_intent(Intent::Peek), true))
    }

    pub(crate) fn refund(
        &self,
        key: &[u8],
        cost: u64,
        receipts: Option<&[Receipt]>,
    ) -> Result<(), Error> {
        self.require_room()?;
        self.give_back(key, cost, receipts);
        Ok(())
    }

    pub(super) fn require_room(&self) -> Result<(), Error> {
        if !self.0.inspect(|node| self.has_room(node)) {
            return Err(self.failure("too many refunds are waiting for the store"));
        }
        Ok(())
    }

    /// Refunds to credit, then from what is unsent, then in the store.
    fn give_back(&self, key: &[u8], cost: u64, receipts: Option<&[Receipt]>) {
        for (number, table, receipt) in self.rate_set().to_refund(receipts) {
            let leases = self.0.handle().leases.get(number);
            let at = || table.refund_time(table.own_of_key(key), receipt);
            let cost = leases.map_or(cost, |leases| leases.refund(key, cost, at()));
            if cost == 0 {
                continue;
            }
            // Under the lock, or a reply from before the refund could be taken in after it.
            self.0.input(|node, _| {
                let sent = table.refund(key, cost, receipt);
                if sent > 0 {
                    let entry = refund(table, key, sent, receipt);
                    if !leases.is_some_and(|leases| leases.defer(key, entry)) {
                        self.adjust(node, number, key, entry);
                    }
                }
            });
        }
    }

    pub(super) async fn reset_counts(&self, key: &[u8], deadline: Micros) -> Result<(), Error> {
        let (digest, id) = (Digest::of(key), self.0.handle().id);
        // Until the time is known, so is not the window to reset. Nor is a reset left to surprise
        // its caller when an outage ends.
        let can_send = |node: &mut Node| match self.is_down(|| digest) {
            true => Some(false),
            false => self.knows_the_time(node).then(|| self.has_room(node)),
        };
        let send = |node: &mut Node, _| {
            for (number, table) in self.rate_set().tables.iter().enumerate() {
                table.reset(key);
                let (at, own) = (table.refund_time(None, None), table.own_of_key(key));
                self.adjust(
                    node,
                    number,
                    key,
                    BatchEntry { digest, at, own, change: Change::Reset },
                );
            }
            Some((self.barriers(node, digest), node.limiter(id)?.losses()))
        };
        let can_send = self.wait_for(Topic::Progress, deadline, can_send).await == Some(true);
        let sent = if can_send { self.0.input(send).flatten() } else { None };
        let Some((barriers, losses)) = sent else {
            return Err(self.failure("the key was not reset"));
        };
        let is_done = |node: &mut Node| {
            let is_whole = node.limiter(id).is_some_and(|member| member.losses() == losses);
            self.has_reached(node, digest, &barriers).then_some(is_whole)
        };
        match self.wait_for(Topic::Progress, deadline, is_done).await {
            Some(true) => Ok(()),
            Some(false) => Err(self.failure("the key may not have been reset")),
            None => Err(self.failure(
                "the store did not confirm the reset in time, and it is still being sent",
            )),
        }
    }

    /// Waits until the limiter has joined and caught up, or a call has failed. It is an error only
    /// if waiting will not mend that.
    pub(crate) async fn catch_up(&self, deadline: Micros) -> Result<(), Error> {
        let id = self.0.handle().id;
        if let Some(host_state) = self.host_state() {
            self.wait_until(|_| deadline, |_| host_state.has(IS_READY)).await;
            let rejection = host_state.error().filter(|_| host_state.has(IS_REJECTED));
            return rejection.map_or(Ok(()), |cause| Err(Error::Store(cause)));
        }
        let is_over = |node: &mut Node| {
            node.has_caught_up(id) || node.limiter(id).is_none_or(|it| it.has_failed())
        };
        self.wait_until(|_| deadline, is_over).await;
        let rejection = self.0.inspect(|node| node.limiter(id)?.rejection().map(String::from));
        rejection.map_or(Ok(()), |cause| Err(Error::Store(cause)))
    }

    /// Hands back credit too. Counts that the store refused fail the next flush, once.
    pub(crate) async fn flush(&self, deadline: Micros) -> Result<(), Error> {
        let id = self.0.handle().id;
        let told = self.0.inspect(|node| node.limiter(id).map(|member| member.losses_reported()));
        let has_returned = self.return_credit(deadline).await;
        let flushed = self.flush_since(told, FlushScope::All, |_| deadline).await;
        self.0.inspect(|node| node.limiter(id).map(|member| member.note_losses_reported()));
        flushed?;
        if has_returned { Ok(()) } else { Err(self.failure("credit was not given back in time")) }
    }

    async fn return_credit(&self, deadline: Micros) -> bool {
        let Handle { id, leases, .. } = self.0.handle();
        if leases.is_empty() {
            return true;
        }
        let recalls: Vec<_> = leases.iter().map(|leases| (leases, leases.recall_all())).collect();
        self.0.input(|node, _| node.review_credit(*id));
        let has_returned =
            |_: &mut Node| recalls.iter().all(|(it, recall)| it.has_returned(*recall));
        self.wait_until(|_| deadline, has_returned).await
    }

    /// Hands back credit and flushes, for a close. The deadline may move with each reply.
    pub(crate) async fn drain(&self, deadline: impl Fn(&Node) -> Micros) -> Result<(), Error> {
        let id = self.0.handle().id;
        let losses = self.0.input(|node, _| {
            node.begin_closing(id);
            node.limiter(id).map(|member| member.losses())
        });
        self.wait_until(&deadline, |_| self.0.handle().holds_no_credit()).await;
        self.flush_since(losses.flatten(), FlushScope::ForClosing, &deadline).await?;
        // Cost that may wait is not worth an error. What is left of it shows in `dropped`.
        self.0.input(|node, _| node.release_waiting_cost(id));
        let is_sent = |ledger: &Ledger| ledger.is_settled() && !ledger.has_waiting_cost();
        if self.0.inspect(|node| self.ledgers(node).iter().any(Ledger::has_waiting_cost)) {
            self.wait_until(deadline, |node| self.ledgers(node).iter().all(is_sent)).await;
        }
        Ok(())
    }

    /// Fails if the limiter has lost more than `losses` changes by the end.
    async fn flush_since(
        &self,
        losses: Option<u64>,
        scope: FlushScope,
        deadline: impl Fn(&Node) -> Micros,
    ) -> Result<(), Error> {
        let id = self.0.handle().id;
        let position = self.0.input(|node, _| node.controls.begin_flush(id)).unwrap_or_default();
        self.flush_counts(scope, &deadline).await?;
        self.wait_until(&deadline, |node| node.has_sent_controls(id, position)).await;
        match self.0.inspect(|node| node.limiter(id).is_some_and(|it| Some(it.losses()) == losses))
        {
            true => Ok(()),
            false => Err(self.failure("the store did not take every count")),
        }
    }

    pub(super) async fn flush_counts(
        &self,
        scope: FlushScope,
        deadline: impl Fn(&Node) -> Micros,
    ) -> Result<(), Error> {
        let id = self.0.handle().id;
        let late = || self.failure("the store did not confirm in time");
        if let Some(host_state) = self.host_state() {
            let is_met = ask_for_flush(host_state, self.rate_set(), scope == FlushScope::All);
            let is_over = |node: &mut Node| is_met() || node.limiter(id).is_none();
            return if self.wait_until(deadline, is_over).await { Ok(()) } else { Err(late()) };
        }
        let flush = self.0.input(|node, _| node.begin_flush(id, scope));
        let mut flush = flush.ok_or_else(|| self.failure("the flush failed"))?;
        let is_over =
            |node: &mut Node| node.has_flushed(id, &mut flush) || node.limiter(id).is_none();
        if self.wait_until(deadline, is_over).await { Ok(()) } else { Err(late()) }
    }

    /// For a participant that is closing: asks the leader to flush the cost that may not wait.
    /// Returns a function that tells whether the leader has done so.
    pub(crate) fn ask_for_last_flush(&self) -> impl Fn() -> bool {
        let is_met =
            self.host_state().map(|host_state| ask_for_flush(host_state, self.rate_set(), false));
        move || is_met.as_ref().is_none_or(|is_met| is_met())
    }

    /// For a participant that is closing: waits until the store has its blocks.
    pub(crate) async fn flush_controls(&self, deadline: Micros) {
        let id = self.0.handle().id;
        let position = self.0.input(|node, _| node.controls.begin_flush(id)).unwrap_or_default();
        self.wait_until(|_| deadline, |node| node.has_sent_controls(id, position)).await;
    }

    /// Waits until the node has deregistered. Its last limiter calls this as it closes.
    pub(crate) async fn deregister(&self, deadline: Micros) {
        self.wait_until(|_| deadline, |node| node.has_left()).await;
    }

    async fn wait_until(
        &self,
        deadline: impl Fn(&Node) -> Micros,
        mut is_done: impl FnMut(&mut Node) -> bool,
    ) -> bool {
        loop {
            let until = self.0.inspect(|node| deadline(node));
            let ready = |node: &mut Node| match is_done(node) {
                true => Some(true),
                false => (deadline(node) != until).then_some(false),
            };
            match self.wait_for(Topic::Progress, until, ready).await {
                Some(false) => {}
                outcome => return outcome.is_some(),
            }
        }
    }
}

fn read(table: &RateTable, key: &[u8]) -> BatchEntry {
    let (at, own) = (table.refund_time(None, None), table.own_of_key(key));
    BatchEntry { digest: Digest::of(key), at, own, change: Change::Read }
}

/// The entry for a refund. With a receipt it undoes that charge and no more, however late it
/// reaches the store.
fn refund(table: &RateTable, key: &[u8], cost: u64, receipt: Option<Receipt>) -> BatchEntry {
    let (digest, own, now) = (Digest::of(key), table.own_of_key(key), table.clock.now());
    match (table.rule(own, now), receipt) {
        (Rule::Bucket(bucket), Some(receipt)) => {
            let level = bucket.left_of(receipt, table.clock.unix(now));
            BatchEntry { digest, at: level.at, own, change: Change::Undo { cost, level } }
        }
        _ => BatchEntry {
            digest,
            at: table.refund_time(own, receipt),
            own,
            change: Change::Refund(cost),
        },
    }
}
