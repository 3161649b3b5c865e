//! The CRDT: for each window and key, one grow-only count from each origin.
//!
//! An origin gives every change to one of its counts the next version. A ledger knows which
//! versions of each origin it has seen, so any node can send another just what it lacks, also long
//! after the origin has died.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included};
use std::ops::RangeInclusive;

use super::spans::{VersionRange, VersionSet};
use super::wire::{Origin, OriginCount, ROOM, size_of};

/// Keys compared to choose one to forget.
const SAMPLE: usize = 8;
/// How many origins may be remembered beyond those that have a count.
const SPARE_ORIGINS: usize = 4096;

/// A window's number and a key's digest.
pub(super) type WindowKey = (u64, [u8; 16]);

#[derive(Clone, Copy, Default)]
struct VersionedCount {
    version: u64,
    cost: u64,
}

pub(super) struct CountLedger {
    pub own: Origin,
    /// The latest of this node's versions, and the last that its peers have confirmed.
    pub head: u64,
    pub confirmed: u64,
    pub capacity: usize,
    /// Keys forgotten for lack of room, and this node's unconfirmed counts among them.
    pub evictions: u64,
    pub dropped: u64,
    /// Where a count stops growing.
    most: u64,
    cells: BTreeMap<(WindowKey, Origin), VersionedCount>,
    /// The part of this node's own cost that it has reported as overshoot.
    attributed: BTreeMap<WindowKey, u64>,
    by_version: BTreeMap<(Origin, u64), WindowKey>,
    seen: BTreeMap<Origin, VersionSet>,
    /// Where the search for a key to forget goes on.
    eviction_cursor: WindowKey,
}

impl CountLedger {
    pub fn new(own: Origin, most: u64) -> Self {
        Self {
            own,
            head: 0,
            confirmed: 0,
            capacity: 0,
            evictions: 0,
            dropped: 0,
            most,
            cells: BTreeMap::new(),
            attributed: BTreeMap::new(),
            by_version: BTreeMap::new(),
            seen: BTreeMap::new(),
            eviction_cursor: WindowKey::default(),
        }
    }

    fn cells_of(&self, key: WindowKey) -> impl Iterator<Item = (Origin, VersionedCount)> {
        let cells = self.cells.range((key, 0)..=(key, Origin::MAX));
        cells.map(|((_, origin), cell)| (*origin, *cell))
    }

    pub fn total(&self, key: WindowKey) -> u64 {
        self.cells_of(key).fold(0, |total, (_, cell)| total.saturating_add(cell.cost))
    }

    /// The digests with a count in a window, each once for every origin.
    pub fn keys_in(&self, window: u64) -> impl Iterator<Item = [u8; 16]> {
        let from_there = self.cells.range(((window, [0; 16]), 0)..).map(|((key, _), _)| *key);
        from_there.take_while(move |key| key.0 == window).map(|key| key.1)
    }

    /// Adds to this node's own count.
    pub fn add(&mut self, key: WindowKey, cost: u64) {
        let before = self.cells.get(&(key, self.own)).map_or(0, |cell| cell.cost);
        self.head += 1;
        self.raise(key, self.own, self.head, before.saturating_add(cost));
        self.see(self.own, VersionRange { after: 0, through: self.head });
    }

    /// Raises an origin's count to `cost`, and returns whether it grew.
    pub fn raise(&mut self, key: WindowKey, origin: Origin, version: u64, cost: u64) -> bool {
        let cost = cost.min(self.most);
        if self.cells.len() >= self.capacity && !self.cells.contains_key(&(key, origin)) {
            self.evict();
        }
        let cell = self.cells.entry((key, origin)).or_default();
        let is_news = cost > cell.cost;
        cell.cost = cell.cost.max(cost);
        if version > cell.version {
            self.by_version.remove(&(origin, cell.version));
            self.by_version.insert((origin, version), key);
            cell.version = version;
        }
        is_news
    }

    /// Records that these versions have been merged, and returns whether any is new.
    pub fn see(&mut self, origin: Origin, span: VersionRange) -> bool {
        let has_room = self.seen.len() < self.capacity + SPARE_ORIGINS;
        (has_room || self.seen.contains_key(&origin))
            && self.seen.entry(origin).or_default().add(span)
    }

