//! Space is taken as keys arrive, and running out of it is like reaching `max_keys`.
#![cfg(target_os = "linux")]

use std::fs;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::process::Resource;
use tidegate::{Builder, Limiter, ManualClock};

use crate::apart::{fill, in_own_process, memory_in_use, on_tmpfs, with_limit};
use crate::{Store, TEN, assert_fails, remaining};

/// Keys that have used 9 of 10 before space runs out.
const EARLY: Range<u64> = 0..300;
const FLOOD: Range<u64> = 1000..7000;

fn roomy(store: &Store, rate: &str) -> Builder {
    store.builder(rate).max_keys(1_000_000)
}

fn with_early_keys(builder: Builder) -> Limiter {
    let limiter = builder.build().unwrap();
    assert!(EARLY.into_iter().all(|key| limiter.check(key, 9).allowed));
    limiter
}

fn is_limited(limiter: &Limiter, key: u64) -> bool {
    limiter.check(key, 10).allowed && !limiter.allow(key)
}

fn keeps_early_keys(limiter: &Limiter) -> bool {
    EARLY
        .into_iter()
        .all(|key| limiter.peek(key, 1).remaining == 1 && !limiter.check(key, 2).allowed)
}

/// `short_of_room` must run its argument while the table cannot take in the flood.
fn assert_is_as_at_max_keys(store: &Store, short_of_room: impl FnOnce(&mut dyn FnMut())) {
    let clock = ManualClock::new();
    let builder = roomy(store, TEN).clock(&clock);
    let (limiter, mut held) = (with_early_keys(builder.clone()), (false, false));
    short_of_room(&mut || {
        held = (FLOOD.into_iter().all(|key| is_limited(&limiter, key)), keeps_early_keys(&limiter))
    });
    let full = limiter.stats();
    assert_eq!((held, full.keys + full.evictions), ((true, true), 6300));
    assert!(full.evictions > 0);

    clock.advance(Duration::from_secs(1));
    let later = builder.build().unwrap();
    assert!((10_000..14_000).all(|key| is_limited(&limiter, key)));
    assert!((10_000..14_000).all(|key| !later.allow(key)) && keeps_early_keys(&later));
    assert_eq!(later.stats().evictions, full.evictions);
}

#[test]
fn a_table_takes_space_as_keys_arrive() {
    on_tmpfs(16 << 20, |tmpfs| {
        let store = Store::within(tmpfs);
        let limiter = roomy(&store, TEN).build().unwrap();
        let taken = || store.table().metadata().unwrap().blocks() * 512;
        assert!(limiter.allow("k"));
        assert!(taken() <= 4 * rustix::param::page_size() as u64, "{}", taken());
        assert!((0..50_000).all(|key| limiter.allow(key)));
        assert!((32..=80).contains(&(taken() / 50_000)), "{}", taken());
    });
}

#[test]
fn twenty_limiters_of_two_rates_work_in_dockers_64_megabytes() {
    on_tmpfs(64 << 20, |tmpfs| {
        let store = Store::within(tmpfs);
        let clock = ManualClock::new();
        let builder = roomy(&store, "60/minute; 1000/day").clock(&clock);
        let build = |name: u32| builder.clone().name(name.to_string()).build().unwrap();
        let limiters: Vec<_> = (0..20).map(build).collect();
        for limiter in &limiters {
            assert!((0..1000).all(|key| limiter.check(key, 60).allowed && !limiter.allow(key)));
            let stats = limiter.stats();
            assert_eq!((stats.keys, stats.evictions, stats.last_error), (1000, 0, None));
        }
    });
}

/// A page that is touched before it has its space would be a fatal signal here.
#[test]
fn a_full_tmpfs_is_like_max_keys() {
    on_tmpfs(2 << 20, |tmpfs| {
        for left in [0, 12, 140, 170, 230] {
            assert_is_as_at_max_keys(&Store::within(tmpfs), |flood| {
                let _filler = fill(tmpfs, left << 10);
                flood();
            });
        }
    });
}

#[test]
fn a_limit_on_file_size_is_like_max_keys() {
    in_own_process(|| {
        // Below the file's present size, within an index, and within a segment of slots.
        for most in [4, 90, 150] {
            assert_is_as_at_max_keys(&Store::new(), |flood| {
                with_limit(Resource::Fsize, most << 10, flood)
            });
        }
    });
}

