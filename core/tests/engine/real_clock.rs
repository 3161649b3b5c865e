//! The check that `allow` inlines, while its bucket drains on the system's clock.
#![cfg(target_os = "linux")]

use rustix::time::{ClockId, clock_gettime};
use tidegate::Limiter;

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
