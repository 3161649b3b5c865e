//! Values as scripts and notices carry them. Scripts get little-endian doubles, which Lua reads
//! far faster than text and which hold every value here exactly.

use crate::base::clock::Micros;
use crate::base::digest::Digest;

use crate::limit::quota::Quota;
use crate::limit::rate::Rate;
use crate::limit::state::Usage;
use crate::store::redis::protocol::{
    BatchEntry, Change, CounterId, CounterSpec, NOTICE_BYTES, News, Notice, Report,
};

const NEWS: [News; 6] =
    [News::Raised, News::Lowered, News::Reset, News::Joined, News::Controls, News::Unpaid];
/// A digest, a digit, and seven doubles.
const RECORD_BYTES: usize = 17 + 7 * 8;

#[inline]
pub(super) fn push_numbers(packed: &mut Vec<u8>, numbers: &[u64]) {
    numbers.iter().for_each(|number| packed.extend_from_slice(&(*number as f64).to_le_bytes()));
}

pub(super) fn numbers(packed: &[u8]) -> impl Iterator<Item = u64> {
    packed.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes) as u64)
}

pub(super) fn usage(numbers: &mut impl Iterator<Item = u64>) -> Option<Usage> {
    Some(Usage { at: numbers.next()?, count: numbers.next()?, extra: numbers.next()? })
}

/// The rate that judges a key at a time: its limit, its burst, zero or else one more than the
/// billing day of a rate from `with_rate`, and the end and the length of the window.
pub(super) fn judged_by(spec: &CounterSpec, own: Option<Quota>, at: Micros) -> [u64; 5] {
    let (rate, span) = (spec.rate_under(own).as_stored(spec.algorithm), spec.span(own, at));
    let own = own.map_or(0, |_| 1 + u64::from(rate.billing_day));
    [rate.limit(), rate.burst(), own, span.end, span.end - span.start]
}

/// The quota that the first three numbers of [`judged_by`] stand for.
pub(super) fn own_quota(spec: &CounterSpec, [limit, burst, own]: [u64; 3]) -> Option<Quota> {
    let billing_day = u8::try_from(own.checked_sub(1)?).ok().filter(|day| *day <= 31)?;
    let rate = Rate { limit, burst: Some(burst), billing_day, ..spec.rate };
    Quota::of(rate.normalized(), spec.algorithm).ok()
}

/// `tag` is the index of the entry's tag among those of its section. `section_rate` is what
/// [`judged_by`] gives for the limiter's own rate at the section's time.
pub(super) fn push_entry(
    packed: &mut Vec<u8>,
    spec: &CounterSpec,
    section_rate: [u64; 5],
    entry: &BatchEntry,
    tag: u8,
) {
    let none = Usage::default();
    let (code, age, cost, usage) = match entry.change {
        Change::Read => (0, 0, 0, none),
        Change::Add { cost, age, undrained } => (1, age, cost, undrained),
        Change::AddLate { cost, undrained } => (2, 0, cost, undrained),
        Change::Refund(cost) => (3, 0, cost, none),
        Change::Reset => (4, 0, 0, none),
        Change::Restore(usage) => (5, 0, 0, usage),
        Change::Undo { cost, level } => (6, 0, cost, level),
        Change::Switch => (7, 0, 0, none),
        Change::Offset(cost) => (8, 0, cost, none),
    };
    let [.., section_ends, section_length] = section_rate;
    let uses_section_rate = entry.own.is_none()
        && (section_ends - section_length..section_ends).contains(&entry.at)
        && !spec.is_month();
    let [limit, burst, own, ends, length] =
        if uses_section_rate { section_rate } else { judged_by(spec, entry.own, entry.at) };
    // The script reads no further than it needs, so what its fast path needs comes first.
    let fast_path_cost = if uses_section_rate { entry.change.cost() } else { 0 };
    push_numbers(packed, &[fast_path_cost, entry.at, age, usage.count, usage.extra]);
    packed.extend_from_slice(&[code, own as u8, tag]);
    push_numbers(packed, &[cost, burst, ends, length, limit]);
    packed.extend_from_slice(&entry.digest.0.to_be_bytes());
}

