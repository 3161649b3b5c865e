//! The names of Redis keys, and the text of a limiter's registration. `docs/internals/format.md`
//! describes both.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::base::clock::{MILLISECOND, Micros};
use crate::base::digest::{Digest, TAGS};
use crate::limit::options::Algorithm;
use crate::limit::period::{Period, Zone};
use crate::limit::rate::Rate;
use crate::store::redis::client::{Args, hash_slot};
use crate::store::redis::protocol::{CounterSpec, RateListing};

const PREFIX: &str = "tidegate:1:";

/// Chosen so that each falls in its own 64th of a Cluster's slots.
const TAG_TEXTS: [u16; TAGS] = [
    14, 100, 117, 342, 29, 21, 7, 122, 69, 61, 76, 162, 54, 140, 157, 43, 15, 101, 116, 343, 28,
    20, 6, 123, 68, 60, 77, 163, 55, 141, 156, 42, 12, 106, 111, 119, 133, 27, 1, 9, 173, 67, 70,
    78, 52, 146, 151, 45, 13, 107, 110, 118, 132, 26, 0, 8, 172, 66, 71, 79, 53, 147, 150, 44,
];

/// The tag of the keys that belong to no client.
pub(super) const CONTROL: usize = 0;

/// Escapes whatever separates the parts of a key, or has a meaning in a pattern or a hash tag.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const DRY_RUN: &str = "!dry";
/// Ends the name under which an `InFlight` is registered.
pub(super) const PERMITS: &str = "!permits";
/// By [`kind`].
const LETTERS: &[u8] = b"bfsm";

pub(super) fn slot(tag: usize) -> u16 {
    hash_slot(itoa::Buffer::new().format(TAG_TEXTS[tag]).as_bytes())
}

/// A key that belongs to no limiter. No name can start with `!`.
pub(super) fn shard_key(tag: usize, what: &str) -> String {
    format!("{PREFIX}{{{}}}:!{what}", TAG_TEXTS[tag])
}

pub(super) fn store_key(what: &str) -> String {
    shard_key(CONTROL, what)
}

pub(super) fn controls_key(limiter: &str) -> String {
    format!("{PREFIX}{{{}}}:{limiter}:controls", TAG_TEXTS[CONTROL])
}

/// The nodes' reports for `top` of this Unix minute.
pub(super) fn tallies_key(minute: u64) -> String {
    store_key(&format!("top:{minute}"))
}

/// Who holds a key's permits. The name is escaped.
pub(super) fn permits_key(name: &str, digest: Digest) -> String {
    format!("{PREFIX}{{{}}}:{name}:permits:{:032x}", TAG_TEXTS[digest.tag()], digest.0)
}

/// A limiter's name as keys have it.
pub(super) fn escape(name: &str, dry_run: bool) -> String {
    format!("{}{}", utf8_percent_encode(name, ESCAPED), if dry_run { DRY_RUN } else { "" })
}

/// The name, and whether it is a dry run's.
pub(super) fn unescape(escaped: &str) -> (String, bool) {
    let name = escaped.strip_suffix(DRY_RUN);
    (percent_decode_str(name.unwrap_or(escaped)).decode_utf8_lossy().into(), name.is_some())
}

/// Builds the names of one rate's Redis keys, in a buffer that each name overwrites.
pub(super) struct Names<'a> {
    limiter: &'a str,
    spec: &'a CounterSpec,
    key: Vec<u8>,
    /// The tag and the length of the counters' prefix, while `key` starts with one.
    prefix: Option<(usize, usize)>,
}

impl<'a> Names<'a> {
    pub(super) fn new(limiter: &'a str, spec: &'a CounterSpec) -> Self {
        Self { limiter, spec, key: Vec::with_capacity(128), prefix: None }
    }

    fn push(&mut self, parts: &[&str]) -> &[u8] {
        parts.iter().for_each(|part| self.key.extend_from_slice(part.as_bytes()));
        &self.key
    }

    fn begin(&mut self, tag: usize, role: &str) {
        self.key.clear();
        self.prefix = None;
        self.push(&[
            PREFIX,
            "{",
            itoa::Buffer::new().format(TAG_TEXTS[tag]),
            "}:",
            self.limiter,
            ":",
            role,
        ]);
    }

    /// `role` is empty for a counter.
    fn of_rate(&mut self, tag: usize, role: &str) -> &[u8] {
        let (spec, zone) = (self.spec, self.spec.period.zone().map(Zone::name));
        self.begin(tag, role);
        self.key.extend([LETTERS[kind(spec)], b':']);
        if !spec.is_month() {
            self.push(&[
                itoa::Buffer::new().format(spec.rate.window / MILLISECOND),
                zone.map_or("", |_| "@"),
            ]);
        }
        self.push(zone.as_slice())
    }

