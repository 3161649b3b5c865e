//! Moving a released `shm://` file to this boot and date, by the byte offsets of format 1.
//!
//! Only fields that hold a time change. Counts, fingerprints and links stay as they were written.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};
use sha2::{Digest, Sha256};

pub const ALGORITHM: usize = 16;
pub const WINDOW: usize = 24;
const MAX_KEYS: usize = 56;
const BOOT: usize = 88;
const NAMESPACE_SHIFT: usize = 96;
/// The Unix time at which the monotonic clock read zero.
pub const ORIGIN: usize = 112;
/// The monotonic time at which the file was made.
pub const READING: usize = 120;
const CHECKSUM: usize = 496;
/// A bucket's `drained = base + limit × monotonic time`: the base on top, the limit in 32 low bits.
const DRAIN_LINE: usize = 4096;
const SLOTS_IN_USE: usize = 4096 + 128;

pub const TOKEN_BUCKET: u64 = 0;
const SLOT_BYTES: usize = 32;
const BASE_SHIFT: u32 = 45;
/// A slot's window number. The date needs no more than these 18 bits for the fixtures' windows.
const WINDOW_NUMBER_SHIFT: u32 = 46;

pub fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}

/// Makes the file one that was written `age` ago, in this boot.
pub fn restamp(path: &Path, age: Duration) {
    let (mut table, now, age) = (Table::read(path), Now::read(), age.as_micros() as u64);
    if table.word(ALGORITHM) == TOKEN_BUCKET {
        let line = table.wide_word(DRAIN_LINE);
        let gap = i128::from(table.word(READING) + age) - i128::from(now.monotonic);
        table.add(DRAIN_LINE, (gap * i128::from(line as u32)) << BASE_SHIFT);
    } else {
        let number = |time: u64| i128::from(time / table.word(WINDOW));
        let written = table.word(ORIGIN).wrapping_add(table.word(READING));
        let turns = number(now.unix - age) - number(written);
        for slot in table.slots() {
            // The top 64 bits are the counts, and a slot with none has no window.
            if table.wide_word(slot) >> 64 != 0 {
                table.add(slot, turns << WINDOW_NUMBER_SHIFT);
            }
        }
    }
    table.write_as_of(&now, path);
}

/// Both clocks, in microseconds.
pub struct Now {
    pub unix: u64,
    pub monotonic: u64,
}

impl Now {
    pub fn read() -> Self {
        let monotonic = clock_gettime(ClockId::Monotonic);
        let monotonic = monotonic.tv_sec as u64 * 1_000_000 + monotonic.tv_nsec as u64 / 1000;
        Self { unix: unix_time().as_micros() as u64, monotonic }
    }
}

pub struct Table(Vec<u8>);

impl Table {
    pub fn read(path: &Path) -> Self {
        Self(fs::read(path).unwrap())
    }

    /// Writes it with a header of this boot and time. Both formats have the same fields there.
    pub fn write_as_of(mut self, now: &Now, path: &Path) {
        let boot = fs::read("/proc/sys/kernel/random/boot_id");
        self.set(BOOT, &boot.map_or(0, |id| digest(&id) as u64 | 1).to_le_bytes());
        self.set(NAMESPACE_SHIFT, namespace_shift().map(i64::to_le_bytes).as_flattened());
        self.set(ORIGIN, &now.unix.wrapping_sub(now.monotonic).to_le_bytes());
        self.set(READING, &now.monotonic.to_le_bytes());
        self.set(CHECKSUM, &digest(&self.0[..CHECKSUM]).to_le_bytes());
        OpenOptions::new().write(true).open(path).unwrap().write_all_at(&self.0, 0).unwrap();
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn word(&self, offset: usize) -> u64 {
        self.wide_word(offset) as u64
    }

    pub fn wide_word(&self, offset: usize) -> u128 {
        u128::from_le_bytes(self.0[offset..offset + 16].try_into().unwrap())
    }

    fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.0[offset..offset + bytes.len()].copy_from_slice(bytes);
    }

    pub fn add(&mut self, offset: usize, amount: i128) {
        self.set(offset, &self.wide_word(offset).wrapping_add_signed(amount).to_le_bytes());
    }

    /// The offsets of the slots in use. The file ends with an eighth more slots than `max_keys`,
    /// and 1,024 in reserve.
    fn slots(&self) -> Vec<usize> {
        let max_keys = self.word(MAX_KEYS) as usize;
        let first = self.0.len() - (max_keys + max_keys.div_ceil(8) + 1024) * SLOT_BYTES;
        (first..).step_by(SLOT_BYTES).take(self.word(SLOTS_IN_USE) as usize).collect()
    }
}

fn digest(bytes: &[u8]) -> u128 {
    u128::from_be_bytes(Sha256::digest(bytes)[..16].try_into().unwrap())
}

/// The seconds and nanoseconds that a time namespace adds to the monotonic clock.
fn namespace_shift() -> [i64; 2] {
    let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let line = offsets.lines().find_map(|line| line.strip_prefix("boottime")).unwrap_or("0 0");
    let mut numbers = line.split_whitespace().map(|number| number.parse().unwrap());
    [numbers.next().unwrap(), numbers.next().unwrap()]
}
