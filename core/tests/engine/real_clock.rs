//! Checks on the system's clock, whose coarse reading trails its fine one.
#![cfg(target_os = "linux")]

use rustix::time::{ClockId, clock_gettime};
use tidegate::{Algorithm, Limiter};

fn read(clock: ClockId) -> i64 {
    let time = clock_gettime(clock);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1000
}

/// A check's own reading lies between a coarse one before it and a fine one after. So the moment
/// at which the bucket will be empty is known within bounds, however the thread is held up.
#[test]
fn a_flood_is_admitted_as_the_bucket_drains() {
    // A burst that drains in under a second is never stamped with the coarse clock.
    for (limit, burst) in [(1000, 1000), (1000, 5), (20, 20)] {
        let limiter = Limiter::new(&format!("{limit}/s burst {burst}")).unwrap();
        let each = 1_000_000 / limit;
        let (room, mut soonest, mut latest, mut admitted) = ((burst - 1) * each, 0, 0, 0);
        while admitted < burst + limit / 5 {
            let before = read(ClockId::MonotonicCoarse);
            let allowed = limiter.allow("k");
            let after = read(ClockId::Monotonic);
            if allowed {
                assert!(soonest - after <= room, "admitted early at {limit}/s burst {burst}");
                (soonest, latest) = (soonest.max(before) + each, latest.max(after) + each);
                admitted += 1;
            } else {
                assert!(latest - before > room, "refused with room at {limit}/s burst {burst}");
            }
        }
    }
}

/// Its first few admissions go by the coarse clock, and may drain a tick early.
#[test]
fn a_large_burst_that_drains_quickly_grows_by_under_a_hundredth() {
    const BURST: i64 = 12_800;
    let limiter = Limiter::new(&format!("50000/s burst {BURST}")).unwrap();
    for key in 0..20 {
        assert!(limiter.check(key, 0).allowed);
        let began = read(ClockId::Monotonic);
        let admitted = (0..200).filter(|_| limiter.check(key, 100).allowed).count() as i64 * 100;
        let drained = (read(ClockId::Monotonic) - began) / 20;
        assert!((BURST..=BURST + BURST / 128 + drained).contains(&admitted), "{admitted}");
    }
}

#[test]
fn a_bucket_that_has_drained_brings_nothing_to_a_slower_rate() {
    let fast = Limiter::new("1000000/s").unwrap();
    let (brief, slow) =
        (fast.with_rate("1000000/s burst 100").unwrap(), fast.with_rate("1/s").unwrap());
    for key in 0..200 {
        assert!(brief.allow(key) && fast.check(key, 50).allowed);
        let drained = read(ClockId::Monotonic) + 100;
        while read(ClockId::Monotonic) <= drained {}
        assert!(slow.allow(key));
    }
}

#[test]
fn a_window_shorter_than_a_tick_keeps_its_keys_in_a_small_table() {
    let builder = Limiter::builder("1/ms").algorithm(Algorithm::FixedWindow).max_keys(4);
    let (limiter, mut compared) = (builder.build().unwrap(), 0);
    for other in (0_u64..).step_by(2) {
        let before = read(ClockId::Monotonic);
        let first = limiter.check("kept", 1);
        let _ = (limiter.allow(other), limiter.allow(other + 1));
        let again = limiter.allow("kept");
        if first.allowed && read(ClockId::Monotonic) < before + first.reset_after.as_micros() as i64
        {
            assert!(!again, "admitted twice in one window");
            compared += 1;
        }
        if compared == 50 {
            break;
        }
        let lapsed = read(ClockId::Monotonic) + 1000;
        while read(ClockId::Monotonic) <= lapsed {}
    }
}

#[test]
fn a_pair_is_charged_whole_or_not_at_all_and_reports_its_tighter() {
    let build = |limit: u64, algorithm: Algorithm| {
        let builder = Limiter::builder(&format!("{limit}/366 days"));
        builder.name(limit.to_string()).algorithm(algorithm).build().unwrap()
    };
    for first in Algorithm::ALL {
        for second in Algorithm::ALL {
            let (wide, narrow) = (build(10, first), build(5, second));
            for turn in 0..8 {
                let mut both = [(&wide, "k", 1), (&narrow, "k", 1)];
                both.rotate_left(turn % 2);
                let it = tidegate::check_all(&both);
                let expected = (turn < 5, 4_u64.saturating_sub(turn as u64), Some("5"));
                assert_eq!((it.allowed, it.remaining, it.name), expected, "{first} {second}");
            }
            let twice = || tidegate::check_all(&[(&wide, "k", 2), (&wide, "k", 1)]).allowed;
            assert_eq!((twice(), twice(), wide.peek("k", 1).remaining), (true, false, 2));
        }
    }
}
