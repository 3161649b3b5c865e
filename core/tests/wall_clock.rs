//! A step of the wall clock changes nothing. This is a binary of its own because it replaces
//! `clock_gettime`, and it has one test because the step is seen by the whole process.

#![cfg(target_os = "linux")]

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use tidegate::{Algorithm, Limiter};

static STEP_SECONDS: AtomicI64 = AtomicI64::new(0);

/// # Safety
/// `time` must be valid for writes, as for the function that this replaces.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: libc::clockid_t, time: *mut libc::timespec) -> i32 {
    // SAFETY: the caller vouches for `time`, and the kernel has filled it if it reports success.
    unsafe {
        let status = libc::syscall(libc::SYS_clock_gettime, clock, time);
        if status == 0 && matches!(clock, libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE) {
            (*time).tv_sec += STEP_SECONDS.load(SeqCst);
        }
        status as i32
    }
}

fn unix_seconds() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
}

fn set_wall_clock(seconds: i64) {
    STEP_SECONDS.fetch_add(seconds - unix_seconds(), SeqCst);
    assert!((0..60).contains(&(unix_seconds() - seconds)), "the process did not see the step");
}

#[test]
fn a_step_of_the_wall_clock_neither_gives_nor_takes() {
    const DAY: i64 = 86_400;
    const MIDNIGHT: i64 = 20_000 * DAY;
    for algorithm in Algorithm::ALL {
        for step in [-1, -3 * DAY, 3 * DAY] {
            // Even the smallest step then crosses the edge of a window.
            set_wall_clock(MIDNIGHT);
            let limiter = Limiter::builder("10/day").algorithm(algorithm).build().unwrap();
            assert!((0..3).all(|_| limiter.allow("k")));
            set_wall_clock(MIDNIGHT + step);
            assert_eq!((0..20).filter(|_| limiter.allow("k")).count(), 7, "{algorithm}, {step}");
            if algorithm == Algorithm::FixedWindow {
                let to_midnight = limiter.peek("k", 1).retry_after;
                assert!(to_midnight > Duration::from_secs(DAY as u64 - 600), "{to_midnight:?}");
            }
        }
    }
}
