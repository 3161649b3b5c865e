//! A node's part in a host's limiters.
//!
//! Each process has such a limiter as a *participant*, which only asks the store and sends blocks.
//! The leader has the limiter a second time, as an ordinary member whose ledgers keep a journal. A
//! node with only participants is *dormant*: it has no heartbeat, and reads no notices.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::config::Config;
use super::host_state::{
    HAS_RECORDS, HostState, IS_BEHIND, IS_CONNECTED, IS_READY, IS_REJECTED, KNOWS_THE_TIME,
    TABLES_SHIFT,
};
use super::ledger::FlushScope;
use super::member::Member;
use super::messages::MemberId;
use super::node::{Handle, Leadership, Node};
use super::traffic::Context;
use super::waiters::Topic;
use crate::base::clock::Micros;
use crate::base::region::Placed;
use crate::local::rate_set::RateSet;
use crate::store::stats::Stats;

/// What each of the two kinds of flush in [`HostState::flushes`] sends.
pub(super) const FLUSH_SCOPES: [FlushScope; 2] = [FlushScope::AsRoomAllows, FlushScope::All];

/// What a host's leader syncs.
pub(crate) struct LedTables {
    /// The tables of all the host's limiters.
    pub rate_set: RateSet,
    /// The first so many are in use. The rest may still have cost, and the fleet is not told of
    /// their rates.
    pub in_use: usize,
    /// [`HostState::tables`] when they were found.
    pub places: u64,
}

impl Node {
    pub(crate) fn add_participant(
        &mut self,
        name: Arc<str>,
        rate_set: &RateSet,
        config: Config,
        host_state: Arc<Placed<HostState>>,
    ) -> Handle {
        let id = self.next_number();
        self.members.insert(id, Member::participant(name.clone(), rate_set));
        self.controls.add(id, &name, rate_set, true);
        self.timeout = self.timeout.max(config.timeout);
        let (rate_set, callers) = (rate_set.clone(), self.callers.clone());
        Handle {
            id,
            name,
            rate_set,
            config,
            host_state: Some(host_state),
            leases: Vec::new(),
            callers,
        }
    }

    /// Syncs a participant's host from now on, under a term that is later than any before. If the
    /// last leader `is_gone`, its node is deregistered, so that the host is not counted twice.
    pub(crate) fn lead(
        &mut self,
        participant: &Handle,
        LedTables { rate_set, in_use, places }: &LedTables,
        term: u64,
        is_gone: bool,
        now: Micros,
    ) -> Handle {
        let host_state = participant.host_state.clone().expect("only a participant is led");
        host_state.mirror(rate_set);
        rate_set.tables.iter().for_each(|table| table.take_over(term));
        let former = host_state.node_name.swap(self.traffic.name, Relaxed);
        if is_gone && former != 0 && former != self.traffic.name {
            self.membership.remove_node(former);
        }
        let (name, config) = (participant.name.clone(), participant.config);
        let handle = self.start_syncing(name, rate_set, *in_use, config, now);
        if host_state.has(HAS_RECORDS) {
            self.listener.go_back_to(host_state.position());
        } else {
            self.begin_catching_up(handle.id);
        }
        let Some(member) = self.members.get_mut(handle.id) else { return handle };
        let Some(syncer) = self.syncers.get_mut(&member.syncer()) else { return handle };
        if let Some(error) = host_state.error() {
            member.set_error(error.into());
        }
        member.ledgers_mut().iter_mut().for_each(|ledger| ledger.lead(term));
        syncer.expect_epochs(handle.id, &host_state, &mut self.members);
        let (published, flushes) = Default::default();
        let lead = Leadership { host_state, term, tables: *places, published, flushes };
        self.leads.insert(handle.id, lead);
        self.scan(handle.id, now);
        self.to_publish.insert(handle.id);
        handle
    }

    /// Scans every slot and every journal cell, since a process that died or was deposed may have
    /// stopped anywhere in its work.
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

    /// Whether this node leads all of the limiter's tables, and no later term has taken over.
    pub(crate) fn still_leads(&self, id: MemberId) -> bool {
        let tables = self.members.get(id).map(|member| &member.rate_set().tables);
        let lead = self.leads.get(&id).zip(tables);
        lead.is_some_and(|(lead, tables)| {
            lead.tables == lead.host_state.tables()
                && tables.iter().flat_map(|it| it.journal()).all(|it| it.is_led_under(lead.term))
        })
    }

