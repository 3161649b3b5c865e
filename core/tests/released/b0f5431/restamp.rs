//! Moving a `shm://` file of format 2 to this boot and date, by its byte offsets.
//!
//! Only fields that hold a time change. Counts, fingerprints and indexes stay as they were written.

use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;

use super::cases::ZONE;
use crate::restamp::{ALGORITHM, Now, ORIGIN, READING, TOKEN_BUCKET, Table, WINDOW};

const PAGE: usize = 4096;
const SLOT_BYTES: usize = 32;
const INDEX_GROUP_BYTES: usize = 16;
const FIRST_SEGMENT_SLOTS: usize = 128;
const LIVE: u128 = 1;

const ZONE_LENGTH: usize = 56;
/// Its low 32 bits are the second by which all controls have ended.
const CONTROLS_SUMMARY: usize = PAGE + 56;
/// A control's entry that holds a quota, and has only one end.
const QUOTA_ENTRY: u128 = 0x100;
/// In place of an end, it marks the entry with an operator's last change.
const NEVER: u128 = 1 << 51;

/// The fixtures' last count was written within this long of making their file.
const WRITING_MICROS: u64 = 10_000_000;

/// A part of a slot's word.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

const BUCKET_LEVEL: Field = Field { shift: 45, bits: 83 };
const BUCKET_LIMIT: Field = Field { shift: 13, bits: 32 };
const WINDOW_NUMBER: Field = Field { shift: 14, bits: 18 };
const BILLING_DAY: Field = Field { shift: 32, bits: 8 };
const BLOCK_END: Field = Field { shift: 76, bits: 52 };
const OVERRIDE_END: Field = Field { shift: 24, bits: 52 };
const LAST_END_SECOND: Field = Field { shift: 0, bits: 32 };

impl Field {
    fn get(self, table: &Table, offset: usize) -> u128 {
        table.wide_word(offset) >> self.shift & ((1 << self.bits) - 1)
    }

    /// Zero means none, and stays. A time from before this boot becomes its start.
    fn move_by(self, table: &mut Table, offset: usize, amount: i128) {
        let value = self.get(table, offset) as i128;
        if value != 0 {
            table.add(offset, amount.max(1 - value) << self.shift);
        }
    }
}

/// Makes the file one that was written `age` ago, in this boot.
pub fn restamp(path: &Path, age: Duration) {
    let (mut table, now, age) = (Table::read(path), Now::read(), age.as_micros() as u64);
    let gap = i128::from(now.monotonic) - i128::from(table.word(READING) + WRITING_MICROS + age);
    let written = table.word(ORIGIN).wrapping_add(table.word(READING));
    let slots = live_slots(&table);
    match path.extension().unwrap().to_str().unwrap() {
        "tidegate-refusals" => {}
        "tidegate-controls" => {
            LAST_END_SECOND.move_by(&mut table, CONTROLS_SUMMARY, gap / 1_000_000 + 1);
            for slot in slots {
                if BLOCK_END.get(&table, slot) < NEVER {
                    BLOCK_END.move_by(&mut table, slot, gap);
                }
                if table.wide_word(slot) & QUOTA_ENTRY == 0 {
                    OVERRIDE_END.move_by(&mut table, slot, gap);
                }
            }
        }
        _ if table.word(ALGORITHM) == TOKEN_BUCKET => {
            for slot in slots {
                let drained = gap * BUCKET_LIMIT.get(&table, slot) as i128;
                BUCKET_LEVEL.move_by(&mut table, slot, drained);
            }
        }
        _ => {
            for slot in slots {
                let number = |time| match table.word(ZONE_LENGTH) {
                    0 => i128::from(time / table.word(WINDOW)),
                    _ => month_number(time, BILLING_DAY.get(&table, slot) as i8),
                };
                let turns = number(now.unix - age) - number(written);
                WINDOW_NUMBER.move_by(&mut table, slot, turns);
            }
        }
    }
    table.write_as_of(&now, path);
}

pub fn month_number(unix_micros: u64, billing_day: i8) -> i128 {
    let date = Timestamp::from_microsecond(unix_micros as i64).unwrap().in_tz(ZONE).unwrap();
    i128::from(date.year()) * 12 + i128::from(date.month()) - i128::from(date.day() < billing_day)
}

/// After two pages of headers, segments of slots alternate with indexes, and each doubles.
fn live_slots(table: &Table) -> Vec<usize> {
    let (mut offsets, mut start, mut slots) = (Vec::new(), 2 * PAGE, FIRST_SEGMENT_SLOTS);
    while start < table.len() {
        offsets.extend((start..table.len()).step_by(SLOT_BYTES).take(slots));
        start += slots * SLOT_BYTES + (slots * INDEX_GROUP_BYTES).next_multiple_of(PAGE);
        slots *= 2;
    }
    offsets.retain(|offset| table.wide_word(*offset) & LIVE != 0);
    offsets
}
