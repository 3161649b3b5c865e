//! Whom a limiter has refused and admitted most in the last hour, in a table of a bounded size.
//!
//! A count is of one key, network or total, in one minute. One that has had a single sample gives
//! its slot to any newcomer, so a flood of light keys leaves the heavy ones alone. After two
//! minutes, so does any that was a small part of its minute.
//!
//! What is shown of a key is in further parts: its address in one, and its text in several. Text
//! can be torn or evicted, so a reader believes it only if it gives the subject.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::controls::Controls;
use super::rate_table::RateTable;
use super::side_table::{LISTED_PARTS, SideTable};
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::network::Network;
use crate::base::process::random;
use crate::limit::control::{EVERY_KEY, Sample};
use crate::limit::state::State;
use crate::table::eviction::{EvictionPolicy, EvictionRank};
use crate::table::slot::Entry;

pub(crate) const TALLY_ENTRIES: usize = 16_384;

/// Counts are kept for this minute and so many before it.
pub(crate) const MINUTES_KEPT: u64 = 60;
pub(crate) const MINUTE: Micros = 60 * SECOND;
const SLICES: usize = 3;
const SLICE: Micros = MINUTE / SLICES as u64;
const COUNT_BITS: usize = 30;
const MOST: u64 = (1 << COUNT_BITS) - 1;

/// A past minute's count keeps its slot if it is at least one of so many parts of the total.
const KEPT_SHARE: u64 = 32;

/// In a minute with more, one sample does not put a key among the most counted.
const FEW: u64 = 128;

/// Longer text is not revealed.
const LONGEST_TEXT: usize = 255;
const BYTES_PER_PART: usize = 11;
/// The part after the last that text can take.
const ADDRESS: u64 = 100;

/// What is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Series {
    pub is_admitted: bool,
    pub of: Counted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Counted {
    Total,
    Key,
    /// A [group](Network::group) of this many bits. Its subject is its address.
    Network(u8),
}

impl Series {
    /// Seven bits.
    pub(crate) fn code(self) -> u8 {
        let of = match self.of {
            Counted::Total => 0,
            Counted::Key => 1,
            Counted::Network(bits) => 2 + bits,
        };
        of << 1 | u8::from(self.is_admitted)
    }

    pub(crate) fn of_code(code: u8) -> Self {
        let of = match code >> 1 & 63 {
            0 => Counted::Total,
            1 => Counted::Key,
            more => Counted::Network(more - 2),
        };
        Self { is_admitted: code & 1 == 1, of }
    }
}

/// The start of every entry's state: the low 16 bits of a Unix minute, and a series.
#[derive(Clone, Copy)]
struct CountLabel {
    minute: u16,
    series: Series,
}

impl CountLabel {
    fn of(state: State) -> Self {
        Self { minute: (state >> 12) as u16, series: Series::of_code((state >> 28) as u8) }
    }

    fn pack(self) -> State {
        (u128::from(self.series.code()) << 16 | u128::from(self.minute)) << 12
    }

    /// The side table's part number for a count with this label.
    fn part(self) -> u64 {
        LISTED_PARTS | self.pack() as u64
    }

    /// In minutes. A thread that was held up finds a label from the next, which counts as its own.
    fn age(self, unix: Micros) -> u64 {
        u64::from(((unix / MINUTE + 1) as u16).wrapping_sub(self.minute)).saturating_sub(1)
    }
}

/// Above its label, a count has whether it has had more than one sample, and then its slices. Text
/// has the logarithm of its key's count, and then its bytes.
const AGAIN: State = 1 << 35;
const SLICE_SHIFT: usize = 36;
const WEIGHT_SHIFT: u32 = 35;

fn slices_of(state: State) -> [u64; SLICES] {
    std::array::from_fn(|slice| (state >> (SLICE_SHIFT + COUNT_BITS * slice)) as u64 & MOST)
}

