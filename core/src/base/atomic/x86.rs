//! 128-bit atomic instructions, inline.
//!
//! A default build of `portable-atomic` chooses its instructions at run time, behind function
//! pointers. Those calls would be a third of a check.

use std::arch::asm;

use portable_atomic::AtomicU128;

/// Reads the eight bytes at `OFFSET`, which is 0 or 8.
#[inline(always)]
pub(super) fn load_half<const OFFSET: usize>(word: &AtomicU128) -> u64 {
    const { assert!(OFFSET == 0 || OFFSET == 8) };
    let half;
    // SAFETY: the bytes are inside the word, and an aligned 8-byte load is atomic. Loads acquire
    // on x86, and without `readonly` the compiler moves no access across the block.
    unsafe {
        asm!(
            "mov {}, [{} + {}]",
            lateout(reg) half,
            in(reg) word.as_ptr(),
            const OFFSET,
            options(nostack, preserves_flags),
        );
    }
    half
}

/// The word's four 32-bit quarters, each XORed with `mask`.
#[inline(always)]
pub(super) fn xor_quarters(word: &AtomicU128, mask: u32) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = [mask; 4];
    // SAFETY: as for `load_half`.
    unsafe {
        asm!(
            "xor {a:e}, [{word}]",
            "xor {b:e}, [{word} + 4]",
            "xor {c:e}, [{word} + 8]",
            "xor {d:e}, [{word} + 12]",
            word = in(reg) word.as_ptr(),
            a = inout(reg) a,
            b = inout(reg) b,
            c = inout(reg) c,
            d = inout(reg) d,
            options(nostack),
        );
    }
    [a, b, c, d]
}

#[inline(always)]
pub(super) fn compare_exchange(word: &AtomicU128, current: u128, new: u128) -> Result<u128, u128> {
    let (low, high, swapped): (u64, u64, u64);
    // SAFETY: the word is valid and aligned to 16, and no table is made unless the processor has
    // the instruction. The compiler reserves rbx, so it is borrowed through rsi and put back.
    unsafe {
        asm!(
            "xchg rsi, rbx",
            "lock cmpxchg16b [rdi]",
            "sete cl",
            "mov rbx, rsi",
            in("rdi") word.as_ptr(),
            inout("rsi") new as u64 => _,
            inout("rcx") (new >> 64) as u64 => swapped,
            inout("rax") current as u64 => low,
            inout("rdx") (current >> 64) as u64 => high,
            options(nostack),
        );
    }
    if swapped as u8 == 1 { Ok(current) } else { Err(u128::from(high) << 64 | u128::from(low)) }
}
