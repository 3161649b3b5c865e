//! A small set of hashes that forgets: a new one can push another out.

use std::sync::atomic::Ordering::Relaxed;

use crate::base::atomic::AtomicU64;
use crate::table::column::Column;

/// It takes no memory until it is used.
#[derive(Default)]
pub(crate) struct Recent(Column<AtomicU64>);

impl Recent {
    const CELLS: usize = 1 << 14;

    pub(crate) fn insert(&self, hash: u64) {
        if let Some(cell) =
            self.0.map(Self::CELLS).ok().and(self.0.get(hash as usize % Self::CELLS))
        {
            cell.store(hash, Relaxed);
        }
    }

    pub(crate) fn contains(&self, hash: u64) -> bool {
        self.0.get(hash as usize % Self::CELLS).is_some_and(|cell| cell.load(Relaxed) == hash)
    }
}
