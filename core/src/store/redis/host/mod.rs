//! The shared memory that makes a host's processes one node. Each limiter has a segment with its
//! [`HostTables`] and its [`HostGroup`]. One more segment has the [`ProcessRegistry`].

mod group;
mod registry;
mod segment;
mod system;
mod tables;

use std::sync::{Arc, Mutex, Weak};
use std::task::Wake;

pub(super) use group::{GroupEntry, GroupView, HostGroup};
pub(super) use registry::{ProcessId, ProcessRegistry, TICK};
use segment::{Segment, SegmentSpec};
pub(crate) use tables::HostTables;
pub(super) use tables::OtherTable;

use crate::base::clock::{Clock, monotonic};
use crate::base::process::PerProcess;
use crate::base::thread::lock;
use crate::limit::options::{Mode, NodeScope};
use crate::store::settings::Settings;

/// One limiter's handle on its segment.
#[derive(Clone)]
pub(super) struct Host {
    pub group: Arc<HostGroup>,
    pub tables: Arc<HostTables>,
    /// The process's real user when it found the segment.
    user: u32,
}

impl Host {
    /// Whether the process has given up the user whose segment this is.
    pub(super) fn is_anothers(&self) -> bool {
        self.user != system::real_user()
    }
}

fn registry_for(environment: &str) -> Result<Arc<ProcessRegistry>, String> {
    static LAST: PerProcess<Mutex<(String, Weak<ProcessRegistry>)>> = PerProcess::new();
    let mut last = lock(LAST.get_or_init(Mutex::default));
    let known = last.1.upgrade().filter(|_| last.0 == environment);
    let registry = known.map_or_else(|| ProcessRegistry::open(environment).map(Arc::new), Ok)?;
    *last = (environment.into(), Arc::downgrade(&registry));
    Ok(registry)
}

/// Finds or makes the host's tables for a limiter. An error says why this process must be a node by
/// itself.
pub(super) fn share(settings: &Settings) -> Result<Host, String> {
    if settings.node == NodeScope::Process {
        return Err("node is set to process".into());
    } else if settings.mode != Mode::Eventual {
        return Err("in this mode each process asks the store".into());
    } else if settings.clock.is_some() {
        return Err("it has a manual clock".into());
    }
    let (user, registry) = (system::real_user(), registry_for(&system::environment()?)?);
    let Settings { name, dry_run, on_outage, max_keys, reveal_keys, time_zone, .. } = settings;
    let alike = (registry.id(), name, dry_run, on_outage, max_keys, reveal_keys, time_zone);
    let open = |public: String| {
        let (secret, bytes) = (settings.store_url().into(), HostTables::bytes(*max_keys));
        Segment::open(&SegmentSpec { public, secret, bytes }, |segment, region| {
            let group = HostGroup::within(segment, region, &registry).map(Arc::new);
            let group = group.ok_or("the shared memory has no room")?;
            let tables = HostTables::within(region, settings, Clock::new(None), segment.seed);
            let tables = tables.map_err(|cause| cause.to_string())?;
            Ok(tables.map(|tables| Host { group, tables: tables.into(), user }))
        })
    };
    // If other windows have taken the places, limiters with just these windows have a segment.
    let windows: Vec<_> = settings.rates.iter().map(|(rate, kind)| (rate.window, kind)).collect();
    let host = match open(format!("{alike:?}"))? {
        Some(host) => host,
        None => open(format!("{alike:?} {windows:?}"))?.ok_or("the shared memory is damaged")?,
    };
    let rate_set = &host.tables.own;
    let signals = rate_set.tables[0].signals();
    for notify in [&*signals.notify, &*signals.activity, &rate_set.controls.notify] {
        notify.set_waker(host.group.clone().into());
    }
    // The leader may have a new table to sync.
    host.tables.note_use(monotonic());
    host.group.wake_by_ref();
    Ok(host)
}
