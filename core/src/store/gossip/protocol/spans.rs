//! Sets of versions, as a few runs.

use serde::{Deserialize, Serialize};

/// The versions above `after`, up to and including `through`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct VersionRange {
    pub after: u64,
    pub through: u64,
}

/// Ranges in order, with a gap between each and the next.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct VersionSet(Vec<VersionRange>);

impl VersionSet {
    const MOST: usize = 16;

    pub fn is_well_formed(&self) -> bool {
        self.0.len() <= Self::MOST
            && self.0.iter().all(|span| span.after < span.through)
            && self.0.windows(2).all(|pair| pair[0].through < pair[1].after)
    }

    /// The last version with no gap before it.
    pub fn last_contiguous(&self) -> u64 {
        self.0.first().filter(|span| span.after == 0).map_or(0, |span| span.through)
    }

    /// Returns whether the set grew. Past [`Self::MOST`] ranges the shortest is forgotten, which
    /// only means that it is fetched again.
    pub fn add(&mut self, mut new: VersionRange) -> bool {
        if new.after >= new.through {
            return false;
        }
        let before = self.len();
        let start = self.0.partition_point(|span| span.through < new.after);
        let end = self.0.partition_point(|span| span.after <= new.through);
        for touched in self.0.drain(start..end) {
            new.after = new.after.min(touched.after);
            new.through = new.through.max(touched.through);
        }
        self.0.insert(start, new);
        if self.0.len() > Self::MOST {
            let shortest =
                (1..self.0.len()).min_by_key(|&at| self.0[at].through - self.0[at].after);
            self.0.remove(shortest.unwrap_or(1));
        }
        self.len() > before
    }

    fn len(&self) -> u64 {
        self.0.iter().map(|span| span.through - span.after).sum()
    }

    pub fn without(&self, other: &Self) -> Vec<VersionRange> {
        let mut left = Vec::new();
        for &VersionRange { mut after, through } in &self.0 {
            for held in other.0.iter().filter(|held| held.after < through) {
                if held.after > after {
                    left.push(VersionRange { after, through: held.after });
                }
                after = after.max(held.through);
            }
            if after < through {
                left.push(VersionRange { after, through });
            }
        }
        left
    }
}
