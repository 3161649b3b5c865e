//! The thread that shows a host's other processes that this one runs, and that hears them ring.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::guest::Guest;
use crate::base::clock::monotonic;
use crate::base::error::Error;
use crate::base::process::PerProcess;
use crate::base::thread::{catch_panic, lock, spawn};
use crate::store::redis::host::{Process, Roster, TICK};

/// By roster. Each has a thread, which ends with its last guest.
static ATTENDANTS: PerProcess<Mutex<HashMap<u64, Attendant>>> = PerProcess::new();

#[derive(Default)]
pub(super) struct Attendant {
    /// `None` while the roster is full. Its limiters then only follow.
    process: Option<Process>,
    /// By topic.
    guests: HashMap<usize, Vec<Arc<Guest>>>,
}

fn attendants() -> MutexGuard<'static, HashMap<u64, Attendant>> {
    lock(ATTENDANTS.get_or_init(Mutex::default))
}

impl Attendant {
    pub(super) fn add(guest: &Arc<Guest>) -> Result<Option<Process>, Error> {
        let (circle, mut all) = (&guest.host.circle, attendants());
        let roster = circle.roster.clone();
        if !all.contains_key(&roster.id()) {
            let roster = roster.clone();
            spawn("tidegate-host", move || Self::run(&roster))
                .map_err(|cause| Error::Store(format!("cannot start a sync thread: {cause}")))?;
        }
        let attendant = all.entry(roster.id()).or_default();
        attendant.guests.entry(circle.topic()).or_default().push(guest.clone());
        attendant.process = roster.show_up(attendant.process, monotonic());
        Ok(attendant.process)
    }

    pub(super) fn remove(guest: &Arc<Guest>) {
        let (circle, mut all) = (&guest.host.circle, attendants());
        let Some(attendant) = all.get_mut(&circle.roster.id()) else { return };
        let alike = attendant.guests.entry(circle.topic()).or_default();
        alike.retain(|it| !Arc::ptr_eq(it, guest));
        if alike.is_empty() {
            attendant.guests.remove(&circle.topic());
        }
        attendant.process.filter(|_| attendant.guests.is_empty()).inspect(|it| circle.ring(*it));
    }

    fn run(roster: &Roster) {
        let (mut topics, mut tick_at) = (Vec::new(), 0);
        loop {
            let (mut all, now) = (attendants(), monotonic());
            let Some(attendant) = all.get_mut(&roster.id()) else { return };
            if attendant.guests.is_empty() {
                attendant.process.inspect(|process| roster.leave(*process));
                all.remove(&roster.id());
                return;
            }
            let is_routine = now >= tick_at;
            let due: Vec<_> = if is_routine {
                (tick_at, attendant.process) = (now + TICK, roster.show_up(attendant.process, now));
                attendant.guests.values().flatten().cloned().collect()
            } else {
                topics.iter().filter_map(|it| attendant.guests.get(it)).flatten().cloned().collect()
            };
            let process = attendant.process;
            drop(all);
            if is_routine {
                roster.sweep(now);
            }
            let Some(process) = process else {
                due.iter().for_each(|guest| guest.follow());
                std::thread::sleep(std::time::Duration::from_micros(TICK));
                continue;
            };
            due.into_iter().for_each(|guest| _ = catch_panic(|| guest.tend(process, is_routine)));
            topics = roster.listen(process, tick_at.saturating_sub(monotonic()));
        }
    }
}
