//! What the processes of a host share, so as to be one node: a segment for each limiter, with its tables,
//! its board and its circle, and one for the roster.

mod circle;
mod roster;
mod segment;
mod system;

use std::sync::{Arc, Mutex, Weak};

pub(super) use circle::{Circle, Place, Survey};
pub(super) use roster::{Process, Roster, TICK};
use segment::{Purpose, Segment};

use super::protocol::Board;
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
    pub circle: Arc<Circle>,
    pub board: Arc<Placed<Board>>,
}

fn roster_for(surroundings: &str) -> Result<Arc<Roster>, String> {
    static LAST: PerProcess<Mutex<(String, Weak<Roster>)>> = PerProcess::new();
    let mut last = lock(LAST.get_or_init(Mutex::default));
    let known = last.1.upgrade().filter(|_| last.0 == surroundings);
    let roster = known.map_or_else(|| Roster::open(surroundings).map(Arc::new), Ok)?;
    *last = (surroundings.into(), Arc::downgrade(&roster));
    Ok(roster)
}

/// Finds or makes the host's tables for a limiter. An error is the reason why it is a node by itself.
pub(super) fn share(settings: &Settings) -> Result<(RateSet, Host), String> {
    if settings.node == NodeScope::Process {
        return Err("node is set to process".into());
    } else if settings.mode != Mode::Eventual {
        return Err("in this mode each process asks the store".into());
    } else if settings.clock.is_some() {
        return Err("it has a manual clock".into());
    }
    let roster = roster_for(&system::surroundings()?)?;
    let Settings { name, dry_run, on_outage, max_keys, reveal_keys, time_zone, .. } = settings;
    let windows: Vec<_> = settings.rates.iter().map(|(rate, kind)| (rate.window, kind)).collect();
    let terms = (roster.id(), name, dry_run, on_outage, max_keys, reveal_keys, time_zone, windows);
    let (public, secret) = (format!("{terms:?}"), settings.url.clone().unwrap_or_default());
    Segment::open(&Purpose { public, secret, bytes: settings.region_size() }, |segment, region| {
        let no_room = "the shared memory has no room";
        let circle = Arc::new(Circle::within(segment, region, &roster).ok_or(no_room)?);
        let board = Arc::new(Placed::within(Some(region)).ok_or(no_room)?);
        let rate_set = settings.tables_within(region, Clock::new(None), segment.seed);
        let rate_set = rate_set.map_err(|cause| cause.to_string())?;
        let signals = rate_set.tables[0].signals();
        for notify in [&*signals.notify, &*signals.activity, &rate_set.controls.notify] {
            notify.set_waker(circle.clone().into());
        }
        Ok((rate_set, Host { circle, board }))
    })
}
