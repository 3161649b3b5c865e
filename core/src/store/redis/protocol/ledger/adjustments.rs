//! The refunds, resets and restores that the store has not confirmed, by key. A report from before
//! one of them would undo it on this node.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::limit::period::Span;
use crate::limit::state::Usage;
use crate::store::redis::protocol::messages::{BatchEntry, Change};

#[derive(Debug, Default)]
struct KeyAdjustments {
    /// The numbers of those that are not confirmed. The store confirms them in order.
    numbers: Range<u64>,
    /// All but the oldest `others` adjustments are refunds in `window`, which add up to `refunded`.
    others: u64,
    window: Range<Micros>,
    refunded: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Adjustments {
    by_key: BTreeMap<Digest, KeyAdjustments>,
    made: u64,
    /// By tag, how many adjustments have landed: this node's, and those that it heard of.
    landed: BTreeMap<usize, u64>,
}

impl Adjustments {
    /// `span` is the entry's window.
    pub(crate) fn add(&mut self, entry: &BatchEntry, span: Span) {
        let fresh = KeyAdjustments { numbers: self.made..self.made, ..KeyAdjustments::default() };
        let (key, window) =
            (self.by_key.entry(entry.digest).or_insert(fresh), span.start..span.end);
        let count = key.numbers.end - key.numbers.start;
        match entry.change {
            Change::Refund(cost) if key.window == window => key.refunded += cost,
            Change::Refund(cost) => (key.others, key.refunded) = (count, cost),
            _ => (key.others, key.refunded) = (count + 1, 0),
        }
        (key.numbers.end, key.window) = (key.numbers.end + 1, window);
        self.made += 1;
    }

    /// The store has answered the key's oldest adjustment, or that was dropped. On a host it can be
    /// a later one, which another leader has sent.
    pub(crate) fn settle(&mut self, entry: &BatchEntry) {
        self.note_landed(entry.digest);
        let Some(mut key) = self.by_key.remove(&entry.digest) else { return };
        key.numbers.start += 1;
        match entry.change {
            Change::Refund(cost) if key.others == 0 => {
                key.refunded = key.refunded.saturating_sub(cost)
            }
            _ => key.others = key.others.saturating_sub(1),
        }
        if !key.numbers.is_empty() {
            self.by_key.insert(entry.digest, key);
        }
    }

    pub(crate) fn note_landed(&mut self, digest: Digest) {
        *self.landed.entry(digest.tag()).or_default() += 1;
    }

    /// Read this before an ask, and pass it to [`Self::may_have_crossed`].
    pub(crate) fn version(&self, digest: Digest) -> u64 {
        self.landed.get(&digest.tag()).copied().unwrap_or(0)
    }

    /// Whether the answer to an ask may be from before an adjustment that this node knows of.
    pub(crate) fn may_have_crossed(&self, digest: Digest, version: u64) -> bool {
        self.has_any(digest) || self.version(digest) != version
    }

    /// What a report will be once the key's adjustments have landed, if that can be told. A busy
    /// key always has some refund on its way, so its reports cannot all be set aside.
    pub(crate) fn after(&self, digest: Digest, usage: Usage, is_bucket: bool) -> Option<Usage> {
        let Some(key) = self.by_key.get(&digest) else { return Some(usage) };
        let count = usage.count.saturating_sub(key.refunded);
        let extra = if count == 0 && is_bucket { 0 } else { usage.extra };
        (key.others == 0 && key.window.contains(&usage.at)).then_some(Usage {
            count,
            extra,
            ..usage
        })
    }

    /// A number that follows every adjustment of this key so far, or zero if it has none.
    /// [`Self::has_reached`] tells when the store has confirmed them all.
    pub(crate) fn barrier(&self, digest: Digest) -> u64 {
        self.by_key.get(&digest).map_or(0, |key| key.numbers.end)
    }

    pub(crate) fn has_reached(&self, digest: Digest, barrier: u64) -> bool {
        self.by_key.get(&digest).is_none_or(|key| key.numbers.start >= barrier)
    }

    pub(crate) fn has_any(&self, digest: Digest) -> bool {
        self.by_key.contains_key(&digest)
    }
}

#[cfg(all(test, not(tidegate_loom)))]
mod tests {
    use super::*;

    #[test]
    fn they_can_be_settled_out_of_order() {
        let entry = |change| BatchEntry { digest: Digest(1), at: 0, own: None, change };
        let (mut adjustments, changes) =
            (Adjustments::default(), [Change::Reset, Change::Refund(1)]);
        for change in changes {
            adjustments.add(&entry(change), Span { number: 0, start: 0, end: 1 });
        }
        changes.into_iter().rev().for_each(|change| adjustments.settle(&entry(change)));
        assert!(!adjustments.has_any(Digest(1)));
    }
}
