//! One process's part in a host's limiter: following its leader, taking over, and leaving.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::attendant::Attendant;
use super::link::Membership;
use crate::base::clock::{Micros, monotonic};
use crate::base::error::Error;
use crate::base::thread::lock;
use crate::store::redis::host::{Host, Place, Process, Survey};
use crate::store::redis::protocol::Driver;
use crate::store::stats::Stats;

pub(super) struct Guest {
    pub host: Host,
    /// For its verbs.
    member: Arc<Membership>,
    is_closing: AtomicBool,
    /// Held while it is tended. It comes before a link's locks.
    standing: Mutex<Standing>,
    /// What syncs the tables, while it leads. Nothing is locked under this.
    led: Mutex<Option<Arc<Membership>>>,
}

#[derive(Default)]
struct Standing {
    place: Option<Place>,
    /// As of its last look at every slot.
    absences: u64,
    has_left: bool,
}

impl Guest {
    pub(super) fn join(host: &Host, member: Arc<Membership>) -> Result<Arc<Self>, Error> {
        let (is_closing, standing, led) = Default::default();
        let guest = Arc::new(Self { host: host.clone(), member, is_closing, standing, led });
        if let Some(process) = Attendant::add(&guest)? {
            guest.tend(process, false);
        }
        Ok(guest)
    }

    pub(super) fn led(&self) -> Option<Arc<Membership>> {
        lock(&self.led).clone()
    }

    pub(super) fn survey(&self) -> Survey {
        self.host.circle.survey(monotonic())
    }

    pub(super) fn is_first_in(&self, survey: &Survey) -> bool {
        survey.running.first().copied() == lock(&self.standing).place
    }

    /// Goes by what the leader knows.
    pub(super) fn follow(&self) {
        self.host.board.mirror(&self.member.handle.rate_set);
    }

    /// Does what it has been rung for. With `is_routine` it also looks for what nobody lived to ring for.
    pub(super) fn tend(&self, process: Process, is_routine: bool) {
        let (Host { circle, board }, rate_set) = (&self.host, &self.member.handle.rate_set);
        let mut standing = lock(&self.standing);
        if standing.has_left {
            return;
        }
        standing.place = circle.enter(standing.place, process, self.is_closing.load(SeqCst));
        board.share_pacing(rate_set);
        let (now, mut led) = (monotonic(), self.led());
        if led
            .as_ref()
            .is_some_and(|it| !it.verbs(false).0.inspect(|node| node.still_leads(it.handle.id)))
        {
            led = None;
            self.resign();
        }
        let survey = circle.survey(now);
        let first = survey.running.first().copied();
        match (first, &led) {
            (Some(first), None) if Some(first) == standing.place => {
                led = self.take_over(first, now);
                standing.absences = 0;
            }
            // It goes on until the other has taken over, so that there is no gap.
            (Some(first), Some(_)) if Some(first) != standing.place => circle.ring(first.process),
            _ => {}
        }
        let Some(led) = led else { return self.follow() };
        standing.place.inspect(|place| circle.name_leader(*place));
        if survey.absences != standing.absences {
            circle.forget_the_dead(now);
            standing.absences = circle.survey(now).absences;
            board.scans.make();
        }
        led.link.input(|node, now| node.attend(led.handle.id, is_routine, now));
    }

    fn take_over(&self, place: Place, now: Micros) -> Option<Arc<Membership>> {
        let journals = self.member.handle.rate_set.tables.iter().flat_map(|table| table.journal());
        let seen = journals.map(|journal| journal.term()).max().unwrap_or(0);
        let (term, is_gone) = self.host.circle.take_term(place, seen, now);
        let led = self.member.link.lead(&self.member, &self.host.circle, term, is_gone);
        lock(&self.led).clone_from(&led);
        led
    }

    /// It may have taken marks that it can no longer act on, so the next leader must look at every slot.
    fn resign(&self) {
        let led = lock(&self.led).take();
        if let Some(led) = led {
            led.link.resign(&led.handle);
            self.host.board.scans.make();
            std::task::Wake::wake_by_ref(&self.host.circle);
        }
    }

    /// From now on it leads only if no other will.
    pub(super) fn begin_closing(&self) {
        self.is_closing.store(true, SeqCst);
        let place = lock(&self.standing).place;
        place.inspect(|place| self.tend(place.process, false));
    }

    pub(super) fn leave(self: &Arc<Self>) {
        let mut standing = lock(&self.standing);
        standing.has_left = true;
        self.resign();
        standing.place.take().inspect(|place| self.host.circle.leave(*place, monotonic()));
        drop(standing);
        Attendant::remove(self);
    }

    pub(super) fn report(&self, stats: &mut Stats) {
        if let Some(led) = self.led() {
            led.link.input(|node, now| node.publish(led.handle.id, now));
        }
        self.host.board.report(&self.member.handle.rate_set, stats, monotonic());
        stats.processes = self.survey().processes();
    }
}
