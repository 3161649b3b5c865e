//! The usual text of numbers and addresses, read and built in registers. The first character is the
//! lowest byte of a word.

use std::hint::select_unpredictable;
use std::net::{Ipv4Addr, Ipv6Addr};

const ZEROS: u64 = 0x3030_3030_3030_3030;

/// The number that eight digits spell, given each less `'0'`. `None` if one is no digit.
#[inline]
fn eight_digits(digits: u64) -> Option<u64> {
    if (digits | digits.wrapping_add(0x0606_0606_0606_0606)) & 0xf0f0_f0f0_f0f0_f0f0 != 0 {
        return None;
    }
    let twos = (digits * 10 + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (twos * 100 + (twos >> 16)) & 0x0000_ffff_0000_ffff;
    Some(fours.wrapping_mul(10_000).wrapping_add(fours >> 32) & 0xffff_ffff)
}

/// The `u64` whose usual text this is. `str::parse` takes three times as long, and other spellings.
#[inline]
pub(super) fn parse_number(text: &[u8]) -> Option<u64> {
    if !matches!(text, [b'0'] | [b'1'..=b'9', ..]) || text.len() > 20 {
        return None;
    }
    let (head, words) = text.split_at((text.len() - 1) % 8 + 1);
    let first = match (text.first_chunk(), text.first_chunk().zip(text.last_chunk())) {
        (Some(word), _) => u64::from_le_bytes(*word),
        (None, Some((start, end))) => {
            let [start, end] = [start, end].map(|half| u64::from(u32::from_le_bytes(*half)));
            start | end << (8 * (text.len() - 4))
        }
        (None, None) => text.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)),
    };
    let mut value = eight_digits((first ^ ZEROS) << (64 - 8 * head.len()))?;
    for word in words.as_chunks().0 {
        let next = eight_digits(u64::from_le_bytes(*word) ^ ZEROS)?;
        value = value.checked_mul(100_000_000)?.checked_add(next)?;
    }
    Some(value)
}

/// Each byte's digits and a dot, with their length in bits from bit 32.
static OCTETS: [u64; 256] = {
    let (mut table, mut value) = ([0; 256], 0);
    while value < 256 {
        let digits = (value / 100) | (value / 10 % 10) << 8 | (value % 10) << 16 | 0x2e30_3030;
        let padding = 8 * ((value < 100) as u64 + (value < 10) as u64);
        table[value as usize] = digits >> padding | (32 - padding) << 32;
        value += 1;
    }
    table
};

/// The text and its length. A dot follows it.
#[inline(always)]
pub(super) fn dotted(address: Ipv4Addr) -> (u128, usize) {
    let [a, b, c, d] = address.octets().map(|octet| OCTETS[usize::from(octet)]);
    let join = |first: u64, second: u64| {
        let text =
            u64::from(first as u32) | u64::from(second as u32).wrapping_shl((first >> 32) as u32);
        (text, (first >> 32) + (second >> 32))
    };
    let ((left, left_bits), (right, right_bits)) = (join(a, b), join(c, d));
    (
        u128::from(left) | u128::from(right) << (left_bits % 128),
        (left_bits + right_bits) as usize / 8 - 1,
    )
}

/// By the set of groups that are zero, what the first longest run of two or more takes off the
/// width of each group: all of its `0:`, but for the first, which keeps the colon.
static ZERO_RUNS: [[u8; 8]; 256] = {
    let (mut table, mut zeros) = ([[0; 8]; 256], 0);
    while zeros < 256 {
        let (mut start, mut longest) = (0, 1);
        while start < 8 {
            let length = (zeros as u8 >> start).trailing_ones() as usize;
            if length > longest {
                let run = u64::MAX >> (64 - 8 * length) & 0x0202_0202_0202_0202;
                (table[zeros], longest) = (((run - 1) << (8 * start)).to_le_bytes(), length);
            }
            start += 1;
        }
        zeros += 1;
    }
    table
};

/// For each byte: how many hex digits it needs, its two digits, and a colon.
static HEX: [[u8; 4]; 256] = {
    let (mut table, mut value, digits) = ([[0; 4]; 256], 0, b"0123456789abcdef");
    while value < 256 {
        table[value] = [1 + (value > 15) as u8, digits[value / 16], digits[value % 16], b':'];
        value += 1;
    }
    table
};

/// The room that [`ipv6`] needs.
pub(super) const IPV6_ROOM: usize = 72;

/// As in RFC 5952. It is written from its end, so that each group covers the next one's padding.
#[inline]
pub(super) fn ipv6(address: Ipv6Addr, bytes: &mut [u8; IPV6_ROOM]) -> &[u8] {
    if let Some(mapped) = address.to_ipv4_mapped() {
        let (text, len) = dotted(mapped);
        bytes[..7].copy_from_slice(b"::ffff:");
        bytes[7..23].copy_from_slice(&text.to_le_bytes());
        return &bytes[..7 + len];
    }
    const LAST: usize = 48;
    let (octets, groups, mut at) = (address.octets(), address.segments(), LAST);
    let zeros = (0..8).fold(0, |set, place| set | u8::from(groups[place] == 0) << place);
    let cuts = &ZERO_RUNS[usize::from(zeros)];
    for place in (0..8).rev() {
        let (high, low, cut) = (octets[2 * place], octets[2 * place + 1], cuts[place]);
        let (first, second) = (&HEX[usize::from(high)], &HEX[usize::from(low)]);
        let group = &mut bytes[at % 64..][..5];
        group[1..].copy_from_slice(second);
        group[..2].copy_from_slice(&first[1..3]);
        let digits =
            select_unpredictable(high == 0, usize::from(second[0]), 2 + usize::from(first[0]));
        at -= digits + 1 - usize::from(cut);
    }
    // A run at the start needs a colon before it, and only a run at the end keeps the last one.
    bytes[at % 64 + 4] = b':';
    &bytes[at + 5 - usize::from(cuts[0] != 0)..LAST + 4 + usize::from(cuts[7] != 0)]
}