    fn of_key(&mut self, digest: Digest, role: &str) -> &[u8] {
        match self.prefix {
            Some((tag, length)) if tag == digest.tag() && role.is_empty() => {
                self.key.truncate(length);
            }
            _ => {
                self.of_rate(digest.tag(), role);
                self.key.push(b':');
                self.prefix = role.is_empty().then_some((digest.tag(), self.key.len()));
            }
        }
        let digits =
            |byte: u8| [byte >> 4, byte & 15].map(|it| b"0123456789abcdef"[usize::from(it)]);
        self.key.extend_from_slice(digest.0.to_be_bytes().map(digits).as_flattened());
        &self.key
    }

    /// A bucket and a month have one counter for all time, and so no number.
    fn of_window(&mut self, digest: Digest, role: &str, at: Micros, back: i64) -> &[u8] {
        self.of_key(digest, role);
        if self.spec.algorithm != Algorithm::TokenBucket && !self.spec.is_month() {
            let number = self.spec.period.span(at, 0).number as i64 - back;
            self.key.push(b':');
            self.push(&[itoa::Buffer::new().format(number)]);
        }
        &self.key
    }

    /// Adds a key's counter at this Unix time and, for a sliding window, the one before it.
    pub(super) fn push_counters(&mut self, keys: &mut Args, digest: Digest, at: Micros) {
        for back in 0..=i64::from(self.spec.algorithm == Algorithm::SlidingWindow) {
            keys.bytes(self.of_window(digest, "", at, back));
        }
    }

    /// Adds the record of the credit in a window's counter. A bucket keeps its own.
    pub(super) fn push_credit(&mut self, keys: &mut Args, digest: Digest, at: Micros) {
        if self.spec.algorithm != Algorithm::TokenBucket {
            keys.bytes(self.of_window(digest, "credit:", at, 0));
        }
    }

    /// The key that exists for a while after a reset, so that no node restores an older count.
    pub(super) fn reset_tombstone(&mut self, digest: Digest) -> &[u8] {
        self.of_key(digest, "reset-")
    }

    /// The note of the rate from `with_rate` that last judged a key.
    pub(super) fn rate_note(&mut self, digest: Digest) -> &[u8] {
        self.of_key(digest, "rate-")
    }

    /// The part of recent refunds that exceeded a key's counter.
    pub(super) fn unpaid(&mut self, digest: Digest) -> &[u8] {
        self.of_key(digest, "unpaid-")
    }

    /// The records of a tag's keys that are used up, or of the others that are near their limit.
    pub(super) fn page(&mut self, tag: usize, is_used_up: bool) -> &[u8] {
        self.of_rate(tag, if is_used_up { "full-" } else { "near-" })
    }

    pub(super) fn caller(&mut self, tag: usize, node: &str, number: u64) -> &[u8] {
        self.begin(tag, "caller:");
        self.push(&[node, "-", itoa::Buffer::new().format(number)])
    }
}

/// The number by which scripts know how to treat a counter.
pub(super) fn kind(spec: &CounterSpec) -> usize {
    match spec.algorithm {
        Algorithm::TokenBucket => 0,
        Algorithm::FixedWindow if spec.is_month() => 3,
        Algorithm::FixedWindow => 1,
        Algorithm::SlidingWindow => 2,
    }
}

/// For example `api token_bucket 60/minute; fixed_window 1000/day in Europe/Berlin`.
pub(super) fn describe(RateListing { name, spec }: &RateListing) -> String {
    let each = spec.iter().map(|CounterSpec { rate, algorithm, period }| match period.zone() {
        Some(zone) => format!("{algorithm} {rate} in {}", zone.name()),
        None => format!("{algorithm} {rate}"),
    });
    format!("{name} {}", each.collect::<Vec<_>>().join("; "))
}

pub(super) fn parse_listing(text: &str) -> Option<RateListing> {
    let parse = |part: &str| {
        let (part, zone) =
            part.split_once(" in ").map_or((part, None), |(it, zone)| (it, Some(zone)));
        let (algorithm, rate) = part.split_once(' ')?;
        let (algorithm, rate): (_, Rate) = (algorithm.parse().ok()?, rate.parse().ok()?);
        let zone = zone.map(Zone::named).transpose().ok()?;
        Some(CounterSpec {
            rate,
            algorithm,
            period: Period::new(rate.window, algorithm, zone.as_ref()),
        })
    };
    let (name, spec) = text.split_once(' ').filter(|(name, _)| !name.ends_with(PERMITS))?;
    Some(RateListing {
        name: name.into(),
        spec: spec.split("; ").map(parse).collect::<Option<_>>()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_tag_has_its_own_part_of_the_slots() {
        for tag in 0..TAGS {
            assert_eq!(usize::from(slot(tag)) / 256, tag);
        }
    }

    #[test]
    fn a_name_cannot_break_out_of_a_key() {
        let escaped = escape("a}:{b *!dry\n", false);
        assert_eq!(escaped, "a%7D%3A%7Bb%20%2A%21dry%0A");
        assert_eq!(unescape(&escaped), ("a}:{b *!dry\n".into(), false));
        assert_eq!(unescape(&escape("api", true)), ("api".into(), true));
    }
}