    /// Serves the requests of the host's processes, for a limiter that this node leads. With
    /// `is_routine` it also looks for wake-ups that were lost with a dead process.
    pub(crate) fn serve_followers(&mut self, id: MemberId, is_routine: bool, now: Micros) {
        let (Some(lead), Some(member)) = (self.leads.get(&id), self.members.get(id)) else {
            return;
        };
        let (host_state, rate_set) = (lead.host_state.clone(), member.rate_set());
        if is_routine {
            member.signals().notify.assume_woken();
            rate_set.controls.notify.assume_woken();
            if !self.syncers.get(&member.syncer()).is_some_and(|it| it.is_active(id)) {
                member.signals().activity.assume_woken();
            }
        }
        self.handle_wakeup(id);
        if let Some(request) = host_state.scans.open() {
            host_state.scans.meet(request);
            self.scan(id, now);
        }
        if host_state.flushes.iter().any(|it| it.open().is_some()) {
            self.flushing.insert(id);
        }
        // Checks wake the leader far more often, and the figures take time to add up.
        if is_routine {
            self.to_publish.insert(id);
        }
    }

    /// Starts the flushes that other processes ask for, one of each kind at a time.
    pub(super) fn begin_asked_flushes(&mut self) {
        for id in self.flushing.clone() {
            for (kind, scope) in FLUSH_SCOPES.into_iter().enumerate() {
                let idle = self.leads.get(&id).filter(|lead| lead.flushes[kind].is_none());
                let Some(request) = idle.and_then(|lead| lead.host_state.flushes[kind].open())
                else {
                    continue;
                };
                let flush = (request, self.begin_flush(id, scope), self.controls.begin_flush(id));
                self.leads.entry(id).and_modify(|lead| lead.flushes[kind] = Some(flush));
            }
        }
    }

    /// Completes the requested flushes that are done. Returns whether more have been requested
    /// meanwhile.
    pub(super) fn end_asked_flushes(&mut self, now: Micros) -> bool {
        let mut has_more = false;
        for id in std::mem::take(&mut self.flushing) {
            for kind in 0..FLUSH_SCOPES.len() {
                let under_way = self.leads.get_mut(&id).and_then(|it| it.flushes[kind].take());
                let Some((request, mut flush, position)) = under_way else { continue };
                let is_done =
                    self.has_flushed(id, &mut flush) && self.has_sent_controls(id, position);
                if is_done {
                    self.publish(id, now);
                }
                let is_met = is_done && self.still_leads(id);
                let Some(lead) = self.leads.get_mut(&id) else { continue };
                if is_met {
                    lead.host_state.flushes[kind].meet(request);
                    self.waiters.wake(Topic::Progress);
                    has_more |= lead.host_state.flushes[kind].open().is_some();
                } else {
                    lead.flushes[kind] = Some((request, flush, position));
                }
                if lead.host_state.flushes[kind].open().is_some() {
                    self.flushing.insert(id);
                }
            }
        }
        has_more
    }

    /// Writes a limiter's [`HostState`], if this node leads the limiter.
    pub(crate) fn publish(&mut self, id: MemberId, now: Micros) {
        let Some((member, syncer)) = self.member(id).filter(|_| self.still_leads(id)) else {
            return;
        };
        let (host_state, mut stats) = (self.leads[&id].host_state.clone(), Stats::default());
        self.report(id, &mut stats, now);
        // Until this node has heard from the store, what the last leader published stands.
        let is_new = !self.has_joined(id) && !member.has_failed() && syncer.down() == 0;
        let flags = [
            (KNOWS_THE_TIME, self.knows_the_time() || host_state.has(KNOWS_THE_TIME)),
            (IS_CONNECTED, stats.connected || is_new && host_state.has(IS_CONNECTED)),
            (IS_BEHIND, stats.behind),
            (HAS_RECORDS, self.catch_up.is_done(id) && self.listener.has_started()),
            (IS_READY, self.has_caught_up(id) || member.has_failed() || host_state.has(IS_READY)),
            (IS_REJECTED, member.rejection().is_some() && !member.is_counted()),
        ];
        let flags = flags.iter().filter(|(_, holds)| *holds).fold(0, |all, (flag, _)| all | flag);
        let flags = flags | self.leads[&id].tables << TABLES_SHIFT;
        syncer.publish_epochs(&host_state);
        if let Some(at) = syncer.last_synced() {
            host_state.synced_at.store(at, Relaxed);
        }
        if let Some(position) = self.listener.position() {
            host_state.set_position(position);
        }
        host_state.node_name.store(self.traffic.name, Relaxed);
        let totals = member.own_totals();
        if host_state.publish(member.rate_set(), flags, &stats) {
            self.to_notify.push(id);
        }
        let Some(lead) = self.leads.get_mut(&id) else { return };
        let told = std::mem::replace(&mut lead.published, totals);
        host_state.dropped.fetch_add(totals.dropped - told.dropped, Relaxed);
        host_state.overshoot.fetch_add(totals.overshoot - told.overshoot, Relaxed);
    }

    /// Publishes the last post that was read, from which the next leader reads on.
    pub(super) fn publish_position(&self) {
        let Some(position) = self.listener.position() else { return };
        for (_, lead) in self.leads.iter().filter(|(id, _)| self.still_leads(**id)) {
            lead.host_state.set_position(position);
        }
    }
}
