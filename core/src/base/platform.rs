//! Whether to use what only Linux has, or the code that other systems run in its place.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// True on Linux. In a build with debug assertions, `TIDEGATE_TEST_PORTABLE` in the environment makes
/// it false, so that the tests can run the other systems' code. In any other build it is a constant.
#[inline(always)]
pub fn is_linux() -> bool {
    cfg!(target_os = "linux") && !(cfg!(debug_assertions) && is_switched_off())
}

/// Takes no lock, since a forked child may call it.
fn is_switched_off() -> bool {
    const UNREAD: u8 = 2;
    static SWITCH: AtomicU8 = AtomicU8::new(UNREAD);
    if SWITCH.load(Relaxed) == UNREAD {
        // SAFETY: the name is a C string, and the value is not read.
        let value = unsafe { libc::getenv(c"TIDEGATE_TEST_PORTABLE".as_ptr()) };
        SWITCH.store(u8::from(!value.is_null()), Relaxed);
    }
    SWITCH.load(Relaxed) == 1
}
