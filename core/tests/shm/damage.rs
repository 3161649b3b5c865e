//! Damaged files give an error while they are in use, and a clean start after.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate::{Algorithm, Limiter};

use crate::{Store, TEN, assert_fails, remaining};

const KEYS: u64 = 1500;

/// Where the table's own header starts: the rate of refill, then the open tier.
const TABLE: u64 = 4096;
const OPEN_TIER: u64 = TABLE + 16;

/// Where the first tier of heads starts. A table of [`KEYS`] has no other.
const HEADS: u64 = TABLE + 256;

fn build(store: &Store, algorithm: Algorithm) -> Limiter {
    store.builder(TEN).algorithm(algorithm).build().unwrap()
}

fn filled(store: &Store, algorithm: Algorithm) -> (Limiter, File) {
    let limiter = build(store, algorithm);
    (0..KEYS).for_each(|key| limiter.charge(key, 4).unwrap());
    (limiter, File::options().read(true).write(true).open(store.table()).unwrap())
}

#[test]
fn damage_is_named_and_never_splits_live_processes() {
    let cases: [(u64, &[u8], &str); 8] = [
        (0, b"not ours", "fails its checksum"),
        (8, &[9], "format version 9"),
        (64, b"new seed", "fails its checksum"),
        (TABLE, &[0; 16], "rate of refill"),
        (TABLE, &[0x5a; 16], "rate of refill"),
        (OPEN_TIER, &[0xff; 8], "counters are out of range"),
        (HEADS, &[0; 4096], "missing from its index"),
        (HEADS, &[0x5a; 8], "points at no key"),
    ];
    for (offset, bytes, cause) in cases {
        let store = Store::new();
        let (first, file) = filled(&store, Algorithm::TokenBucket);
        file.write_all_at(bytes, offset).unwrap();
        assert_fails(store.builder(TEN).algorithm(Algorithm::TokenBucket), cause);
        assert_eq!(file.metadata().unwrap().nlink(), 1);
        store.leave(first);
        let clean = build(&store, Algorithm::TokenBucket);
        assert_eq!((clean.stats().keys, remaining(&clean, "7")), (0, 10), "{cause}");
    }
}

#[test]
fn a_damaged_open_tier_costs_a_live_process_nothing() {
    for noise in [[0xff; 8], [0x5a; 8], [0, 0, 0, 0, 1, 0, 0, 0]] {
        let store = Store::new();
        let (limiter, file) = filled(&store, Algorithm::TokenBucket);
        file.write_all_at(&noise, OPEN_TIER).unwrap();
        assert!((KEYS..KEYS + 100).all(|key| limiter.allow(key)));
        assert!((0..KEYS).all(|key| limiter.allow(key) && limiter.peek(key, 1).remaining == 5));
    }
}

#[test]
fn a_grown_table_is_sound_until_its_first_tier_is_damaged() {
    let store = Store::new();
    let builder = || store.builder(TEN).algorithm(Algorithm::TokenBucket).max_keys(200_000);
    let first = builder().build().unwrap();
    // The second round leaves shortcuts to the keys of the first two tiers.
    assert!((0..140_000).chain(0..140_000).all(|key| first.allow(key)));
    store.leave(first);
    let second = builder().build().unwrap();
    assert!((0..140_000).all(|key| second.peek(key, 1).remaining == 8));

    // A glance at the open tier still finds most of the keys that one lost head cuts off.
    let file = File::options().read(true).write(true).open(store.table()).unwrap();
    let mut heads = [0; 4096];
    file.read_exact_at(&mut heads, HEADS).unwrap();
    let heads = heads.as_chunks::<8>().0.iter().zip((HEADS..).step_by(8));
    for (head, offset) in heads.filter(|(head, _)| head[..4] != [0; 4]).take(8) {
        file.write_all_at(&[0; 4], offset).unwrap();
        assert_fails(builder(), "missing from its index");
        file.write_all_at(head, offset).unwrap();
    }
}

#[test]
fn a_short_file_is_never_mapped() {
    for length in [0, 100, 4096, 50_000] {
        let store = Store::new();
        let (first, file) = filled(&store, Algorithm::FixedWindow);
        store.leave(first);
        file.set_len(length).unwrap();
        file.lock_shared().unwrap();
        assert_fails(store.builder(TEN), "cut short");
        file.unlock().unwrap();
        assert_eq!(remaining(&store.limiter(TEN), "7"), 10);
    }
}

#[test]
fn after_noise_anywhere_the_counts_are_whole_or_start_clean() {
    let mut dice = fastrand::Rng::with_seed(7);
    let mut clean_starts = 0;
    for round in 0..90 {
        let (store, algorithm) = (Store::new(), Algorithm::ALL[round % 3]);
        let (first, file) = filled(&store, algorithm);
        store.leave(first);
        let mut noise = vec![0; [32, 512, 4096][round / 3 % 3]];
        if dice.bool() {
            dice.fill(&mut noise);
        }
        let blocks = file.metadata().unwrap().len() / noise.len() as u64;
        file.write_all_at(&noise, dice.u64(..blocks) * noise.len() as u64).unwrap();

        let second = build(&store, algorithm);
        let expected = if second.stats().keys == 0 { 10 } else { 6 };
        clean_starts += u32::from(expected == 10);
        assert!((0..KEYS).all(|key| second.peek(key, 1).remaining == expected), "round {round}");
        assert!((KEYS..KEYS + 1000).all(|key| second.allow(key)));
    }
    assert!(clean_starts > 20, "only {clean_starts} rounds hit anything");
}

#[test]
fn writes_during_an_audit_are_not_taken_for_damage() {
    let (store, done) = (Store::new(), AtomicBool::new(false));
    let build = || store.builder("3/10 ms").max_keys(300).build();
    let busy = build().unwrap();
    std::thread::scope(|scope| {
        for thread in 0..2 {
            let (busy, done) = (&busy, &done);
            scope.spawn(move || {
                let mut dice = fastrand::Rng::with_seed(thread);
                while !done.load(Relaxed) {
                    let _ = busy.allow(dice.u32(..2000));
                }
            });
        }
        let error = (0..300).find_map(|_| build().err());
        done.store(true, Relaxed);
        assert_eq!(error, None);
    });
}

#[test]
fn all_the_space_is_reserved_before_any_is_used() {
    let store = Store::new();
    let _limiter = store.limiter(TEN);
    let table = fs::metadata(store.table()).unwrap();
    assert!(table.blocks() * 512 >= table.len());
}
