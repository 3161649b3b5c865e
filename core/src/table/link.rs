//! The word that points along a chain.

use super::GENERATION_BITS;

const GENERATION_SHIFT: u32 = 32;
const SHORTCUT: u64 = 1 << (GENERATION_SHIFT + GENERATION_BITS);
const SEALED: u64 = SHORTCUT << 1;
const TARGET: u64 = SEALED - 1;
const VERSION_STEP: u64 = SEALED << 1;

/// From the top: version (19 bits), sealed, shortcut, the target's generation, the target's index
/// plus one. Zero or a shortcut ends a chain. Every write raises the version, so a swap fails
/// after any change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Link(pub(super) u64);

impl Link {
    pub(super) fn to(index: usize, generation: u32) -> Self {
        Self(u64::from(generation) << GENERATION_SHIFT | (index as u64 + 1))
    }

    /// Out of range at the end of a chain, so one bounds check tests for both.
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        (self.0 as u32).wrapping_sub(1) as usize
    }

    #[inline(always)]
    pub(super) fn generation(self) -> u32 {
        ((self.0 & (SHORTCUT - 1)) >> GENERATION_SHIFT) as u32
    }

    /// The same target, as a key of another chain.
    pub(super) fn shortcut(self) -> Self {
        Self(self.0 | SHORTCUT)
    }

    pub(super) fn is_shortcut(self) -> bool {
        self.0 & SHORTCUT != 0
    }

    /// Nothing may be linked in behind a sealed head or slot.
    pub(super) fn is_sealed(self) -> bool {
        self.0 & SEALED != 0
    }

    pub(super) fn sealed(self) -> Self {
        Self(self.0.wrapping_add(VERSION_STEP) | SEALED)
    }

    pub(super) fn unsealed(self) -> Self {
        Self(self.0 & !SEALED)
    }

    /// The next version of this link, pointing where `other` does.
    pub(super) fn pointed_as(self, other: Self) -> Self {
        Self(self.0.wrapping_add(VERSION_STEP) & !TARGET | other.0 & TARGET)
    }
}