fn sum_of(state: State) -> u64 {
    slices_of(state).iter().sum()
}

/// One subject's count in one minute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Count {
    /// In Unix time.
    pub minute: u64,
    pub series: Series,
    pub subject: Digest,
    pub slices: [u64; SLICES],
    pub text: Option<Vec<u8>>,
    /// What may be [shown](Network::group) of the key's address.
    pub address: Option<Network>,
}

impl Count {
    /// The sum of the slices that end after this Unix time.
    pub(crate) fn since(&self, unix: Micros) -> u64 {
        let ends = (1..).map(|slice| self.minute * MINUTE + slice * SLICE);
        self.slices.iter().zip(ends).filter(|(_, end)| *end > unix).map(|(count, _)| count).sum()
    }
}

/// The key of a check that was sampled, with its fingerprint in `table`.
pub(super) struct SampledKey<'k> {
    pub table: &'k RateTable,
    pub key: &'k [u8],
    pub fingerprint: u64,
}

pub(crate) struct Tally {
    side: SideTable,
    reveals_keys: bool,
    /// The controls say what an operator wants sampled. A tally that is only read has none.
    controls: Option<Arc<Controls>>,
}

/// In the table's extra word, below the tally's id.
const HAS_NEWS: u64 = 1;

impl Tally {
    pub(crate) fn new(side: SideTable, controls: Arc<Controls>, reveals_keys: bool) -> Self {
        side.table.set_max_keys(TALLY_ENTRIES);
        let _ = side.table.extra().compare_exchange(0, new_id(), Relaxed, Relaxed);
        Self { side, reveals_keys, controls: Some(controls) }
    }

    pub(crate) fn for_reading(side: SideTable) -> Self {
        Self { side, reveals_keys: false, controls: None }
    }

    /// Names this table's reports, whichever process sends them.
    pub(crate) fn id(&self) -> u64 {
        self.side.table.extra().load(Relaxed) & !HAS_NEWS
    }

    /// Whether admissions are still to be sampled.
    pub(super) fn wants_admissions(&self, now: Micros) -> bool {
        self.controls.as_ref().is_some_and(|controls| controls.goes_on_sampling(now))
    }

    /// Adds `own` to the counts of the key and its networks, and `all` to the limiter's.
    pub(super) fn add(
        &self,
        is_admitted: bool,
        SampledKey { table, key, fingerprint }: SampledKey,
        own: u64,
        all: u64,
        now: Micros,
    ) {
        let (unix, subject) =
            (self.side.clock.unix(now), self.side.subject_in(table, key, fingerprint));
        let label =
            |of| CountLabel { minute: (unix / MINUTE) as u16, series: Series { is_admitted, of } };
        let slice = (unix % MINUTE / SLICE) as usize;
        let total = sum_of(self.raise(EVERY_KEY, label(Counted::Total), slice, all));
        let former = self.raise(subject, label(Counted::Key), slice, own);
        // What is shown of a key is written again at each doubling of its count, by which it is
        // ranked.
        let weight = (sum_of(former) + own).ilog2();
        let is_due = match sum_of(former) {
            0 => total < FEW,
            before => former & AGAIN == 0 || weight > before.ilog2(),
        };
        let heading = label(Counted::Key).pack() | u128::from(weight.min(31)) << WEIGHT_SHIFT;
        if is_due && self.reveals_keys && key.len() <= LONGEST_TEXT {
            let text = [key.len() as u8].into_iter().chain(key.iter().copied());
            self.keep_bytes(subject, 1, heading, text, key.len() + 1);
        }
        let mut client = None;
        for sample in self.controls.iter().flat_map(|controls| controls.samples(now)) {
            match (sample, *client.get_or_insert_with(|| Network::of_key(key))) {
                (Sample::Networks(bits), Some(client)) => {
                    let network = Digest(client.group(bits).address);
                    self.raise(network, label(Counted::Network(bits)), slice, own);
                }
                (Sample::Addresses, Some(client)) if is_due || former & AGAIN != 0 => {
                    self.keep_bytes(subject, ADDRESS, heading, pack_address(client), ADDRESS_BYTES);
                }
                _ => {}
            }
        }
        let news = self.side.table.extra();
        if news.load(Relaxed) & HAS_NEWS == 0 {
            news.fetch_or(HAS_NEWS, Relaxed);
        }
    }

