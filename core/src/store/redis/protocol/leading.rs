//! A node's part in a host's limiters.
//!
//! Each process has such a limiter as a *guest*, which only asks the store and sends blocks. The
//! process that leads it has it a second time, as an ordinary member whose ledgers keep a journal. A
//! node with only guests is dormant: it has no heartbeat, and reads no notices.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::board::{
    Board, HAS_RECORDS, IS_BEHIND, IS_CONNECTED, IS_READY, IS_REJECTED, KNOWS_THE_TIME,
};
use super::config::Config;
use super::ledger::Release;
use super::member::Member;
use super::messages::MemberId;
use super::node::{Handle, Lead, Node};
use super::traffic::Context;
use super::waiters::Topic;
use crate::base::clock::Micros;
use crate::base::region::Placed;
use crate::local::rate_set::RateSet;
use crate::store::stats::Stats;

/// What each of a board's two kinds of flush sends.
pub(super) const RELEASES: [Release; 2] = [Release::AsRoomAllows, Release::All];

impl Node {
    pub(crate) fn add_guest(
        &mut self,
        name: Arc<str>,
        rate_set: &RateSet,
        (config, board): (Config, Arc<Placed<Board>>),
    ) -> Handle {
        let id = self.next_number();
        self.members.insert(id, Member::guest(name.clone(), rate_set));
        self.controls.add_guest(id, &name, rate_set);
        self.timeout = self.timeout.max(config.timeout);
        let (rate_set, callers) = (rate_set.clone(), self.callers.clone());
        Handle { id, name, rate_set, config, board: Some(board), leases: Vec::new(), callers }
    }

    /// Syncs a guest's tables from now on, under a term that is later than any before. If the last
    /// leader `is_gone`, it is struck off the roll, so that the host is not counted twice.
    pub(crate) fn lead(&mut self, guest: &Handle, term: u64, is_gone: bool, now: Micros) -> Handle {
        let board = guest.board.clone().expect("only a guest is led");
        board.mirror(&guest.rate_set);
        guest.rate_set.tables.iter().for_each(|table| table.take_over(term));
        let former = board.node_name.swap(self.traffic.name, Relaxed);
        if is_gone && former != 0 && former != self.traffic.name {
            self.roll.strike_off(former);
        }
        let handle = self.enrol(guest.name.clone(), &guest.rate_set, guest.config, now);
        if board.has(HAS_RECORDS) {
            self.listener.go_back_to(board.place());
        } else {
            self.begin_catching_up(handle.id);
        }
        let Some(member) = self.members.get_mut(handle.id) else { return handle };
        let Some(syncer) = self.syncers.get_mut(&member.syncer()) else { return handle };
        if let Some(error) = board.error() {
            member.set_error(error.into());
        }
        member.ledgers_mut().iter_mut().for_each(|ledger| ledger.lead(term));
        syncer.expect_epochs(handle.id, &board, &mut self.members);
        self.leads.insert(handle.id, Lead::new(board, term));
        self.scan(handle.id, now);
        self.to_publish.insert(handle.id);
        handle
    }

    /// Looks at every slot and every cell, since a process that died or was deposed may have been
    /// anywhere in its work.
    fn scan(&mut self, id: MemberId, now: Micros) {
        let Some(member) = self.members.get_mut(id) else { return };
        let Some(syncer) = self.syncers.get_mut(&member.syncer()) else { return };
        let mut in_doubt = Vec::new();
        for ledger in member.ledgers_mut() {
            ledger.want_scan();
            in_doubt.extend(ledger.inherit(&mut Context::new(
                syncer.backlog(),
                &mut self.traffic,
                now,
            )));
        }
        syncer.inherit(in_doubt, &self.members, now);
        syncer.collect_from(id);
    }

    /// Whether no later term has taken over a limiter that it led.
    pub(crate) fn still_leads(&self, id: MemberId) -> bool {
        let tables = self.members.get(id).map(|member| &member.rate_set().tables);
        let lead = self.leads.get(&id).zip(tables);
        lead.is_some_and(|(lead, tables)| {
            tables.iter().flat_map(|it| it.journal()).all(|it| it.is_led_under(lead.term))
        })
    }

