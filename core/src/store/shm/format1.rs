//! Reading the counts in a file of format 1, to carry them over.
//!
//! After the header's page come the bucket's drain line, the number of slots in use, the heads of
//! the chains, and the slots. A slot is a 128-bit word, the fingerprint and a link.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::header::FileHeader;
use crate::base::clock::Clock;
use crate::limit::options::Algorithm;
use crate::limit::quota::Quota;
use crate::limit::state::Usage;
use crate::local::rate_table::RateTable;

/// The limit, and above it the burst, that a process set last.
const ANNOUNCED: u64 = 2048;
/// `drained = base + limit × monotonic time`, with the base where a level is and the limit below.
const DRAIN_LINE: u64 = 4096;
const SLOTS_IN_USE: u64 = 4096 + 128;
const HEADS: u64 = 4096 + 256;

const REFUSED: u128 = 1 << 12;
const LEVEL_SHIFT: u32 = 45;

pub(super) struct Format1Counts {
    pub quota: Quota,
    pub keys: Vec<Format1Key>,
}

pub(super) struct Format1Key {
    pub fingerprint: u64,
    pub usage: Usage,
    pub is_refused: bool,
}

impl Format1Counts {
    /// A `max_keys` that fits all the keys. A format 1 table can hold an eighth more than its own.
    pub(super) fn room(&self, max_keys: usize) -> usize {
        max_keys.max(self.keys.len())
    }

    /// False if the table ran out of memory.
    pub(super) fn copy_to(&self, table: &RateTable) -> bool {
        self.keys.iter().all(|key| table.import(key.fingerprint, key.usage, key.is_refused))
    }
}

/// Where the slots start, and how many there is room for.
fn slots(max_keys: u64) -> (u64, u64) {
    let full = if max_keys <= 256 { max_keys } else { max_keys + max_keys.div_ceil(8) };
    let largest = (full + full / 2).next_power_of_two();
    let smaller = std::iter::successors(Some(1 << 15), |tier| Some(tier * 8));
    let heads = largest + smaller.take_while(|tier| *tier < largest).sum::<u64>();
    ((HEADS + 8 * heads).next_multiple_of(4096), full + 1024)
}

/// The keys that may have something in use. The error completes the sentence "The file ...".
pub(super) fn read(
    file: &File,
    header: &FileHeader,
    max_keys: u64,
    clock: &Clock,
) -> Result<Format1Counts, &'static str> {
    let bytes_at = |offset: u64, length: u64| {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|_| "is cut short")
    };
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, byte| sum << 8 | u128::from(*byte));
    let [announced, line, in_use] = [(ANNOUNCED, 8), (DRAIN_LINE, 16), (SLOTS_IN_USE, 8)]
        .map(|(offset, length)| bytes_at(offset, length).map(|bytes| number(&bytes)));
    let announced = announced?;
    let line = line?;
    let in_use = in_use? as u64;
    let (first, room) = slots(max_keys);
    bytes_at(first + 32 * room - 1, 1)?;
    if in_use > room {
        return Err("is damaged: its counters are out of range");
    }
    let (now, window) = (clock.now(), header.id.period.length);
    let (unix, is_bucket) = (clock.unix(now), header.id.algorithm == Algorithm::TokenBucket);
    let drained = (line >> LEVEL_SHIFT) + u128::from(now) * u128::from(line as u32);
    let drained = drained << LEVEL_SHIFT >> LEVEL_SHIFT;
    let mut keys = Vec::new();
    for slot in bytes_at(first, 32 * in_use)?.chunks(32) {
        let (word, fingerprint) = (number(&slot[..16]), number(&slot[16..24]) as u64);
        let usage = if is_bucket {
            let parts = (word >> LEVEL_SHIFT).saturating_sub(drained);
            let count = parts.div_ceil(window.into());
            if count > 1 << 40 {
                return Err("is damaged: a key has an impossible count");
            }
            Usage {
                at: unix,
                count: count as u64,
                extra: (count * u128::from(window) - parts) as u64,
            }
        } else {
            let written = u64::from((word >> 13) as u32) << 18 | (word >> 46) as u64 & 0x3_ffff;
            // A window that is still to come was written before the wall clock was set back.
            let at = written.saturating_mul(window).min(unix);
            Usage { at, count: (word >> 96) as u64, extra: u64::from((word >> 64) as u32) }
        };
        let is_live = word & 1 == 1 && (is_bucket || unix / window - usage.at / window < 2);
        if is_live && usage.count | usage.extra != 0 {
            keys.push(Format1Key { fingerprint, usage, is_refused: word & REFUSED != 0 });
        }
    }
    let quota = if is_bucket {
        Quota::bucket(line as u32, (announced >> 32) as u32)
    } else {
        Quota(u64::from(announced as u32))
    };
    Ok(Format1Counts { quota, keys })
}
