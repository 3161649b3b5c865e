//! One process's part in a limiter that the host shares: following the leader, taking over, and
//! leaving.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::host_thread::HostThread;
use super::link::LinkMember;
use crate::base::clock::{Micros, monotonic};
use crate::base::error::Error;
use crate::base::thread::lock;
use crate::store::redis::host::{GroupEntry, GroupView, Host, OtherTable, ProcessId};
use crate::store::redis::protocol::Driver;
use crate::store::stats::Stats;

pub(super) struct Participant {
    pub host: Host,
    /// The member through which this process's own verbs run.
    member: Arc<LinkMember>,
    is_closing: AtomicBool,
    /// Called at each tick once the process has changed user.
    move_out: Box<dyn Fn() + Send + Sync>,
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
    /// The tables that it leads and does not have itself.
    other_tables: Vec<OtherTable>,
    has_left: bool,
}

impl Participant {
    pub(super) fn join(
        host: &Host,
        member: Arc<LinkMember>,
        move_out: Box<dyn Fn() + Send + Sync>,
    ) -> Result<Arc<Self>, Error> {
        let (host, (is_closing, state, led)) = (host.clone(), Default::default());
        let participant = Arc::new(Self { host, member, is_closing, move_out, state, led });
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

    /// False also if the view is empty, as when this process's own heartbeat is late.
    pub(super) fn follows_another_in(&self, view: &GroupView) -> bool {
        view.running.first().is_some_and(|first| Some(*first) != lock(&self.state).entry)
    }

    /// Copies the leader's view of the store, such as its clock and any outage, into this process.
    pub(super) fn follow(&self) {
        self.host.tables.host_state.mirror(&self.member.handle.rate_set);
    }

    /// Takes over, resigns, follows or serves the followers, as the group now requires. With
    /// `is_routine` it also looks for work whose notification was lost with a dead process.
    pub(super) fn poll(&self, process: ProcessId, is_routine: bool) {
        let (Host { group, tables, .. }, mut state) = (&self.host, lock(&self.state));
        if state.has_left {
            return;
        } else if is_routine && self.host.is_anothers() {
            (self.move_out)();
        }
        state.entry = group.enter(state.entry, process, self.is_closing.load(SeqCst));
        let (host_state, now, mut led) = (&tables.host_state, monotonic(), self.led());
        host_state.share_pacing(&tables.own);
        tables.note_use(now);
        if let Some(member) = &led
            && (!member.verbs(false).0.inspect(|node| node.still_leads(member.handle.id))
                || state.other_tables != tables.others(now))
        {
            led = None;
            self.resign();
        }
        let view = group.view(now);
        let first = view.running.first().copied();
        match (first, &led) {
            (Some(first), None) if Some(first) == state.entry => {
                led = self.take_over(first, &mut state, now);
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

    fn take_over(
        &self,
        entry: GroupEntry,
        state: &mut ParticipantState,
        now: Micros,
    ) -> Option<Arc<LinkMember>> {
        let (tables, others) = self.host.tables.to_lead(now).ok()?;
        let journals = tables.rate_set.tables.iter().flat_map(|table| table.journal());
        let seen = journals.map(|journal| journal.term()).max().unwrap_or(0);
        let (term, is_gone) = self.host.group.take_term(entry, seen, now);
        let led = self.member.link.lead(&self.member, &self.host.group, &tables, term, is_gone);
        state.other_tables = others;
        lock(&self.led).clone_from(&led);
        led
    }

    /// This leader may have cleared dirty bits that it can no longer act on, so the next must scan
    /// every slot.
    fn resign(&self) {
        let led = lock(&self.led).take();
        if let Some(led) = led {
            led.link.resign(&led.handle);
            self.host.tables.host_state.scans.make();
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
        self.host.tables.host_state.report(&self.member.handle.rate_set, stats, monotonic());
        stats.processes = self.view().processes();
    }
}
