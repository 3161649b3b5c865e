//! What a rate table keeps only for a remote store: which slots are dirty, and each key's digest
//! and outage share.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::credit::Credits;
use super::journal::Journal;
use super::signals::Signals;
use crate::base::atomic::{AtomicU32, AtomicU64};
use crate::base::clock::{MILLISECOND, Micros};
use crate::base::digest::Digest;
use crate::base::fingerprint::Hasher;
use crate::base::region::{Placed, Region};
use crate::limit::quota::Quota;
use crate::limit::state::Share;
use crate::table::column::Column;
use crate::table::map::Table;
use crate::table::memory::Atomics;
use crate::table::slot_set::SlotSet;

/// A share is counted in this many parts.
const SHARE_PARTS: u32 = 1 << 20;
const SHARE_BITS: u32 = SHARE_PARTS.ilog2() + 1;

/// Written only by the owner of its slot.
#[derive(Default)]
struct DigestCell([AtomicU64; 2]);

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for DigestCell {}

impl DigestCell {
    fn set(&self, digest: Digest) {
        // Release: a reader who sees the new digest then fails to swap the old generation.
        self.0[0].store(digest.0 as u64, Release);
        self.0[1].store((digest.0 >> 64) as u64, Release);
    }

    /// It belongs to an entry if it is read between loading that entry and swapping it.
    fn get(&self) -> Digest {
        let [low, high] = self.0.each_ref().map(|half| u128::from(half.load(Acquire)));
        Digest(high << 64 | low)
    }
}

/// What only some keys need. Its pages take no memory until one of those keys touches them.
#[derive(Default)]
struct Extras {
    /// The millisecond at which the key's share ends, above its parts. Zero for no share.
    share: AtomicU64,
    /// Refusals in an outage, while the key has no share.
    refusals: AtomicU32,
    /// For a bucket with a rate of its own. The slot has room only for the limit.
    burst: AtomicU32,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Extras {}

/// What a table must keep for a store that a sync thread serves.
#[derive(Clone)]
pub(crate) struct Remote {
    pub signals: Arc<Signals>,
    pub leases: bool,
    /// Where the table is, if it is a host's and not this process's alone.
    pub region: Option<Arc<Region>>,
}

pub(super) struct Feed {
    pub signals: Arc<Signals>,
    /// Slots with unsent cost.
    pub changed: SlotSet,
    /// Slots whose cost should be sent early.
    pub urgent: SlotSet,
    pub refused: SlotSet,
    pub arrived: SlotSet,
    digests: Column<DigestCell>,
    extras: Column<Extras>,
    /// Unsent cost lost with evicted keys.
    pub dropped: Placed<AtomicU64>,
    /// States by alias, for keys that others reported and this node may yet be asked about. A
    /// digest does not give the fingerprint, so they cannot go in the main table.
    pub remote_usage: Table,
    /// For each slot of `remote_usage`, the key's digest and the quota that judged it.
    remote_digests: Column<DigestCell>,
    remote_quotas: Column<AtomicU64>,
    aliases: Hasher,
    /// In `leased` mode.
    pub credits: Option<Credits>,
    /// For a host's table.
    pub journal: Option<Journal>,
}

impl Feed {
    /// `None` if the region has no room.
    pub(super) fn new(
        Remote { signals, leases, region }: Remote,
        remote_usage: Table,
        max_keys: usize,
        seed: u64,
    ) -> Option<Self> {
        let (slots, within) = (Table::most_slots(max_keys), region.as_ref());
        // Checks read these, so they are flat in private memory too.
        let flat = || {
            within.map_or_else(|| Some(SlotSet::flat(slots)), |_| SlotSet::within(within, slots))
        };
        Some(Self {
            signals,
            changed: flat()?,
            urgent: SlotSet::within(within, slots)?,
            refused: flat()?,
            arrived: SlotSet::within(within, slots)?,
            digests: Column::within(within, slots)?,
            extras: Column::within(within, slots)?,
            dropped: Placed::within(within)?,
            remote_usage,
            remote_digests: Column::within(within, slots)?,
            remote_quotas: Column::within(within, slots)?,
            aliases: Hasher::new(seed),
            credits: leases.then(|| Credits::new(slots)),
            journal: if within.is_some() { Some(Journal::within(within)?) } else { None },
        })
    }

