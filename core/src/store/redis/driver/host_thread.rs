//! The thread that keeps this process alive in the host's registry, and polls its participants at
//! each tick and when another process notifies it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::participant::Participant;
use crate::base::clock::monotonic;
use crate::base::error::Error;
use crate::base::process::PerProcess;
use crate::base::thread::{catch_panic, lock, spawn};
use crate::store::redis::host::{ProcessId, ProcessRegistry, TICK};

/// By the registry's id. Each thread ends when its last participant leaves.
static HOST_THREADS: PerProcess<Mutex<HashMap<u64, HostThread>>> = PerProcess::new();

#[derive(Default)]
pub(super) struct HostThread {
    /// `None` while the registry is full. This process's limiters then follow, and never lead.
    process: Option<ProcessId>,
    /// By topic.
    participants: HashMap<usize, Vec<Arc<Participant>>>,
}

fn host_threads() -> MutexGuard<'static, HashMap<u64, HostThread>> {
    lock(HOST_THREADS.get_or_init(Mutex::default))
}

impl HostThread {
    pub(super) fn add(participant: &Arc<Participant>) -> Result<Option<ProcessId>, Error> {
        let (group, mut all) = (&participant.host.group, host_threads());
        let registry = group.registry.clone();
        if !all.contains_key(&registry.id()) {
            let registry = registry.clone();
            spawn("tidegate-host", move || Self::run(&registry))
                .map_err(|cause| Error::Store(format!("cannot start a sync thread: {cause}")))?;
        }
        let host_thread = all.entry(registry.id()).or_default();
        host_thread.participants.entry(group.topic()).or_default().push(participant.clone());
        host_thread.process = registry.heartbeat(host_thread.process, monotonic());
        Ok(host_thread.process)
    }

    pub(super) fn remove(participant: &Arc<Participant>) {
        let (group, mut all) = (&participant.host.group, host_threads());
        let Some(host_thread) = all.get_mut(&group.registry.id()) else { return };
        let alike = host_thread.participants.entry(group.topic()).or_default();
        alike.retain(|it| !Arc::ptr_eq(it, participant));
        if alike.is_empty() {
            host_thread.participants.remove(&group.topic());
        }
        if host_thread.participants.is_empty()
            && let Some(process) = host_thread.process
        {
            group.notify(process);
        }
    }

    fn run(registry: &ProcessRegistry) {
        let (mut topics, mut tick_at) = (Vec::new(), 0);
        loop {
            let (mut all, now) = (host_threads(), monotonic());
            let Some(host_thread) = all.get_mut(&registry.id()) else { return };
            if host_thread.participants.is_empty() {
                if let Some(process) = host_thread.process {
                    registry.leave(process);
                }
                all.remove(&registry.id());
                return;
            }
            let is_routine = now >= tick_at;
            let due: Vec<_> = if is_routine {
                (tick_at, host_thread.process) =
                    (now + TICK, registry.heartbeat(host_thread.process, now));
                host_thread.participants.values().flatten().cloned().collect()
            } else {
                topics
                    .iter()
                    .filter_map(|it| host_thread.participants.get(it))
                    .flatten()
                    .cloned()
                    .collect()
            };
            let process = host_thread.process;
            drop(all);
            if is_routine {
                registry.sweep(now);
            }
            let Some(process) = process else {
                due.iter().for_each(|participant| participant.follow());
                std::thread::sleep(std::time::Duration::from_micros(TICK));
                continue;
            };
            for participant in due {
                let _ = catch_panic(|| participant.poll(process, is_routine));
            }
            topics = registry.wait_for_topics(process, tick_at.saturating_sub(monotonic()));
        }
    }
}
