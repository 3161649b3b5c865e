//! Checks that wait for Redis: `strict`, and `leased` without credit.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use super::member::Member;
use crate::client::{Fault, FaultKind};
use crate::decision::Decision;
use crate::engine::{Receipts, Request, tightest};
use crate::key::Digest;
use crate::lane::Intent;
use crate::process::lock;
use crate::sync::{Answer, Ask, Begin, Change, Leases, conclude, strict_ask};

/// An ask that got no answer.
struct Unanswered {
    may_be_charged: bool,
}

impl Member {
    /// Decides from credit, or from what needs no store: an outage, or a cost that never fits.
    pub(super) fn decide_at_once(self: &Arc<Self>, request: &mut Request) -> Option<Decision> {
        let Request { key, cost, intent, .. } = *request;
        if self.engine.lanes.iter().any(|lane| cost > lane.rate().burst() || lane.rate().limit == 0)
        {
            return Some(self.decide_here(&mut Request::new(key, cost, Intent::Peek), false));
        }
        let decision = match &self.leases[..] {
            [] => None,
            [leases] => leases.try_decide(key, cost as u32, intent),
            _ => self.spend_in_every_lane(request),
        };
        let is_down =
            || self.signals.down() != 0 && self.signals.down() >> Digest::of(key).tag() & 1 == 1;
        decision.or_else(|| is_down().then(|| self.decide_here(request, true)))
    }

    fn spend_in_every_lane(self: &Arc<Self>, request: &mut Request) -> Option<Decision> {
        let Request { key, cost, intent, .. } = *request;
        let looking = if intent == Intent::Peek { intent } else { Intent::Probe };
        let (mut seen, mut is_complete) = (Decision::UNLIMITED, true);
        for decision in
            self.leases.iter().map(|leases| leases.try_decide(key, cost as u32, looking))
        {
            (seen, is_complete) = (
                decision.map_or(seen, |decision| seen.tighter(decision)),
                is_complete && decision.is_some(),
            );
        }
        if !seen.allowed || !is_complete || intent != Intent::Check {
            return (!seen.allowed || is_complete).then_some(seen);
        }
        self.in_order(request, |leases, _| leases.try_decide(key, cost as u32, intent).ok_or(()))
            .ok()
    }

    /// Decides lane by lane, and undoes the earlier charges if one refuses or fails.
    fn in_order<E>(
        self: &Arc<Self>,
        request: &mut Request,
        mut decide: impl FnMut(&Leases, usize) -> Result<Decision, E>,
    ) -> Result<Decision, E> {
        let mut decisions = [Decision::UNLIMITED; crate::rate::MAX_RATES];
        for (number, leases) in self.leases.iter().enumerate() {
            match decide(leases, number) {
                Ok(decision) if decision.allowed || request.intent != Intent::Check => {
                    decisions[number] = decision
                }
                refusal => {
                    if request.intent == Intent::Check {
                        self.give_back(request.key, request.cost as u32, None, number);
                    }
                    return refusal;
                }
            }
        }
        Ok(tightest(decisions))
    }

    /// Decides from the tables alone.
    pub(super) fn decide_here(
        self: &Arc<Self>,
        request: &mut Request,
        unreachable: bool,
    ) -> Decision {
        let key = request.key;
        self.engine.decide_undoing(request, unreachable, |lane, cost, receipt| {
            let at = self.engine.lanes[lane].refund_time(Some(receipt));
            if cost > 0 {
                self.drive(|node, _| node.adjust(lane, Digest::of(key), at, Change::Refund(cost)));
            }
        })
    }

    pub(super) fn decide_by(
        self: &Arc<Self>,
        request: &mut Request,
        deadline: Instant,
    ) -> Decision {
        let digest = Digest::of(request.key);
        let answered = self.prepare(request, digest, deadline).and_then(|()| {
            if self.leases.is_empty() {
                let answer = self.ask(&strict_ask(&self.engine, request, digest), deadline)?;
                return Ok(conclude(&self.engine, request, &answer));
            }
            let each = Request::new(request.key, request.cost, request.intent);
            self.in_order(request, |leases, lane| self.lease(leases, lane, &each, digest, deadline))
        });
        answered.unwrap_or_else(|Unanswered { may_be_charged }| match request.intent {
            // The store may have this admission already, and none is stored twice.
            Intent::Check if may_be_charged => self.decide_and_send(request, request.cost as u32),
            _ => self.decide_here(request, true),
        })
    }

    /// An ask needs the store's time, and must follow this node's own refunds and charges.
    fn prepare(
        &self,
        request: &Request,
        digest: Digest,
        deadline: Instant,
    ) -> Result<(), Unanswered> {
        let (mut state, ready) = self.wait_until(deadline, |state| {
            self.signals.down() >> digest.tag() & 1 == 1
                || (state.node.knows_the_time() && !state.node.is_adjusting(digest))
        });
        if !ready || self.signals.down() >> digest.tag() & 1 == 1 {
            return Err(Unanswered { may_be_charged: false });
        }
        if request.intent != Intent::Peek {
            for (number, lane) in self.engine.lanes.iter().enumerate() {
                let entry = lane.enter(request.key, lane.table.fingerprint(request.key));
                state.node.track(number, entry.index(), digest);
            }
        }
        Ok(())
    }

