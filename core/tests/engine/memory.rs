//! How much memory a limiter takes, and what it does when it can have no more.

use rustix::process::Resource;
use tidegate::{Algorithm, Limiter};

use crate::apart::{in_own_process, memory_in_use, with_limit};
use crate::{SECOND, manual, passes, remaining};

#[test]
fn a_limiter_with_one_key_is_small() {
    in_own_process(|| {
        let build =
            |_| Limiter::new("60/minute").ok().filter(|limiter| limiter.allow("k")).unwrap();
        // The first brings in the code.
        let _first = build(0);
        let before = memory_in_use("VmRSS");
        let _limiters: Vec<_> = (0..200).map(build).collect();
        let each = (memory_in_use("VmRSS") - before) / 200;
        // Each of a table's three parts takes a page, which is 64 KB on some hosts.
        let most = (64 << 10).max(4 * rustix::param::page_size() as u64);
        assert!(each < most, "{each}");
    });
}

#[test]
fn many_limiters_leave_the_process_its_addresses_and_mappings() {
    in_own_process(|| {
        let mappings = || std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        let before = (mappings(), memory_in_use("VmSize"));
        let build = |_| Limiter::new("60/minute; 1000/day").unwrap();
        let limiters: Vec<_> = (0..10_000).map(build).collect();
        for limiter in limiters.iter().step_by(500) {
            assert!((0..300).all(|key| limiter.allow(key) && remaining(limiter, key) == 59));
        }
        assert!(mappings() - before.0 < 15_000 && memory_in_use("VmSize") - before.1 < 66 << 30);
    });
}

#[test]
fn under_a_limit_on_address_space_nothing_is_reserved() {
    in_own_process(|| {
        with_limit(Resource::As, memory_in_use("VmSize") + (100 << 20), || {
            let limiters: Vec<_> = (0..50).map(|_| Limiter::new("5/day").unwrap()).collect();
            assert!((0..20_000).all(|key| passes(&limiters[0], key, 6) == 5));
            assert_eq!(limiters[0].stats().evictions, 0);
            assert!(Vec::<u8>::new().try_reserve(60 << 20).is_ok());
        });
    });
}

#[test]
fn out_of_address_space_a_table_is_as_at_max_keys_and_grows_again_later() {
    in_own_process(|| {
        // Which of the slots and the index runs out first depends on the room.
        for (algorithm, room) in Algorithm::ALL.into_iter().zip([0, 100 << 10, 300 << 10]) {
            // Under any limit, it reserves no addresses ahead.
            let (limiter, clock) = with_limit(Resource::As, 1 << 46, || manual("5/day", algorithm));
            assert!((0..1000).all(|key| passes(&limiter, key, 4) == 4));
            let (limited, kept) = with_limit(Resource::As, memory_in_use("VmSize") + room, || {
                let limited = (1000..12_000).filter(|key| passes(&limiter, key, 6) == 5).count();
                (limited, (0..1000).filter(|key| passes(&limiter, key, 2) == 1).count())
            });
            let full = limiter.stats();
            assert_eq!((limited, kept, full.keys + full.evictions), (11_000, 1000, 12_000));
            assert!(full.evictions > 1000, "{full:?}");

            clock.advance(SECOND);
            assert!((20_000..30_000).all(|key| limiter.allow(key)));
            assert!((20_000..30_000).all(|key| remaining(&limiter, key) == 4));
            assert_eq!(limiter.stats().evictions, full.evictions);
        }
    });
}