    /// Returns the state before.
    fn raise(&self, subject: Digest, label: CountLabel, slice: usize, by: u64) -> State {
        let raised = self.side.update(subject, label.part(), self, |state| {
            let added = u128::from(by.min(MOST - slices_of(state)[slice]));
            let start = if state == 0 { label.pack() } else { state | AGAIN };
            start + (added << (SLICE_SHIFT + COUNT_BITS * slice))
        });
        raised.map_or(0, |(_, former)| former)
    }

    fn keep_bytes(
        &self,
        subject: Digest,
        first: u64,
        heading: State,
        bytes: impl IntoIterator<Item = u8>,
        length: usize,
    ) {
        let mut bytes = bytes.into_iter();
        for part in (first..).take(length.div_ceil(BYTES_PER_PART)) {
            let mut word = heading.to_le_bytes();
            for (to, byte) in word[16 - BYTES_PER_PART..].iter_mut().zip(&mut bytes) {
                *to = byte;
            }
            self.side.update(subject, part, self, |_| State::from_le_bytes(word));
        }
    }

    fn bytes_from(&self, subject: Digest, first: u64) -> impl Iterator<Item = u8> {
        let parts = (first..).map(move |part| self.side.get(subject, part));
        let parts = parts.take_while(|state| *state != 0);
        parts.flat_map(|state| state.to_le_bytes().into_iter().skip(16 - BYTES_PER_PART))
    }

    fn text_of(&self, subject: Digest) -> Option<Vec<u8>> {
        let mut bytes = self.bytes_from(subject, 1);
        let length = bytes.next()?;
        Some(bytes.take(length.into()).collect::<Vec<_>>())
            .filter(|text| self.side.subject(text) == subject)
    }

    /// Whether anything has been added since the last call.
    pub(crate) fn take_news(&self) -> bool {
        let news = self.side.table.extra();
        news.load(Relaxed) & HAS_NEWS != 0 && news.fetch_and(!HAS_NEWS, Relaxed) & HAS_NEWS != 0
    }

    /// The `most` highest counts of each series, in this minute and each of so many before it.
    pub(crate) fn highest(&self, most: usize, minutes_before: u64) -> Vec<Count> {
        let unix = self.side.clock.unix(self.side.clock.now());
        let count = |slot| {
            let (subject, state) =
                self.side.listed_at(slot, |state| CountLabel::of(state).part())?;
            let (CountLabel { series, .. }, age) =
                (CountLabel::of(state), CountLabel::of(state).age(unix));
            let (minute, slices) = ((unix / MINUTE).checked_sub(age)?, slices_of(state));
            (age <= minutes_before).then_some(Count {
                minute,
                series,
                subject,
                slices,
                text: None,
                address: None,
            })
        };
        let mut counts: Vec<_> = (0..self.side.table.len()).filter_map(count).collect();
        counts.sort_unstable_by_key(|it| (it.minute, it.series, Reverse(it.since(0))));
        let alike = counts.chunk_by(|a, b| (a.minute, a.series) == (b.minute, b.series));
        let with_names = |count: &Count| match count.series.of {
            Counted::Key => Count {
                text: self.text_of(count.subject),
                address: unpack_address(&Vec::from_iter(self.bytes_from(count.subject, ADDRESS))),
                ..*count
            },
            _ => count.clone(),
        };
        alike.flat_map(|counts| counts.iter().take(most)).map(with_names).collect()
    }