    fn ask(self: &Arc<Self>, ask: &Ask, deadline: Instant) -> Result<Answer, Unanswered> {
        if Instant::now() >= deadline {
            return Err(Unanswered { may_be_charged: false });
        }
        self.wire.ask(ask, deadline).map_err(|fault: Fault| {
            let may_be_charged = fault.kind == FaultKind::MaybeApplied;
            self.drive(|node, _| node.handle_outside_fault(Some(ask.digest), fault));
            Unanswered { may_be_charged }
        })
    }

    fn lease(
        self: &Arc<Self>,
        leases: &Leases,
        lane: usize,
        request: &Request,
        digest: Digest,
        deadline: Instant,
    ) -> Result<Decision, Unanswered> {
        loop {
            if let Some(decision) =
                leases.try_decide(request.key, request.cost as u32, request.intent)
            {
                return Ok(decision);
            }
            match leases.begin(request, digest) {
                Begin::Ask(index, ask) => {
                    let answer = self.ask_for_lease(lane, index, &ask, deadline)?;
                    return Ok(leases.conclude(request, &answer));
                }
                Begin::Busy(index)
                    if self.wait_until(deadline, |_| !leases.is_asking(index)).1
                        && Instant::now() < deadline => {}
                Begin::Busy(_) => return Err(Unanswered { may_be_charged: false }),
            }
        }
    }

    fn ask_for_lease(
        self: &Arc<Self>,
        lane: usize,
        index: usize,
        ask: &Ask,
        deadline: Instant,
    ) -> Result<Answer, Unanswered> {
        let (leases, answer) = (&self.leases[lane], self.ask(ask, deadline));
        leases.finish(index, ask, answer.as_ref().ok());
        let owed = leases.take_owed();
        let returned = ask
            .lease
            .map(|lease| lease.give_back)
            .filter(|cost| *cost > 0)
            .zip(answer.as_ref().ok());
        if owed.is_empty() && returned.is_none() {
            // Through the lock, so that a waiter cannot miss it between its test and its wait.
            drop(lock(&self.state));
            self.progressed.notify_all();
            return answer;
        }
        self.drive(|node, _| {
            for owed in owed {
                node.adjust(lane, owed.digest, owed.at, Change::Refund(owed.cost));
            }
            if let Some((cost, answer)) = returned.filter(|_| ask.cost == 0) {
                node.gave_back(lane, ask.digest, answer.usages[0], cost);
            }
        });
        answer
    }

    /// Starts the renewals and returns that are due.
    pub(super) fn tend_leases(self: &Arc<Self>) {
        for (lane, leases) in self.leases.iter().enumerate() {
            for (index, ask) in leases.poll(self.is_closing.load(SeqCst)) {
                let member = self.clone();
                let ask = move || {
                    member.ask_for_lease(lane, index, &ask, Instant::now() + member.timeout).is_ok()
                };
                drop(self.link.pool.run(ask));
            }
        }
    }

    /// Decides from the tables, and sends what that charged, less `in_store`, ahead of this node's
    /// next ask about the key. The lock keeps an ordinary batch from taking it first.
    pub(super) fn decide_and_send(
        self: &Arc<Self>,
        request: &mut Request,
        in_store: u32,
    ) -> Decision {
        let decision = self.drive(|node, _| {
            let decision = self.engine.decide(request, true);
            for (number, lane) in self.engine.lanes.iter().enumerate() {
                let entry = lane.table.find(lane.table.fingerprint(request.key));
                if let Some(entry) = entry.filter(|_| decision.allowed && node.has_room()) {
                    node.send_now(number, entry.index(), in_store);
                }
            }
            decision
        });
        decision.unwrap_or_else(|| {
            self.engine.decide(&mut Request::new(request.key, request.cost, Intent::Peek), true)
        })
    }

    /// Refunds in the first `lanes` lanes: to credit, then from what is unsent, then in the store.
    pub(super) fn give_back(
        self: &Arc<Self>,
        key: &[u8],
        cost: u32,
        receipts: Option<&Receipts>,
        lanes: usize,
    ) {
        // Credit leaves no receipt: it is always this window's.
        let receipts = receipts.filter(|_| self.leases.is_empty());
        for (number, lane) in self.engine.lanes.iter().enumerate().take(lanes) {
            let receipt = receipts.map(|receipts| receipts[number]);
            let cost = self.leases.get(number).map_or(cost, |leases| leases.refund(key, cost));
            if cost > 0 {
                // Under the lock, or a reply from before the refund could be taken in after it.
                self.drive(|node, _| match lane.refund(key, cost, receipt) {
                    0 => {}
                    sent => node.adjust(
                        number,
                        Digest::of(key),
                        lane.refund_time(receipt),
                        Change::Refund(sent),
                    ),
                });
            }
        }
    }
}
