//! Which keys are known to have no control, so that their checks need not look one up.
//!
//! A control names its key by a digest, by a network or as a route's client, and another process
//! may impose it. So its writer cannot find the key's slot, to flag that. Each slot has a stamp
//! instead, made of its key and the version of the controls that had nothing for it. Any new
//! control changes the version, and each key then looks once more.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::atomic::AtomicU32;
use crate::table::column::Column;

/// A stamp for each slot. It takes no memory until a limiter has controls.
pub(crate) struct Uncontrolled(Column<AtomicU32>);

#[inline]
fn stamp(fingerprint: u64, version: u32) -> u32 {
    fingerprint as u32 ^ version
}

impl Uncontrolled {
    pub(crate) fn new(slots: usize) -> Self {
        Self(Column::flat(slots))
    }

    #[inline]
    pub(crate) fn has(&self, slot: usize, fingerprint: u64, version: u32) -> bool {
        self.0.get(slot).is_some_and(|cell| cell.load(Relaxed) == stamp(fingerprint, version))
    }

    /// `version` must be from before the controls were looked up.
    pub(crate) fn add(&self, slot: usize, fingerprint: u64, version: u32) {
        let map = || self.0.map((slot + 1).next_multiple_of(1024)).ok().and(self.0.get(slot));
        if let Some(cell) = self.0.get(slot).or_else(map) {
            cell.store(stamp(fingerprint, version), Relaxed);
        }
    }
}
