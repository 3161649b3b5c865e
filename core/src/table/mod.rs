//! A lock-free map from keyed fingerprints to 128-bit states. It knows nothing of rates.
//!
//! Slots are handed out in order and never move, so a slot's number names its key for as long as
//! the key lives. They lie in one run of addresses, so a number leads to its slot by a shift and an
//! addition. An open-addressed index leads from a fingerprint to its slot. An index entry is
//! only a pointer to look at: the slot's own word and fingerprint say what it holds, so a stale or
//! repeated entry is harmless.
//!
//! # States of a slot
//! - *Owned*: one thread has it, fresh or evicted, and only that thread writes the fingerprint.
//! - *Pending*: its owner is putting it in the index. Anyone may send it back to owned.
//! - *Live*: it holds a key. Anyone may swap its state, or evict it by swapping in the next
//!   generation.
//! - *Spare*: an insert lost its race and left it for the next.
//!
//! # Races
//! - *A check against slot reuse.* A reader loads the word, then the fingerprint, and then swaps
//!   the word or loads it again. The fingerprint changes only after the generation does, so the two
//!   belong together. To defeat that, a thread must stop while its one slot is reused a multiple of
//!   64 times and comes to the same state.
//! - *Two inserts of one key.* Each makes its slot pending, adds it to the index, and only then
//!   searches, so at least one sees the other. The swap that adds it is search enough if it finds
//!   no entry with the key's tag, and none that went on to another group. An insert yields to a
//!   live rival and cancels a pending one.
//! - *Growth.* Inserts fill an index of twice the size, a few slots each, while the old one stays
//!   complete and in use. An insert reads the growth word after its slot is pending, and a filler
//!   reads slots after the growth word, so one of them adds the slot to the new index. Progress is
//!   recorded after the work, so a filler that stops holds nobody up.
//!
//! A thread or process that dies at any instruction loses at most the one slot that it owns.

#[cfg(not(tidegate_loom))]
mod audit;
pub(crate) mod column;
pub(crate) mod eviction;
mod growth;
mod header;
mod index;
mod insert;
pub(crate) mod map;
pub(crate) mod memory;
mod pinned;
mod run;
pub(crate) mod slot;
pub(crate) mod slot_set;