/// Reads a report for each entry, or returns `None` if there are too few or too many. A report is
/// five numbers: its flags negated, the usage and the total. Most reports of a window are only its
/// count, which is above zero. `causes` are those of the entries that failed, in order.
pub(super) fn unpack_reports<'e>(
    packed: &[u8],
    entries: impl Iterator<Item = &'e BatchEntry>,
    mut causes: impl Iterator<Item = String>,
) -> Option<Vec<Result<Report, String>>> {
    let mut numbers = packed.as_chunks().0.iter().map(|bytes| f64::from_le_bytes(*bytes));
    let mut reports = Vec::with_capacity(numbers.len().min(512));
    for entry in entries {
        let first = numbers.next()?;
        let (flags, usage, total) = if first > 0.0 {
            (0, Usage { at: entry.at, count: first as u64, extra: 0 }, first as u64)
        } else {
            let mut rest = numbers.by_ref().map(|number| number as u64);
            (-first as u64, usage(&mut rest)?, rest.next()?)
        };
        reports.push(match flags & 4 {
            0 => Ok(Report { usage, total, is_news: flags & 1 != 0, is_short: flags & 2 != 0 }),
            _ => Err(causes.next().unwrap_or_default()),
        });
    }
    numbers.next().is_none().then_some(reports)
}

pub(super) fn pack_notices(notices: &[Notice]) -> Vec<u8> {
    let mut packed = Vec::with_capacity(notices.len() * NOTICE_BYTES);
    for &Notice { news, counter, digest, usage, own } in notices {
        let (high, low, own) =
            ((digest.0 >> 64) as u64, digest.0 as u64, own.unwrap_or(Quota::NONE));
        let words = [counter, high, low, usage.at, usage.count, usage.extra, own.0];
        packed.push(news as u8);
        packed.extend(words.iter().flat_map(|word| word.to_be_bytes()));
    }
    packed
}

/// `None` for a usage that no script could have reported, since Lua is exact only below 2^53.
fn credible(usage: Usage) -> Option<Usage> {
    (usage.at | usage.count | usage.extra < 1 << 53).then_some(usage)
}

/// Notices of a kind that this release does not know are skipped.
pub(super) fn unpack_notices(packed: &[u8]) -> impl Iterator<Item = Notice> {
    packed.as_chunks::<NOTICE_BYTES>().0.iter().filter_map(|notice| {
        let words = notice[1..].as_chunks().0;
        let [counter, high, low, at, count, extra, own] =
            std::array::from_fn(|word| u64::from_be_bytes(words[word]));
        Some(Notice {
            news: *NEWS.get(usize::from(notice[0]))?,
            counter,
            digest: Digest(u128::from(high) << 64 | u128::from(low)),
            usage: credible(Usage { at, count, extra })?,
            own: Some(Quota(own)).filter(|quota| *quota != Quota::NONE),
        })
    })
}

/// The records of a page, without its heading.
pub(super) fn unpack_records(
    page: &[u8],
    counter: CounterId,
    spec: &CounterSpec,
) -> impl Iterator<Item = Notice> {
    page.as_chunks::<RECORD_BYTES>().0.iter().filter_map(move |record| {
        let (digest, [b'0' | b'1', rest @ ..]) = record.split_first_chunk()? else { return None };
        let mut numbers = numbers(rest);
        let usage = credible(usage(&mut numbers)?)?;
        let own = own_quota(spec, [numbers.next()?, numbers.next()?, numbers.next()?]);
        Some(Notice {
            news: News::Raised,
            counter,
            digest: Digest(u128::from_be_bytes(*digest)),
            usage,
            own,
        })
    })
}
