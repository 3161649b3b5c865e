//! The shared memory that makes a host's processes one node. Each limiter has a segment with its
//! tables, its [`HostState`] and its [`HostGroup`]. One more segment has the [`ProcessRegistry`].

mod group;
mod registry;
mod segment;
mod system;

use std::sync::{Arc, Mutex, Weak};

pub(super) use group::{GroupEntry, GroupView, HostGroup};
pub(super) use registry::{ProcessId, ProcessRegistry, TICK};
use segment::{Segment, SegmentSpec};

use super::protocol::HostState;
use crate::base::clock::Clock;
use crate::base::process::PerProcess;
use crate::base::region::Placed;
use crate::base::thread::lock;
use crate::limit::options::{Mode, NodeScope};
use crate::local::rate_set::RateSet;
use crate::store::settings::Settings;

/// What a host's limiter has beside its tables.
#[derive(Clone)]
pub(super) struct Host {
    pub group: Arc<HostGroup>,
    pub host_state: Arc<Placed<HostState>>,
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
pub(super) fn share(settings: &Settings) -> Result<(RateSet, Host), String> {
    if settings.node == NodeScope::Process {
        return Err("node is set to process".into());
    } else if settings.mode != Mode::Eventual {
        return Err("in this mode each process asks the store".into());
    } else if settings.clock.is_some() {
        return Err("it has a manual clock".into());
    }
    let registry = registry_for(&system::environment()?)?;
    let Settings { name, dry_run, on_outage, max_keys, reveal_keys, time_zone, .. } = settings;
    let windows: Vec<_> = settings.rates.iter().map(|(rate, kind)| (rate.window, kind)).collect();
    let settings_key =
        (registry.id(), name, dry_run, on_outage, max_keys, reveal_keys, time_zone, windows);
    let (public, secret) = (format!("{settings_key:?}"), settings.url.clone().unwrap_or_default());
    Segment::open(
        &SegmentSpec { public, secret, bytes: settings.region_size() },
        |segment, region| {
            let no_room = "the shared memory has no room";
            let group = Arc::new(HostGroup::within(segment, region, &registry).ok_or(no_room)?);
            let host_state = Arc::new(Placed::within(Some(region)).ok_or(no_room)?);
            let rate_set = settings.tables_within(region, Clock::new(None), segment.seed);
            let rate_set = rate_set.map_err(|cause| cause.to_string())?;
            let signals = rate_set.tables[0].signals();
            for notify in [&*signals.notify, &*signals.activity, &rate_set.controls.notify] {
                notify.set_waker(group.clone().into());
            }
            Ok((rate_set, Host { group, host_state }))
        },
    )
}
