//! What a rate table keeps only for a remote store: which keys changed, and what stands for each.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::credit::Credits;
use super::signals::Signals;
use crate::base::atomic::{AtomicU32, AtomicU64};
use crate::base::digest::Digest;
use crate::base::fingerprint::Hasher;
use crate::limit::state::Share;
use crate::table::column::Column;
use crate::table::map::Table;
use crate::table::marks::Marks;
use crate::table::memory::Atomics;

/// A share is counted in this many parts.
pub(super) const SHARE_PARTS: u32 = 1 << 20;

#[derive(Default)]
struct Note {
    /// Written only by the slot's owner.
    digest: [AtomicU64; 2],
    /// The key's share during an outage; zero for none.
    share: AtomicU32,
    /// For a bucket with a rate of its own. The slot has room only for the limit.
    burst: AtomicU32,
}

// SAFETY: every field is an atomic integer.
unsafe impl Atomics for Note {}

pub(super) struct Feed {
    pub signals: Arc<Signals>,
    /// Slots with unsent cost.
    pub changed: Marks,
    /// Those that should not wait for the next interval.
    pub urgent: Marks,
    pub refused: Marks,
    pub arrived: Marks,
    notes: Column<Note>,
    /// Unsent cost lost with evicted keys.
    pub dropped: std::sync::atomic::AtomicU64,
    /// States by alias, for keys that others reported and this node may yet be asked about. A
    /// digest does not give the fingerprint, so they cannot go in the main table.
    pub remote_usage: Table,
    aliases: Hasher,
    /// In `leased` mode.
    pub credits: Option<Credits>,
}

impl Feed {
    pub(super) fn new(signals: Arc<Signals>, remote_usage: Table, seed: u64, leases: bool) -> Self {
        let slots = Table::most_slots(remote_usage.max_keys());
        Self {
            signals,
            changed: Marks::flat(slots),
            urgent: Marks::default(),
            refused: Marks::flat(slots),
            arrived: Marks::default(),
            notes: Column::default(),
            dropped: 0.into(),
            remote_usage,
            aliases: Hasher::new(seed),
            credits: leases.then(|| Credits::new(slots)),
        }
    }

    /// Finds memory for this many slots.
    pub(super) fn reserve(&self, slots: usize) -> bool {
        [&self.changed, &self.urgent, &self.refused, &self.arrived]
            .iter()
            .all(|marks| marks.reserve(slots))
            && self.notes.map(slots).is_ok()
            && self.credits.as_ref().is_none_or(|credits| credits.reserve(slots))
    }

    /// For the owner of a slot that is getting a new key.
    pub(super) fn prepare(&self, slot: usize, digest: Digest) {
        let Some(note) = self.notes.get(slot) else { return };
        // Release: a reader who sees the new digest then fails to swap the old generation.
        note.digest[0].store(digest.0 as u64, Release);
        note.digest[1].store((digest.0 >> 64) as u64, Release);
        note.share.store(0, Relaxed);
        self.arrived.mark_always(slot);
    }

    /// It belongs to an entry if it is read between loading that entry and swapping it.
    pub(super) fn digest(&self, slot: usize) -> Digest {
        let half = |half: usize| self.notes.get(slot).map_or(0, |it| it.digest[half].load(Acquire));
        Digest(u128::from(half(1)) << 64 | u128::from(half(0)))
    }

    /// A keyed hash of a digest, since clients can choose their digests' bits.
    pub(super) fn alias(&self, digest: Digest) -> u64 {
        self.aliases.fingerprint(&digest.0.to_le_bytes())
    }

    pub(super) fn share(&self, slot: usize) -> Option<Share> {
        let part = self.notes.get(slot)?.share.load(Relaxed);
        (part > 0).then_some(Share { part, whole: SHARE_PARTS })
    }

    pub(super) fn set_share(&self, slot: usize, part: u32) {
        self.notes.get(slot).inspect(|note| note.share.store(part, Relaxed));
    }

    pub(super) fn burst(&self, slot: usize) -> Option<u32> {
        self.notes.get(slot).map(|note| note.burst.load(Relaxed))
    }

    pub(super) fn set_burst(&self, slot: usize, burst: u32) {
        self.notes.get(slot).inspect(|note| note.burst.store(burst, Relaxed));
    }

    pub(super) fn hurry(&self, slot: usize) {
        self.signals.notify.wake(self.urgent.mark(slot));
    }
}
