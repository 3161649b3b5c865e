//! Carrying a released `shm://` file over when something is in the way.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rustix::process::Resource;
use tidegate::admin::Admin;
use tidegate::{Algorithm, Builder};
use tidegate_testkit::{PATIENCE, wait_until};

use crate::apart::{fill, given_folder, in_own_process, on_tmpfs, this_test, with_limit};
use crate::cases::*;
use crate::shm_files::Store;

fn fixed() -> Builder {
    one_rate(Algorithm::FixedWindow)
}

fn files(store: &Store, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(&store.folder).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn contents(store: &Store) -> Vec<u8> {
    fs::read(&files(store, "tidegate")[0]).unwrap()
}

/// Holds the table as a process of the released version does.
fn old_process(store: &Store) -> File {
    let file = File::open(&files(store, "tidegate")[0]).unwrap();
    file.lock_shared().unwrap();
    file
}

fn admin(store: &Store) -> Admin {
    Admin::open(&store.url(), PATIENCE).unwrap()
}

fn assert_every_key_goes_on(store: &Store, builder: Builder) {
    let limiter = store.open(builder);
    keys().for_each(|(key, used)| assert_goes_on(&limiter, &key, LIMIT - used));
    assert_refusals_and_resets_stand(&limiter);
}

fn assert_the_grown_table_goes_on(store: &Store) {
    let limiter = store.open(grown());
    assert!((0..GROWN_KEYS).all(|key| limiter.peek(key, 1).remaining == LIMIT - grown_use(key)));
    assert!(files(store, "draft").is_empty());
}

#[test]
fn while_an_old_process_has_the_file_build_says_what_to_do_and_loses_nothing() {
    let store = Store::released("fixed_window", Duration::ZERO);
    let (old, before) = (old_process(&store), contents(&store));
    let errors = [
        fixed().store(store.url()).build().err(),
        admin(&store).reset("fixed_window", USED_UP).err(),
    ];
    for error in errors.map(|error| error.unwrap().to_string()) {
        assert!(error.contains("older version") && error.contains("stop every process"), "{error}");
    }
    // The other way out that the error names. Making a table also clears away those of no use.
    assert!(contents(&store) == before && store.open(fixed().name("other")).allow(USED_UP));
    old.unlock().unwrap();
    assert!(store.open(fixed().name("third")).allow(USED_UP));
    // A child that another test spawned meanwhile holds our locks until it execs.
    wait_until("nobody has the file", || old.try_lock().is_ok());
    old.unlock().unwrap();
    assert_every_key_goes_on(&store, fixed());
}

#[test]
fn an_admin_reads_a_released_file_and_leaves_it_as_it_is() {
    for algorithm in [Algorithm::TokenBucket, Algorithm::FixedWindow] {
        for is_in_use in [true, false] {
            let store = Store::released(algorithm.as_str(), Duration::ZERO);
            let (_old, before) = (is_in_use.then(|| old_process(&store)), contents(&store));
            let (admin, name) = (admin(&store), algorithm.as_str());
            let [listed] = &admin.list().unwrap()[..] else { panic!("one limiter") };
            assert_eq!(listed.rates, [(RATE.parse().unwrap(), algorithm)]);
            for (key, used) in keys().step_by(8) {
                assert_eq!(admin.status(name, key.bytes()).unwrap()[0].used, used, "{key:?}");
            }
            assert_eq!(admin.status(name, IN_DEBT).unwrap()[0].used, 2 * LIMIT);
            assert!(contents(&store) == before);
        }
    }
}

#[test]
fn an_admins_reset_carries_the_other_counts_over() {
    let store = Store::released("fixed_window", Duration::ZERO);
    admin(&store).reset("fixed_window", USED_UP).unwrap();
    store.open(fixed()).charge(USED_UP, LIMIT - 1).unwrap();
    assert!(store.open(fixed()).allow(USED_UP));
    assert_every_key_goes_on(&store, fixed());
}

#[test]
fn a_full_tmpfs_stops_neither_a_look_nor_the_migration() {
    on_tmpfs(64 << 20, |tmpfs| {
        for left in [0, 8 << 10, 100 << 10] {
            let store = Store::released_in(tmpfs, "fixed_window", Duration::ZERO);
            let _filler = fill(tmpfs, left);
            assert_eq!(admin(&store).status("fixed_window", USED_UP).unwrap()[0].remaining, 0);
            assert_every_key_goes_on(&store, fixed());
        }
        // Room for a part of the keys, and for all of them with little to spare.
        for left in [300 << 10, 1400 << 10] {
            let store = Store::released_in(tmpfs, "grown", Duration::ZERO);
            let _filler = fill(tmpfs, left);
            assert_the_grown_table_goes_on(&store);
        }
    });
}

#[test]
fn a_migration_that_fails_halfway_loses_nothing() {
    in_own_process(|| {
        let store = Store::released("grown", Duration::ZERO);
        let built = with_limit(Resource::Fsize, 200 << 10, || grown().store(store.url()).build());
        assert!(built.unwrap_err().to_string().contains("cannot make a table"));
        assert_the_grown_table_goes_on(&store);
    });
}

#[test]
fn a_kill_during_the_migration_loses_nothing() {
    if let Some(folder) = given_folder() {
        return drop(grown().store(format!("shm://{}", folder.display())).build().unwrap());
    }
    // As the draft appears, and when it has a part of the keys.
    for length in [0, 300 << 10] {
        wait_until("a kill has landed in the middle", || {
            let store = Store::released("grown", Duration::ZERO);
            let mut child = this_test(store.folder.path()).stdout(Stdio::null()).spawn().unwrap();
            let is_long = |draft: &PathBuf| draft.metadata().is_ok_and(|it| it.len() >= length);
            let started = Instant::now();
            while !files(&store, "draft").iter().any(is_long) && child.try_wait().unwrap().is_none()
            {
                assert!(started.elapsed() < PATIENCE, "no draft appears");
            }
            child.kill().unwrap();
            child.wait().unwrap();
            let has_landed = !files(&store, "draft").is_empty();
            assert_the_grown_table_goes_on(&store);
            has_landed
        });
    }
}
