//! The loop of allow.c as a Rust program would write it, with the check inlined.

use std::ffi::{CStr, c_char};

use tidegate::Limiter;

#[repr(C)]
struct Key {
    text: [u8; 24],
    len: usize,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rust_new(rate: *const c_char, store: *const c_char) -> Box<Limiter> {
    // SAFETY: allow.c passes two strings.
    let [rate, store] = [rate, store].map(|text| unsafe { CStr::from_ptr(text) }.to_str().unwrap());
    Box::new(Limiter::builder(rate).name("rust").store(store).build().unwrap())
}

#[unsafe(no_mangle)]
extern "C" fn rust_is_connected(limiter: &Limiter) -> bool {
    limiter.stats().connected
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rust_loop(
    limiter: &Limiter,
    keys: *const Key,
    count: usize,
    laps: usize,
) -> usize {
    // SAFETY: allow.c passes `count` keys.
    let keys = unsafe { std::slice::from_raw_parts(keys, count) };
    let mut admitted = 0;
    for _ in 0..laps {
        for key in keys {
            // SAFETY: `len` is within `text`. C checks no bound either.
            admitted += usize::from(limiter.allow(unsafe { key.text.get_unchecked(..key.len) }));
        }
    }
    admitted
}

#[unsafe(no_mangle)]
extern "C" fn rust_free(_limiter: Box<Limiter>) {}
