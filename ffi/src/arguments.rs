//! Turning what C passes into checked Rust values, and back.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::time::Duration;

use crate::error::Failure;

#[cold]
#[inline(never)]
fn null(name: &str) -> Failure {
    Failure::invalid(format!("{name} is NULL"))
}

#[cold]
#[inline(never)]
fn too_long(name: &str, length: usize) -> Failure {
    Failure::invalid(format!("{name} cannot be {length} long; was the length negative?"))
}

#[inline(always)]
pub(crate) fn required<T>(name: &str, pointer: Option<T>) -> Result<T, Failure> {
    pointer.ok_or_else(|| null(name))
}

/// # Safety
/// `start` is null, or points to `length` values that outlive `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(
    name: &str,
    start: *const T,
    length: usize,
) -> Result<&'a [T], Failure> {
    if start.is_null() {
        return Err(null(name));
    }
    if length > isize::MAX as usize / size_of::<T>() {
        return Err(too_long(name, length));
    }
    // SAFETY: by the caller's promise and the checks above.
    Ok(unsafe { std::slice::from_raw_parts(start, length) })
}

/// An [`array()`] that may be null when it is empty.
///
/// # Safety
/// As for [`array()`].
pub(crate) unsafe fn list<'a, T>(
    name: &str,
    start: *const T,
    length: usize,
) -> Result<&'a [T], Failure> {
    if length == 0 {
        return Ok(&[]);
    }
    // SAFETY: by the caller's promise.
    unsafe { array(name, start, length) }
}

/// # Safety
/// `start` is null, or a C string that outlives `'a`.
pub(crate) unsafe fn text<'a>(
    name: &str,
    start: *const c_char,
) -> Result<Option<&'a str>, Failure> {
    if start.is_null() {
        return Ok(None);
    }
    // SAFETY: by the caller's promise.
    let text = unsafe { CStr::from_ptr(start) }.to_str();
    // The text is not quoted: it may hold a password.
    text.map(Some).map_err(|cause| {
        Failure::invalid(format!("{name} is not valid UTF-8, at byte {}", cause.valid_up_to()))
    })
}

/// Reads a struct that starts with its size, from a caller built with any version of the header.
/// Fields that the caller does not know are zero; those unknown here must be.
///
/// # Safety
/// `given` is null, or points to as many bytes as its first field says. Any bytes are a valid `T`.
pub(crate) unsafe fn read_sized<T>(
    name: &str,
    given: *const T,
    first_size: usize,
) -> Result<T, Failure> {
    const LARGEST: usize = 4096;
    let mut known = MaybeUninit::<T>::zeroed();
    if !given.is_null() {
        // SAFETY: every version of the struct starts with its size.
        let size = unsafe { given.cast::<usize>().read() };
        if !(first_size..=LARGEST).contains(&size) {
            let initializer = format!("TIDEGATE_{}_INIT", name.to_uppercase());
            return Err(Failure::invalid(format!(
                "{name}.size is {size}; set it to the size of the struct, as {initializer} does"
            )));
        }
        // SAFETY: by the caller's promise.
        let bytes = unsafe { array(name, given.cast::<u8>(), size) }?;
        let (ours, newer) = bytes.split_at(size.min(size_of::<T>()));
        if newer.iter().any(|&byte| byte != 0) {
            let version = env!("CARGO_PKG_VERSION");
            return Err(Failure::invalid(format!(
                "{name} sets a field that libtidegate {version} does not have"
            )));
        }
        // SAFETY: `ours` is no longer than `known`.
        unsafe { known.as_mut_ptr().cast::<u8>().copy_from(ours.as_ptr(), ours.len()) };
    }
    // SAFETY: every byte is set, and any bytes are a valid `T`.
    Ok(unsafe { known.assume_init() })
}

/// Fills the caller's struct, whose `size` is that of any version of the header. Fields that are
/// unknown here become zero.
///
/// # Safety
/// `output` is null, or points to `size` writable bytes.
pub(crate) unsafe fn write_sized<T>(
    name: &str,
    value: T,
    output: *mut T,
    size: usize,
    first_size: usize,
) -> Result<(), Failure> {
    if output.is_null() {
        return Err(null(name));
    }
    if !(first_size..=isize::MAX as usize).contains(&size) {
        return Err(Failure::invalid(format!("size is {size}; pass the size of *{name}")));
    }
    // SAFETY: both writes stay within `size` bytes, and the read within `value`.
    unsafe {
        output.cast::<u8>().write_bytes(0, size);
        output.cast::<u8>().copy_from((&raw const value).cast(), size.min(size_of::<T>()));
    }
    Ok(())
}

/// As much of `text` as fits, in whole characters, and a NUL.
pub(crate) fn inline_text<const N: usize>(text: &str) -> [c_char; N] {
    let end = (0..N.min(text.len() + 1)).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0);
    let mut inline = [0; N];
    for (place, byte) in inline.iter_mut().zip(&text.as_bytes()[..end]) {
        *place = *byte as c_char;
    }
    inline
}

/// Rounds up, so that a caller who sleeps this long has slept enough.
#[inline]
pub(crate) fn micros(time: Duration) -> u64 {
    let fraction = time.subsec_nanos().div_ceil(1000);
    time.as_secs().saturating_mul(1_000_000).saturating_add(fraction.into())
}
