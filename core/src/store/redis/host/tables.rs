//! The tables in a host's segment: one for each window and algorithm that any of its limiters has.
//!
//! So `60/minute; 1000/day` and `60/minute` share the minute. The leader syncs every table, also
//! those that its own limiter lacks. A table keeps its place for as long as the segment lives.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::atomic::AtomicU128;
use crate::base::clock::{Clock, Micros, SECOND};
use crate::base::error::Error;
use crate::base::region::{AtomicArray, Atomics, Placed, Region};
use crate::limit::options::Algorithm;
use crate::limit::parse::MAX_WINDOW;
use crate::limit::quota::Quota;
use crate::limit::rate::{MAX_RATES, Rate};
use crate::local::rate_set::RateSet;
use crate::local::rate_table::{RateTable, Remote};
use crate::local::signals::Signals;
use crate::store::redis::protocol::{HostState, LedTables};
use crate::store::settings::Settings;

/// Addresses, of which only the pages that keys touch take memory.
const FOR_SMALL_PARTS: usize = 1 << 20;
const FOR_CONTROLS: usize = 160 << 20;
const FOR_JOURNAL: usize = 36 << 20;

/// A table is in use until no process has said so for this long.
const UNUSED_AFTER: Micros = 2 * SECOND;

/// The place of one table.
#[derive(Default)]
#[repr(C)]
struct Place {
    /// The window and the algorithm, above the quota that a limiter gave last. Zero while free.
    rate: AtomicU128,
    used_at: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
struct Places(AtomicArray<Place, MAX_RATES>);

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Places {}

impl Place {
    /// False if the place has another window or algorithm.
    fn claim(&self, rate: Rate, algorithm: Algorithm) -> bool {
        let quota = Quota::of(rate, algorithm).unwrap_or_default();
        let word = u128::from(rate.window << 2 | algorithm as u64) << 64 | u128::from(quota.0);
        let mut seen = self.rate.load();
        while seen == 0 || seen >> 64 == word >> 64 {
            match self.rate.compare_exchange(seen, word) {
                Ok(_) => return true,
                Err(newer) => seen = newer,
            }
        }
        false
    }

    /// `None` if the place is free or damaged.
    fn rate(&self) -> Option<(Rate, Algorithm)> {
        let word = self.rate.load();
        let (window, quota) = ((word >> 66) as u64, Quota(word as u64));
        let algorithm = *Algorithm::ALL.get((word >> 64) as usize % 4)?;
        let rate = (1..=MAX_WINDOW).contains(&window).then(|| quota.rate(window, algorithm))?;
        Quota::of(rate, algorithm).is_ok_and(|it| it == quota).then_some((rate, algorithm))
    }
}

/// A table that only the host's other limiters have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct OtherTable {
    place: usize,
    rate: (Rate, Algorithm),
    is_in_use: bool,
}

/// One limiter's handle on the tables.
pub(crate) struct HostTables {
    pub own: RateSet,
    pub host_state: Arc<Placed<HostState>>,
    own_places: Vec<usize>,
    places: Placed<Places>,
    for_controls: Arc<Region>,
    maker: TableMaker,
}

struct TableMaker {
    by_place: Vec<Arc<Region>>,
    signals: Arc<Signals>,
    settings: Settings,
    clock: Clock,
    seed: u64,
}

impl TableMaker {
    fn table(&self, place: usize, rate: (Rate, Algorithm)) -> Result<Arc<RateTable>, Error> {
        let spec = self.settings.spec(rate, self.clock.clone(), self.seed)?;
        let region = Some(self.by_place[place].attach());
        let remote = Remote { signals: self.signals.clone(), leases: false, region };
        RateTable::private(spec, self.settings.max_keys, Some(remote)).map(Arc::new)
    }
}

fn bytes_for_table(max_keys: usize) -> usize {
    // An array of slots is a power of two, with an eighth and more to spare.
    let slots = (max_keys + max_keys / 8 + 2048).next_power_of_two().max(1 << 14);
    192 * slots + FOR_JOURNAL
}

