//! A set of slots that any thread adds to and one thread empties.
//!
//! A bit for each slot, and a summary bit for each word of those, so that emptying it costs little
//! more than the slots marked.
//!
//! `mark` only reads when the bits are set, which is safe if the marker has just swapped the
//! slot's state and the collector swaps that state after clearing the mark. Whichever swap is
//! second acquires the first: either the collector sees the new state, or the marker sees the
//! cleared bit. The same argument holds between a word and its summary bit. Each marker tests
//! both levels, so one that stops between them hides nothing from the others.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use super::Zeroed;
use crate::Error;
use crate::primitives::AtomicU64;

pub(crate) struct Marks {
    words: Zeroed<AtomicU64>,
    summary: Zeroed<AtomicU64>,
}

/// Returns whether the bit was clear.
#[inline(always)]
fn set(words: &[AtomicU64], bit: usize) -> bool {
    let (word, mask) = (&words[bit / 64], 1 << (bit % 64));
    let was_clear = word.load(Acquire) & mask == 0;
    if was_clear {
        word.fetch_or(mask, AcqRel);
    }
    was_clear
}

fn bits(mut word: u64, number: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize)?;
        word &= word - 1;
        Some(number * 64 + lowest)
    })
}

impl Marks {
    pub(crate) fn new(slots: usize) -> Result<Self, Error> {
        let words = slots.div_ceil(64);
        Ok(Self { words: Zeroed::new(words)?, summary: Zeroed::new(words.div_ceil(64))? })
    }

    /// Returns whether this call had to write.
    #[inline(always)]
    pub(crate) fn mark(&self, slot: usize) -> bool {
        set(&self.words, slot) | set(&self.summary, slot / 64)
    }

    /// Unmarks and visits the marked slots.
    pub(crate) fn drain(&self, mut visit: impl FnMut(usize)) {
        for (number, summary) in self.summary.iter().enumerate() {
            if summary.load(Relaxed) != 0 {
                for word in bits(summary.swap(0, AcqRel), number) {
                    bits(self.words[word].swap(0, AcqRel), word).for_each(&mut visit);
                }
            }
        }
    }
}