    pub fn seen(&self, of: RangeInclusive<Origin>) -> impl Iterator<Item = (Origin, &VersionSet)> {
        self.seen.range(of).map(|(origin, spans)| (*origin, spans))
    }

    pub fn last_contiguous(&self, origin: Origin) -> u64 {
        self.seen.get(&origin).map_or(0, VersionSet::last_contiguous)
    }

    pub fn has_counts(&self, origin: Origin) -> bool {
        self.by_version.range((origin, 0)..=(origin, u64::MAX)).next().is_some()
    }

    /// The counts from the start of a range that fit in one packet, and the range that they cover.
    pub fn page(&self, origin: Origin, span: VersionRange) -> (VersionRange, Vec<OriginCount>) {
        let (mut counts, mut size) = (Vec::new(), 0);
        let versions = (Excluded((origin, span.after)), Included((origin, span.through)));
        for (&(_, version), &(window, digest)) in self.by_version.range(versions) {
            let cost = self.cells[&((window, digest), origin)].cost;
            let count = OriginCount { offset: version - span.after, window, digest, cost };
            size += size_of(&count);
            if size > ROOM {
                return (VersionRange { through: version - 1, ..span }, counts);
            }
            counts.push(count);
        }
        (span, counts)
    }

    /// Works out this node's share of a key's `excess` over its limit, and returns how much that
    /// share has grown since the last call.
    pub fn attribute_overshoot(&mut self, key: WindowKey, total: u64, excess: u64) -> u64 {
        let Some(cell) = self.cells.get(&(key, self.own)) else { return 0 };
        let part = u128::from(cell.cost) * u128::from(excess.min(total));
        let part = part.div_ceil(total.max(1).into()) as u64;
        let attributed = self.attributed.entry(key).or_default();
        let grown = part.saturating_sub(*attributed);
        *attributed += grown;
        grown
    }

    fn remove(&mut self, key: WindowKey, origin: Origin) {
        if let Some(cell) = self.cells.remove(&(key, origin)) {
            self.by_version.remove(&(origin, cell.version));
        }
        if origin == self.own {
            self.attributed.remove(&key);
        }
    }

    /// Forgets the least used of the next few keys.
    fn evict(&mut self) {
        let mut sample: Vec<(u64, WindowKey)> = Vec::with_capacity(SAMPLE);
        let eviction_cursor = (self.eviction_cursor, 0);
        for (&(key, _), cell) in
            self.cells.range(eviction_cursor..).chain(self.cells.range(..eviction_cursor))
        {
            match sample.last_mut().filter(|(_, last)| *last == key) {
                Some((total, _)) => *total = total.saturating_add(cell.cost),
                None => {
                    self.eviction_cursor = key;
                    if sample.len() == SAMPLE {
                        break;
                    }
                    sample.push((cell.cost, key));
                }
            }
        }
        let Some((_, victim)) = sample.into_iter().min() else { return };
        self.evictions += 1;
        for (origin, cell) in self.cells_of(victim).collect::<Vec<_>>() {
            if origin == self.own && cell.version > self.confirmed {
                self.dropped = self.dropped.saturating_add(cell.cost);
            }
            self.remove(victim, origin);
        }
    }

    /// Removes up to `most` counts of windows before `oldest`, and returns whether more may be left.
    pub fn expire(&mut self, oldest: u64, most: usize) -> bool {
        for _ in 0..most {
            match self.cells.first_key_value() {
                Some((&(key, origin), _)) if key.0 < oldest => self.remove(key, origin),
                _ => return false,
            }
        }
        true
    }

    /// Forgets the origins whose counts have all expired.
    pub fn prune(&mut self) {
        let mut seen = std::mem::take(&mut self.seen);
        seen.retain(|origin, _| *origin == self.own || self.has_counts(*origin));
        self.seen = seen;
    }

    #[cfg(test)]
    pub fn size(&self) -> (usize, usize) {
        (self.cells.len().max(self.by_version.len()), self.seen.len())
    }
}