impl HostTables {
    /// How large a region [`Self::within`] needs.
    pub(crate) fn bytes(max_keys: usize) -> usize {
        FOR_SMALL_PARTS + FOR_CONTROLS + MAX_RATES * bytes_for_table(max_keys)
    }

    /// Finds or sets up a limiter's tables. `None` if other windows have taken the places.
    pub(crate) fn within(
        region: &Arc<Region>,
        settings: &Settings,
        clock: Clock,
        seed: u64,
    ) -> Result<Option<Self>, Error> {
        let no_room = || Error::Invalid("the shared memory has no room".into());
        let places = Placed::<Places>::within(Some(region)).ok_or_else(no_room)?;
        let host_state = Arc::new(Placed::<HostState>::within(Some(region)).ok_or_else(no_room)?);
        let signals = Signals::within(region, settings.on_outage).ok_or_else(no_room)?.into();
        let for_controls = region.nested(FOR_CONTROLS).ok_or_else(no_room)?;
        let by_place = (0..MAX_RATES).map(|_| region.nested(bytes_for_table(settings.max_keys)));
        let by_place = by_place.collect::<Option<_>>().ok_or_else(no_room)?;
        let maker = TableMaker { by_place, signals, settings: settings.clone(), clock, seed };

        let (mut own_places, mut tables) = (Vec::new(), Vec::new());
        for &(rate, algorithm) in &settings.rates {
            let Some(place) = places.0.0.iter().position(|it| it.claim(rate, algorithm)) else {
                return Ok(None);
            };
            host_state.note_tables(place + 1);
            own_places.push(place);
            tables.push(maker.table(place, (rate, algorithm))?);
        }
        let own = RateSet::over(tables.into(), Some(&for_controls))?;
        let own = own.tallied(settings.reveal_keys, Some(&for_controls))?;
        Ok(Some(Self { own, host_state, own_places, places, for_controls, maker }))
    }

    /// Tells a leader that lacks one of this limiter's windows of the rate that it now has.
    pub(crate) fn note_rates(&self) {
        for (place, table) in self.own_places.iter().zip(&*self.own.tables) {
            self.places.0.0[*place].claim(table.rate(), table.algorithm);
        }
    }

    /// Each limiter calls this a few times a second.
    pub(crate) fn note_use(&self, now: Micros) {
        self.own_places
            .iter()
            .for_each(|place| self.places.0.0[*place].used_at.store(now, Relaxed));
    }

    pub(crate) fn others(&self, now: Micros) -> Vec<OtherTable> {
        let places = self.places.0.0.iter().enumerate();
        let other = |(place, found): (usize, &Place)| {
            let is_in_use = now.abs_diff(found.used_at.load(Relaxed)) < UNUSED_AFTER;
            Some(OtherTable { place, rate: found.rate()?, is_in_use })
        };
        places.filter(|(place, _)| !self.own_places.contains(place)).filter_map(other).collect()
    }

    /// All that a leader must sync now, and which of that is the other limiters'.
    pub(crate) fn to_lead(&self, now: Micros) -> Result<(LedTables, Vec<OtherTable>), Error> {
        // Read first, so that a table which comes meanwhile ends the term.
        let places = self.host_state.tables();
        let (others, mut rate_set) = (self.others(now), self.own.clone());
        let mut tables: Vec<_> = self.own.tables.iter().map(|it| (true, it.clone())).collect();
        for other in &others {
            tables.push((other.is_in_use, self.maker.table(other.place, other.rate)?));
        }
        tables.sort_by_key(|(is_in_use, it)| (!is_in_use, it.window(), it.algorithm as u8));
        let in_use = tables.iter().filter(|(is_in_use, _)| *is_in_use).count();
        if !others.is_empty() {
            let tables = tables.into_iter().map(|(_, table)| table).collect();
            let all = RateSet::over(tables, Some(&self.for_controls.attach()))?;
            rate_set = RateSet { refusals: rate_set.refusals, ..all };
        }
        Ok((LedTables { rate_set, in_use, places }, others))
    }
}
