//! What the node remembers about each key of one table, by slot. The counts stay in the table, so
//! all of this can be rebuilt from there.

use std::ops::{Index, IndexMut};

use crate::base::clock::{MILLISECOND, Micros};
use crate::limit::quota::Quota;
use crate::local::rate_table::RateTable;
use crate::store::redis::protocol::messages::{BatchEntry, Report};

/// The slot must be taken, and is in the backlog.
pub(super) const OWED: u8 = 1;
/// The slot is in the regular queue, where it stays even if an early send takes its cost first.
pub(super) const QUEUED: u8 = 1 << 1;
/// The slot is queued for an early send: as near its limit, or as urgent.
pub(super) const EARLY: [u8; 2] = [1 << 2, 1 << 3];
/// The key's counter must be read even if nothing is unsent, because of a notice or of a refusal.
pub(super) const REREAD: u8 = 1 << 4;
pub(super) const REFUSED: u8 = 1 << 5;
/// When the key became owed, its cost had last been taken under a second before.
pub(super) const HOT: u8 = 1 << 6;
/// The key's outage share has been applied to the cost from before the outage was noticed.
pub(super) const REWEIGHED: u8 = 1 << 7;

#[derive(Clone, Copy, Default)]
pub(super) struct KeyState {
    /// In milliseconds, which wrap. While the key is owed or waiting, none of its unsent cost is
    /// older than this. Otherwise it is when the key was last taken.
    at: u32,
    /// The unsent cost when the key was last looked at, in 48 bits.
    seen: [u16; 3],
    /// A hash of the rate under which the store was last told of the key.
    told: u8,
    flags: u8,
    pub served: Served,
}

fn hash_of(own: Option<Quota>) -> u8 {
    own.map_or(0, |quota| (quota.0 % 251) as u8 + 1)
}

impl KeyState {
    pub(super) fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// Returns whether the flag is new.
    pub(super) fn set(&mut self, flag: u8) -> bool {
        let was_set = self.has(flag);
        self.flags |= flag;
        !was_set
    }

    /// Returns whether any of the flags was set.
    pub(super) fn clear(&mut self, flags: u8) -> bool {
        let was_set = self.has(flags);
        self.flags &= !flags;
        was_set
    }

    pub(super) fn stamp(&mut self, time: Micros) {
        self.at = (time / MILLISECOND) as u32;
    }

    /// The time since the stamp.
    pub(super) fn age(&self, now: Micros) -> Micros {
        let milliseconds = ((now / MILLISECOND) as u32).wrapping_sub(self.at);
        u64::from(milliseconds) * MILLISECOND + now % MILLISECOND
    }

    pub(super) fn seen(&self) -> u64 {
        self.seen.iter().rfold(0, |sum, part| sum << 16 | u64::from(*part))
    }

    pub(super) fn note_told(&mut self, own: Option<Quota>) {
        self.told = hash_of(own);
    }

    pub(super) fn was_told(&self, own: Option<Quota>) -> bool {
        self.told == hash_of(own)
    }
}

#[derive(Default)]
pub(super) struct Keys {
    by_slot: Vec<KeyState>,
    /// The sum of [`KeyState::seen`].
    seen: u64,
    /// A bit for each slot whose cost was left to wait, until it is taken or lapses.
    waiting: Vec<u64>,
    waiting_count: usize,
}

impl Index<usize> for Keys {
    type Output = KeyState;

    fn index(&self, slot: usize) -> &KeyState {
        const UNSEEN: KeyState =
            KeyState { at: 0, seen: [0; 3], told: 0, flags: 0, served: Served::NONE };
        self.by_slot.get(slot).unwrap_or(&UNSEEN)
    }
}

impl IndexMut<usize> for Keys {
    fn index_mut(&mut self, slot: usize) -> &mut KeyState {
        if self.by_slot.len() <= slot {
            self.by_slot.resize(slot + 1, KeyState::default());
        }
        &mut self.by_slot[slot]
    }
}

impl Keys {
    /// Notes a slot's unsent cost, and returns what was noted before.
    pub(super) fn see(&mut self, slot: usize, unsent: u64) -> u64 {
        let before = self[slot].seen();
        self[slot].seen = [0, 16, 32].map(|shift| (unsent >> shift) as u16);
        self.seen = self.seen.wrapping_sub(before).wrapping_add(unsent);
        before
    }

    pub(super) fn seen(&self) -> u64 {
        self.seen
    }

    pub(super) fn is_waiting(&self, slot: usize) -> bool {
        self.waiting.get(slot / 64).is_some_and(|word| word >> (slot % 64) & 1 == 1)
    }

    /// Returns whether it was waiting.
    pub(super) fn set_waiting(&mut self, slot: usize, waits: bool) -> bool {
        let was_waiting = self.is_waiting(slot);
        if waits != was_waiting {
            self.waiting.resize(self.waiting.len().max(slot / 64 + 1), 0);
            self.waiting[slot / 64] ^= 1 << (slot % 64);
            self.waiting_count = self.waiting_count + usize::from(waits) - usize::from(was_waiting);
        }
        was_waiting
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.waiting_count > 0
    }

    /// The bits of [`Self::is_waiting`], 64 slots to a word.
    pub(super) fn waiting_words(&self) -> &[u64] {
        &self.waiting
    }
}

/// The part of a key's traffic that this node serves, which is its share in an outage.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Served {
    /// The cost that the fleet has admitted, fading over about a window.
    fleet: f32,
    /// The low bits of the counter's total at the last report.
    total: u32,
    /// This node's part of `fleet`, out of [`u16::MAX`].
    part: u16,
    /// In sixteenths of the window.
    at: u16,
}

impl Served {
    const NONE: Self = Self { fleet: 0.0, total: 0, part: 0, at: 0 };

    pub(super) fn add(&mut self, table: &RateTable, entry: &BatchEntry, report: &Report) {
        let (cost, span) = (entry.change.cost() as f32, table.span(entry.own, report.usage.at));
        let passed =
            report.usage.at.saturating_sub(span.start) * 16 / (span.end - span.start).max(1);
        let at = span.number.wrapping_mul(16).wrapping_add(passed) as u16;
        let elapsed = if self.fleet > 0.0 { at.wrapping_sub(self.at) as i16 } else { 0 };
        // A report may be of the window before. Any older, and the store's clock has stepped back.
        if elapsed < -32 {
            *self = Self::NONE;
            return self.add(table, entry, report);
        } else if elapsed < 0 {
            return;
        }
        let same_counter = self.fleet > 0.0 && (table.is_bucket() || at / 16 == self.at / 16);
        let growth = match (report.total as u32).wrapping_sub(self.total) as i32 {
            growth @ 0.. if same_counter => growth as f32,
            _ if same_counter && !table.is_bucket() => 0.0,
            _ => report.usage.count as f32,
        };
        let kept = match elapsed {
            0 => self.fleet,
            _ => self.fleet * (-f32::from(elapsed) / 16.0).exp(),
        };
        let (own, fleet) = (kept * self.part().unwrap_or(0.0) + cost, kept + growth.max(cost));
        let part = (own / fleet * f32::from(u16::MAX) + 0.5) as u16;
        *self = Self { fleet, total: report.total as u32, part, at };
    }

    pub(super) fn part(&self) -> Option<f32> {
        (self.fleet > 0.0).then(|| f32::from(self.part) / f32::from(u16::MAX))
    }
}