    /// Does what the host's processes have asked of a limiter that it leads. With `is_routine` it also
    /// looks for what they might have asked, had they lived.
    pub(crate) fn attend(&mut self, id: MemberId, is_routine: bool, now: Micros) {
        let (Some(lead), Some(member)) = (self.leads.get(&id), self.members.get(id)) else {
            return;
        };
        let (board, rate_set) = (lead.board.clone(), member.rate_set());
        if is_routine {
            member.signals().notify.assume_woken();
            rate_set.controls.notify.assume_woken();
            if !self.syncers.get(&member.syncer()).is_some_and(|it| it.is_active(id)) {
                member.signals().activity.assume_woken();
            }
        }
        self.heed(id);
        if let Some(request) = board.scans.open() {
            board.scans.meet(request);
            self.scan(id, now);
        }
        self.flushing.extend(board.flushes.iter().any(|it| it.open().is_some()).then_some(id));
        // Checks wake the leader far more often, and the figures take time to add up.
        if is_routine {
            self.to_publish.insert(id);
        }
    }

    /// Starts the flushes that other processes ask for, one of each kind at a time.
    pub(super) fn begin_asked_flushes(&mut self) {
        for id in self.flushing.clone() {
            for (kind, release) in RELEASES.into_iter().enumerate() {
                let idle = self.leads.get(&id).filter(|lead| lead.flushes[kind].is_none());
                let Some(request) = idle.and_then(|lead| lead.board.flushes[kind].open()) else {
                    continue;
                };
                let flush = (request, self.begin_flush(id, release), self.controls.begin_flush(id));
                self.leads.entry(id).and_modify(|lead| lead.flushes[kind] = Some(flush));
            }
        }
    }

    /// Returns whether more have been asked for meanwhile.
    pub(super) fn end_asked_flushes(&mut self, now: Micros) -> bool {
        let mut has_more = false;
        for id in std::mem::take(&mut self.flushing) {
            for kind in 0..RELEASES.len() {
                let under_way = self.leads.get_mut(&id).and_then(|it| it.flushes[kind].take());
                let Some((request, mut flush, place)) = under_way else { continue };
                let is_done = self.has_flushed(id, &mut flush) && self.has_sent_controls(id, place);
                if is_done {
                    self.publish(id, now);
                }
                let is_met = is_done && self.still_leads(id);
                let Some(lead) = self.leads.get_mut(&id) else { continue };
                if is_met {
                    lead.board.flushes[kind].meet(request);
                    self.waiters.wake(Topic::Progress);
                    has_more |= lead.board.flushes[kind].open().is_some();
                } else {
                    lead.flushes[kind] = Some((request, flush, place));
                }
                self.flushing.extend(lead.board.flushes[kind].open().map(|_| id));
            }
        }
        has_more
    }

    /// Writes a limiter's board, if it leads it.
    pub(crate) fn publish(&mut self, id: MemberId, now: Micros) {
        let Some((member, syncer)) = self.member(id).filter(|_| self.still_leads(id)) else {
            return;
        };
        let (board, mut stats) = (self.leads[&id].board.clone(), Stats::default());
        self.report(id, &mut stats, now);
        // Until it has heard from the store, what the last leader knew stands.
        let is_new = !self.has_joined(id) && !member.has_failed() && syncer.down() == 0;
        let flags = [
            (KNOWS_THE_TIME, self.knows_the_time() || board.has(KNOWS_THE_TIME)),
            (IS_CONNECTED, stats.connected || is_new && board.has(IS_CONNECTED)),
            (IS_BEHIND, stats.behind),
            (HAS_RECORDS, self.catch_up.is_done(id) && self.listener.has_started()),
            (IS_READY, self.has_caught_up(id) || member.has_failed() || board.has(IS_READY)),
            (IS_REJECTED, member.rejection().is_some() && !member.is_counted()),
        ];
        let flags = flags.iter().filter(|(_, holds)| *holds).fold(0, |all, (flag, _)| all | flag);
        syncer.publish_epochs(&board);
        if let Some(at) = syncer.last_synced() {
            board.synced_at.store(at, Relaxed);
        }
        if let Some(place) = self.listener.place() {
            board.set_place(place);
        }
        board.node_name.store(self.traffic.name, Relaxed);
        let totals = member.own_totals();
        if board.publish(member.rate_set(), flags, &stats) {
            self.to_tell.push(id);
        }
        let Some(lead) = self.leads.get_mut(&id) else { return };
        let told = std::mem::replace(&mut lead.published, totals);
        board.dropped.fetch_add(totals.dropped - told.dropped, Relaxed);
        board.overshoot.fetch_add(totals.overshoot - told.overshoot, Relaxed);
    }

    /// Whoever takes over goes on reading notices from here.
    pub(super) fn publish_place(&self) {
        let Some(place) = self.listener.place() else { return };
        for (_, lead) in self.leads.iter().filter(|(id, _)| self.still_leads(**id)) {
            lead.board.set_place(place);
        }
    }
}