#[test]
fn a_limit_on_address_space_is_like_max_keys() {
    in_own_process(|| {
        for room in [0, 30, 100] {
            // Under any limit, a table reserves no addresses ahead.
            with_limit(Resource::As, 1 << 46, || {
                assert_is_as_at_max_keys(&Store::new(), |flood| {
                    with_limit(Resource::As, memory_in_use("VmSize") + (room << 10), flood);
                });
            });
        }
    });
}

#[test]
fn on_a_full_tmpfs_a_restart_works_and_a_new_table_is_an_error_that_loses_nothing() {
    on_tmpfs(1 << 20, |tmpfs| {
        let store = Store::within(tmpfs);
        store.leave(with_early_keys(roomy(&store, TEN)));
        let filler = fill(tmpfs, 0);
        assert_fails(roomy(&store, TEN).name("other"), "--shm-size");
        assert!(store.files("draft").is_empty());
        let restarted = roomy(&store, TEN).build().unwrap();
        assert!(keeps_early_keys(&restarted) && is_limited(&restarted, 1000));
        assert!(restarted.stats().last_error.unwrap().contains("No space"));
        drop(filler);
        assert_eq!(remaining(&roomy(&store, TEN).name("other").build().unwrap(), "7"), 10);
        assert_eq!(store.admin().status("api", 7).unwrap()[0].remaining, 1);
    });
}

#[test]
fn a_table_that_may_not_be_written_is_an_error_that_loses_nothing() {
    in_own_process(|| {
        let store = Store::new();
        store.leave(with_early_keys(roomy(&store, TEN)));
        with_limit(Resource::Fsize, 8192, || {
            assert_fails(roomy(&store, TEN).name("other"), "File too large");
        });
        assert!(keeps_early_keys(&store.limiter(TEN)));
    });
}

#[test]
fn a_flood_leaves_room_for_a_deploy() {
    on_tmpfs(1 << 20, |tmpfs| {
        let store = Store::within(tmpfs);
        let flooded = roomy(&store, TEN).build().unwrap();
        assert!((0..25_000).all(|key| flooded.allow(key)) && flooded.stats().evictions > 0);
        // Small tables take what large steps could not.
        let small = |name: u32| roomy(&store, TEN).name(name.to_string()).build().unwrap();
        let others = [0, 1].map(small);
        assert!(others.iter().all(|other| (0..5000).all(|key| other.allow(key))));
        assert!(small(2).allow("k"));
    });
}

#[test]
fn a_process_that_cannot_map_what_another_grew_keeps_its_keys_and_harms_nothing() {
    in_own_process(|| {
        let store = Store::new();
        let cramped = with_early_keys(roomy(&store, TEN));
        let other = roomy(&store, TEN).build().unwrap();
        assert!(FLOOD.into_iter().all(|key| is_limited(&other, key)));
        let kept = with_limit(Resource::As, memory_in_use("VmSize"), || {
            (10_000..10_100).for_each(|key| _ = cramped.allow(key));
            keeps_early_keys(&cramped)
        });
        assert!(kept && other.stats().keys <= 6400, "{kept}, {:?}", other.stats());
        assert!(FLOOD.into_iter().all(|key| !cramped.allow(key)));
        assert!(keeps_early_keys(&roomy(&store, TEN).build().unwrap()));
    });
}

#[test]
fn a_daemon_that_closed_its_descriptors_goes_on_limiting_as_another_grows_the_table() {
    in_own_process(|| {
        let store = Store::new();
        let daemon = with_early_keys(roomy(&store, TEN));
        let unrelated = tempfile::tempfile().unwrap();
        let open = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        let table = store.table();
        let ours: Vec<_> =
            open.filter(|path| path.read_link().is_ok_and(|to| to == table)).collect();
        assert!(!ours.is_empty());
        for path in ours {
            let number = path.file_name().unwrap().to_str().unwrap().parse().unwrap();
            // SAFETY: the number stays open, so its owner closes nothing of anyone else's.
            assert_eq!(unsafe { libc::dup2(unrelated.as_raw_fd(), number) }, number);
        }
        let other = roomy(&store, TEN).build().unwrap();
        assert!(FLOOD.into_iter().all(|key| is_limited(&other, key)));
        assert!((10_000..10_100).all(|key| is_limited(&daemon, key)));
        assert!(keeps_early_keys(&daemon) && FLOOD.into_iter().all(|key| !daemon.allow(key)));
        assert_eq!(unrelated.metadata().unwrap().len(), 0);
    });
}
