//! One process's part in a limiter that the host shares: following the leader, taking over, and
//! leaving.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::host_thread::HostThread;
use super::link::LinkMember;
use crate::base::clock::{Micros, monotonic};
use crate::base::error::Error;
use crate::base::thread::lock;
use crate::store::redis::host::{GroupEntry, GroupView, Host, ProcessId};
use crate::store::redis::protocol::Driver;
use crate::store::stats::Stats;

pub(super) struct Participant {
    pub host: Host,
    /// The member through which this process's own verbs run.
    member: Arc<LinkMember>,
    is_closing: AtomicBool,
    /// Held during [`Self::poll`]. Take it before any of a link's locks.
    state: Mutex<ParticipantState>,
    /// The member that syncs the tables, while this process leads. No lock is taken under this one.
    led: Mutex<Option<Arc<LinkMember>>>,
}

#[derive(Default)]
struct ParticipantState {
    entry: Option<GroupEntry>,
    /// [`GroupView::absences`] when this process last asked for a scan of every slot.
    absences: u64,
    has_left: bool,
}

impl Participant {
    pub(super) fn join(host: &Host, member: Arc<LinkMember>) -> Result<Arc<Self>, Error> {
        let (is_closing, state, led) = Default::default();
        let participant = Arc::new(Self { host: host.clone(), member, is_closing, state, led });
        if let Some(process) = HostThread::add(&participant)? {
            participant.poll(process, false);
        }
        Ok(participant)
    }

    pub(super) fn led(&self) -> Option<Arc<LinkMember>> {
        lock(&self.led).clone()
    }

    pub(super) fn view(&self) -> GroupView {
        self.host.group.view(monotonic())
    }

    pub(super) fn is_first_in(&self, view: &GroupView) -> bool {
        view.running.first().copied() == lock(&self.state).entry
    }

    /// Copies the leader's view of the store, such as its clock and any outage, into this process.
    pub(super) fn follow(&self) {
        self.host.host_state.mirror(&self.member.handle.rate_set);
    }

    /// Takes over, resigns, follows or serves the followers, as the group now requires. With
    /// `is_routine` it also looks for work whose notification was lost with a dead process.
    pub(super) fn poll(&self, process: ProcessId, is_routine: bool) {
        let (Host { group, host_state }, rate_set) = (&self.host, &self.member.handle.rate_set);
        let mut state = lock(&self.state);
        if state.has_left {
            return;
        }
        state.entry = group.enter(state.entry, process, self.is_closing.load(SeqCst));
        host_state.share_pacing(rate_set);
        let (now, mut led) = (monotonic(), self.led());
        if led
            .as_ref()
            .is_some_and(|it| !it.verbs(false).0.inspect(|node| node.still_leads(it.handle.id)))
        {
            led = None;
            self.resign();
        }
        let view = group.view(now);
        let first = view.running.first().copied();
        match (first, &led) {
            (Some(first), None) if Some(first) == state.entry => {
                led = self.take_over(first, now);
                state.absences = 0;
            }
            // This process goes on leading until the other has taken over, so that there is no gap.
            (Some(first), Some(_)) if Some(first) != state.entry => group.notify(first.process),
            _ => {}
        }
        let Some(led) = led else { return self.follow() };
        if let Some(entry) = state.entry {
            group.set_leader(entry);
        }
        if view.absences != state.absences {
            group.remove_dead_entries(now);
            state.absences = group.view(now).absences;
            host_state.scans.make();
        }
        led.link.input(|node, now| node.serve_followers(led.handle.id, is_routine, now));
    }

    fn take_over(&self, entry: GroupEntry, now: Micros) -> Option<Arc<LinkMember>> {
        let journals = self.member.handle.rate_set.tables.iter().flat_map(|table| table.journal());
        let seen = journals.map(|journal| journal.term()).max().unwrap_or(0);
        let (term, is_gone) = self.host.group.take_term(entry, seen, now);
        let led = self.member.link.lead(&self.member, &self.host.group, term, is_gone);
        lock(&self.led).clone_from(&led);
        led
    }

    /// This leader may have cleared dirty bits that it can no longer act on, so the next must scan
    /// every slot.
    fn resign(&self) {
        let led = lock(&self.led).take();
        if let Some(led) = led {
            led.link.resign(&led.handle);
            self.host.host_state.scans.make();
            std::task::Wake::wake_by_ref(&self.host.group);
        }
    }

    /// From now on this process leads only if no other will.
    pub(super) fn begin_closing(&self) {
        self.is_closing.store(true, SeqCst);
        let entry = lock(&self.state).entry;
        if let Some(entry) = entry {
            self.poll(entry.process, false);
        }
    }

    pub(super) fn leave(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        state.has_left = true;
        self.resign();
        if let Some(entry) = state.entry.take() {
            self.host.group.leave(entry, monotonic());
        }
        drop(state);
        HostThread::remove(self);
    }

    pub(super) fn report(&self, stats: &mut Stats) {
        if let Some(led) = self.led() {
            led.link.input(|node, now| node.publish(led.handle.id, now));
        }
        self.host.host_state.report(&self.member.handle.rate_set, stats, monotonic());
        stats.processes = self.view().processes();
    }
}
