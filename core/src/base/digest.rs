//! The digests that stand for keys in a store.

use sha2::{Digest as _, Sha256};

/// Keys are spread over this many groups, each of which lives on one primary of a Cluster.
pub(crate) const TAGS: usize = 64;

/// The first 128 bits of a key's SHA-256: the same on every machine, and not the key's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Digest(pub(crate) u128);

impl Digest {
    pub(crate) fn of(key: &[u8]) -> Self {
        let mut first_half = [0; 16];
        first_half.copy_from_slice(&Sha256::digest(key)[..16]);
        Self(u128::from_be_bytes(first_half))
    }

    /// The first 12 hex digits, by which an operator names a key.
    pub(crate) fn short(self) -> String {
        format!("{:012x}", self.0 >> 80)
    }

    pub(crate) fn tag(self) -> usize {
        self.0 as usize % TAGS
    }
}