    /// In a forked child, whose parent reports what it has tallied.
    pub(crate) fn clear(&self) {
        self.side.clear();
        self.side.table.extra().store(new_id(), Relaxed);
    }
}

fn new_id() -> u64 {
    random().unwrap_or_else(|_| std::process::id().into()) << 1
}

pub(crate) const ADDRESS_BYTES: usize = 7;

/// The family, and then an IPv4 address or the first 48 bits of an IPv6 one.
pub(crate) fn pack_address(client: Network) -> [u8; ADDRESS_BYTES] {
    let bytes = client.address.to_be_bytes();
    let (family, shown) = if client.is_ipv4() { (4, &bytes[10..]) } else { (6, &bytes[..6]) };
    let mut packed = [family; ADDRESS_BYTES];
    packed[1..].copy_from_slice(shown);
    packed
}

pub(crate) fn unpack_address(packed: &[u8]) -> Option<Network> {
    let [family, shown @ ..] = *packed.first_chunk::<ADDRESS_BYTES>()?;
    let shown = shown.iter().fold(0, |all, byte| all << 8 | u128::from(*byte));
    match family {
        4 => Some(Network::new(shown, 128)),
        6 => Some(Network::new(shown << 80, 48)),
        _ => None,
    }
}

impl EvictionPolicy for Tally {
    fn now(&self) -> Micros {
        self.side.clock.coarse()
    }

    fn rank(&self, entry: &Entry, now: Micros) -> EvictionRank {
        let (state, is_count) = (entry.state(), SideTable::is_listed(entry));
        let (label, unix) = (CountLabel::of(state), self.side.clock.unix(now));
        let used = if is_count { sum_of(state) } else { 2 << ((state >> WEIGHT_SHIFT) as u8 % 32) };
        let total = CountLabel { series: Series { of: Counted::Total, ..label.series }, ..label };
        let is_minor = || used * KEPT_SHARE < sum_of(self.side.get(EVERY_KEY, total.part()));
        match label.age(unix) {
            age if state == 0 || age > MINUTES_KEPT => EvictionRank::Idle,
            _ if is_count && label.series.of == Counted::Total => EvictionRank::Pinned,
            0..2 if is_count && state & AGAIN == 0 => EvictionRank::Lapsed,
            2.. if is_minor() => EvictionRank::Lapsed,
            _ => EvictionRank::Used { is_unsent: false, used },
        }
    }
}

#[cfg(all(test, not(tidegate_loom)))]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{Limiter, ManualClock};

    #[test]
    fn a_heavy_key_is_kept_for_an_hour_through_later_floods() {
        let clock = ManualClock::new();
        let (_, settings) = Limiter::builder("0/day").clock(&clock).check().unwrap();
        let rate_set = settings.private_tables(None).unwrap().tallied(true, None).unwrap();
        let (table, tally) = (&*rate_set.tables[0], rate_set.refusals.tally.as_ref().unwrap());
        let refuse = |key: &str| {
            let (key, fingerprint) = (key.as_bytes(), table.fingerprint(key.as_bytes()));
            tally.add(false, SampledKey { table, key, fingerprint }, 1, 1, table.clock.now());
        };
        let count_of = |key: &str| {
            let counts = tally.highest(32, MINUTES_KEPT).into_iter();
            counts
                .filter(|it| it.text.as_deref() == Some(key.as_bytes()))
                .map(|it| it.since(0))
                .sum::<u64>()
        };
        for flood in 0..3 {
            for light in 0..8000 {
                (0..2).for_each(|_| refuse(&format!("{flood}-{light}")));
                if light % 8 == 0 {
                    refuse(&format!("heavy-{flood}"));
                }
            }
            clock.advance(Duration::from_secs(29 * 60));
            assert!(count_of(&format!("heavy-{flood}")) > 900, "flood {flood}");
            assert_eq!(count_of("heavy-0"), if flood < 2 { 1000 } else { 0 });
        }
    }
}