    /// Finds memory for this many slots, of either table.
    pub(super) fn reserve(&self, slots: usize) -> bool {
        [&self.changed, &self.urgent, &self.refused, &self.arrived]
            .iter()
            .all(|dirty| dirty.reserve(slots))
            && [&self.digests, &self.remote_digests].iter().all(|it| it.map(slots).is_ok())
            && self.remote_quotas.map(slots).is_ok()
            && self.extras.map(slots).is_ok()
            && self.credits.as_ref().is_none_or(|credits| credits.reserve(slots))
    }

    /// For the owner of a slot that is getting a new key.
    pub(super) fn prepare(&self, slot: usize, digest: Digest) {
        let Some(cell) = self.digests.get(slot) else { return };
        let is_reused = cell.get().0 != 0;
        cell.set(digest);
        if is_reused {
            self.clear_share(slot);
        }
        self.arrived.insert_always(slot);
    }

    #[inline]
    pub(super) fn digest(&self, slot: usize) -> Digest {
        self.digests.get(slot).map_or(Digest(0), DigestCell::get)
    }

    pub(super) fn set_remote_key(&self, slot: usize, digest: Digest, own: Option<Quota>) {
        if let Some((cell, quota)) = self.remote_digests.get(slot).zip(self.remote_quotas.get(slot))
        {
            cell.set(digest);
            quota.store(own.unwrap_or(Quota::NONE).0, Relaxed);
        }
    }

    pub(super) fn remote_key(&self, slot: usize) -> Option<(Digest, Option<Quota>)> {
        let quota = Quota(self.remote_quotas.get(slot)?.load(Relaxed));
        Some((self.remote_digests.get(slot)?.get(), Some(quota).filter(|it| *it != Quota::NONE)))
    }

    /// A keyed hash of a digest, since clients can choose their digests' bits.
    pub(super) fn alias(&self, digest: Digest) -> u64 {
        self.aliases.fingerprint(&digest.0.to_le_bytes())
    }

    /// The key's share during an outage, and the reading of the table's clock at which that ends.
    pub(super) fn share(&self, slot: usize) -> Option<(Share, Micros)> {
        let word = self.extras.get(slot)?.share.load(Relaxed);
        let part = (word as u32 % (1 << SHARE_BITS)).min(SHARE_PARTS);
        let ends = (word >> SHARE_BITS) * MILLISECOND;
        (part > 0).then_some((Share { part, whole: SHARE_PARTS }, ends))
    }

    pub(super) fn set_share(&self, slot: usize, part: f32, ends: Micros) {
        let parts = ((part * SHARE_PARTS as f32) as u32).clamp(1, SHARE_PARTS);
        if let Some(extras) = self.extras.get(slot) {
            let word = ends.div_ceil(MILLISECOND) << SHARE_BITS | u64::from(parts);
            extras.share.store(word, Relaxed);
        }
    }

    pub(super) fn clear_share(&self, slot: usize) {
        // Read first: a write would give the page memory.
        if let Some(extras) = self.extras.get(slot).filter(|it| it.share.load(Relaxed) != 0) {
            extras.share.store(0, Relaxed);
        }
    }

    /// Counts a refusal in an outage. False if the key has a share, and so needs no counting.
    pub(super) fn count_refusal(&self, slot: usize) -> bool {
        let unshared = self.extras.get(slot).filter(|it| it.share.load(Relaxed) == 0);
        let Some(extras) = unshared else { return false };
        extras.refusals.fetch_add(1, Relaxed);
        true
    }

    pub(super) fn take_refusals(&self, slot: usize) -> u32 {
        let counted = self.extras.get(slot).filter(|it| it.refusals.load(Relaxed) != 0);
        counted.map_or(0, |extras| extras.refusals.swap(0, Relaxed))
    }

    pub(super) fn burst(&self, slot: usize) -> Option<u32> {
        self.extras.get(slot).map(|extras| extras.burst.load(Relaxed))
    }

    pub(super) fn set_burst(&self, slot: usize, burst: u32) {
        if let Some(extras) = self.extras.get(slot) {
            extras.burst.store(burst, Relaxed);
        }
    }

    pub(super) fn set_urgent(&self, slot: usize) {
        self.signals.notify.wake(self.urgent.insert(slot));
    }
}
