//! The [key prefixes](crate::base::key_prefix) that a limiter counts under, by which any process
//! can find all of a client's counts.
//!
//! They are kept among the controls, which already reach every node and every `Admin`. They use no
//! head entry and stay out of the summary, so a check pays nothing for them. Each entry has an end
//! and a value:
//!
//! | subject | part | value |
//! |---|---|---|
//! | `LIST` | `LENGTH` | how many places have been used |
//! | `LIST` | `ITEMS` + place | a prefix's hash |
//! | a prefix's | `LENGTH` | its length, written last |
//! | a prefix's | `ITEMS` + n | eight bytes of its text |
//!
//! An end only ever moves later, and writers of one prefix write the same values.

use std::collections::BTreeSet;

use super::controls::{Controls, pack_part, unpack_part};
use crate::base::clock::Micros;
use crate::base::digest::Digest;
use crate::limit::control::{Control, prefix_subject};

const MAX_PREFIXES: u64 = 2000;
const MAX_PREFIX_BYTES: u64 = 300;

const LIST: Digest = Digest(1);
const LENGTH: u64 = 1;
const ITEMS: u64 = 2;

impl Controls {
    /// Until when a prefix is listed. That is in the past if it is not.
    #[inline]
    pub(crate) fn prefix_listed_until(&self, prefix: &[u8]) -> Micros {
        self.part(prefix_subject(prefix), LENGTH).0
    }

    /// A control for each prefix that is listed.
    pub(crate) fn prefixes(&self) -> Vec<Control> {
        let now = self.side().clock.now();
        let places = self.part(LIST, LENGTH).1.min(MAX_PREFIXES);
        let hashes: BTreeSet<_> = (0..places).map(|it| self.part(LIST, ITEMS + it).1).collect();
        let read = |hash: u64| {
            let subject = Digest(u128::from(hash) << 64);
            let (ends, length) = self.part(subject, LENGTH);
            let words = 0..length.min(MAX_PREFIX_BYTES).div_ceil(8);
            let text = words.flat_map(|word| self.part(subject, ITEMS + word).1.to_le_bytes());
            let control = Control::prefix(text.take(length as usize).collect(), ends);
            (ends > now && control.subject == subject).then_some(control)
        };
        hashes.into_iter().filter_map(read).collect()
    }

    pub(super) fn list_prefix(&self, prefix: &[u8], ends: Micros) -> Result<(), String> {
        if prefix.len() as u64 > MAX_PREFIX_BYTES {
            return Err("its name is too long".into());
        }
        let (subject, now) = (prefix_subject(prefix), self.side().clock.now());
        let hash = (subject.0 >> 64) as u64;
        let is_free = |(until, holder): (Micros, u64)| holder == hash || until <= now;
        let claim = |place: &u64| {
            let take = |state| match unpack_part(state) {
                found if is_free(found) => pack_part(found.0.max(ends), hash),
                _ => state,
            };
            let former = self.side().update(LIST, ITEMS + place, self, take);
            former.is_some_and(|(_, state)| is_free(unpack_part(state)))
        };
        let mut free = (0..MAX_PREFIXES).filter(|place| is_free(self.part(LIST, ITEMS + place)));
        let place = free.find(claim).ok_or("the limiter has too many routes")?;
        self.raise(LIST, LENGTH, ends, place + 1)?;
        for (word, bytes) in (ITEMS..).zip(prefix.chunks(8)) {
            let value = bytes.iter().rfold(0, |value, byte| value << 8 | u64::from(*byte));
            self.raise(subject, word, ends, value)?;
        }
        self.raise(subject, LENGTH, ends, prefix.len() as u64)
    }

    #[inline]
    fn part(&self, subject: Digest, part: u64) -> (Micros, u64) {
        unpack_part(self.side().get(subject, part))
    }

    /// Makes an entry's end and value at least these.
    fn raise(&self, subject: Digest, part: u64, ends: Micros, value: u64) -> Result<(), String> {
        let raised = self.side().update(subject, part, self, |state| {
            let (former_ends, former_value) = unpack_part(state);
            pack_part(former_ends.max(ends), former_value.max(value))
        });
        raised.map(drop).ok_or_else(|| "there is no room for another control".into())
    }
}
