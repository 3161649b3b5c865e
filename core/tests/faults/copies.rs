//! Copies of one process image that no fork handler told of it, and children that start badly.

use tidegate::InFlight;

use super::processes::{Fork, SKEW_SECONDS, alone, fork, fork_by};
use super::*;

const HUNDRED: &str = "100/366 days";

/// The parent's threads must be at rest, as nothing here takes the allocator's locks for the child.
fn raw_clone(work: impl FnOnce()) -> Fork {
    // SAFETY: with no flags but the signal, `clone` copies the process as `fork` does.
    fork_by(|| unsafe { libc::syscall(libc::SYS_clone, libc::SIGCHLD, 0, 0, 0, 0) } as i32, work)
}

/// Runs `work` in a child that has no thread but its own, as `unshare` needs.
fn with_one_thread(work: impl FnOnce()) {
    fork(work).finish();
}

fn tally(redis: &Redis, amount: u64) -> u64 {
    redis.query(&["INCRBY", "tally", &amount.to_string()])
}

#[test]
fn raw_clones_share_one_limit() {
    alone(|| {
        for mode in [Mode::Strict, Mode::Leased, Mode::Eventual] {
            let redis = Redis::start();
            let limiter = joined(patient(&redis.url(), HUNDRED).mode(mode));
            assert!(limiter.allow("earlier"));
            flush(&limiter);
            for _ in 0..3 {
                let copy = raw_clone(|| {
                    tally(
                        &redis,
                        admitted(&limiter, "k", if limiter.may_wait() { 60 } else { 33 }),
                    );
                    flush(&limiter);
                });
                copy.finish();
            }
            let expected = if limiter.may_wait() { 100 } else { 99 };
            assert_eq!((tally(&redis, 0), stored(&redis)), (expected, expected + 1), "{mode}");
        }
    });
}

#[test]
fn raw_clones_share_their_permits_and_hear_each_others_blocks() {
    alone(|| {
        let redis = Redis::start();
        let limiter = joined(patient(&redis.url(), PLENTY));
        let permits = InFlight::builder(2).name("jobs").store(redis.url()).timeout(PATIENCE);
        let permits = permits.build().unwrap();
        for _ in 0..3 {
            let copy = raw_clone(|| {
                let permit = permits.acquire("k", Duration::ZERO);
                tally(&redis, permit.is_granted().into());
                std::mem::forget(permit);
            });
            copy.finish();
        }
        assert_eq!(tally(&redis, 0), 2);
        raw_clone(|| limiter.block("k", Duration::from_secs(600)).unwrap()).finish();
        wait_until("the first image hears of the block", || !limiter.peek("k", 1).allowed);
    });
}

/// A snapshot keeps its threads, so only the leap of the wall clock tells of it.
#[test]
fn a_node_that_resumes_from_a_snapshot_is_not_taken_for_another_copy() {
    alone(|| {
        let redis = Redis::start();
        let eventual = joined(patient(&redis.url(), PLENTY));
        let strict = joined(patient(&redis.url(), PLENTY).name("strict").mode(Mode::Strict));
        let permits = InFlight::builder(2).name("jobs").store(redis.url()).timeout(PATIENCE);
        let permits = permits.build().unwrap();
        assert!(eventual.allow("k") && strict.allow("k"));
        flush(&eventual);
        let permit = permits.acquire("k", Duration::ZERO);
        let key = redis.query::<Vec<String>>(&["KEYS", "*:jobs:permits:*"]).remove(0);
        let held: Vec<u8> = redis.query(&["GET", &key]);
        drop(permit);
        permits.flush(PATIENCE).unwrap();

        // As another copy would leave them, which was resumed earlier and holds a permit.
        let leave = |key: &str, value: &[u8]| {
            redis::cmd("SET").arg(key).arg(value).exec(&mut redis.connection()).unwrap();
        };
        leave(&key, &held);
        let last_ask = [1000.0, 1.0, 1.0, 0.0].map(f64::to_le_bytes).concat();
        for (pattern, value) in [("*!sequence:*", &b"1000"[..]), ("*:strict:call*", &last_ask)] {
            let keys: Vec<String> = redis.query(&["KEYS", pattern]);
            assert!(!keys.is_empty(), "{pattern}");
            keys.iter().for_each(|key| leave(key, value));
        }

        SKEW_SECONDS.store(60, SeqCst);
        assert!(eventual.allow("k") && strict.allow("k"));
        flush(&eventual);
        assert_eq!((stored(&redis), stored_by(&redis, "strict")), (2, 2));
        let taken = [(); 2].map(|()| permits.acquire("k", Duration::ZERO));
        assert_eq!(taken.each_ref().map(|permit| permit.is_granted()), [true, false]);
    });
}

#[test]
fn a_batch_that_a_standstill_interrupts_counts_once() {
    alone(|| {
        let redis = Redis::start();
        let proxy = Proxy::start(&redis);
        let limiter = joined(patient(&proxy.url(), PLENTY).timeout(Duration::from_secs(1)));
        assert!(limiter.allow("k"));
        flush(&limiter);
        proxy.arm(Fault::DelayReply(Duration::from_secs(2)), ":api:f:");
        assert!(limiter.allow("k"));
        let flushing = limiter.flush_async(PATIENCE);
        wait_until("Redis has the batch", || stored(&redis) == 2);
        SKEW_SECONDS.store(60, SeqCst);
        finish(flushing).unwrap();
        assert_eq!(stored(&redis), 2);
    });
}

/// Leaves the process no address space for a thread's stack while `work` runs.
fn without_threads(work: impl FnOnce()) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let (before, statm) = (getrlimit(Resource::As), std::fs::read_to_string("/proc/self/statm"));
    let pages: u64 = statm.unwrap().split(' ').next().unwrap().parse().unwrap();
    let used = pages * rustix::param::page_size() as u64;
    setrlimit(Resource::As, Rlimit { current: Some(used + (1 << 20)), ..before }).unwrap();
    // These take the stacks that the C library has kept from the parent's threads.
    while std::thread::Builder::new().spawn(|| std::thread::sleep(Duration::MAX)).is_ok() {}
    work();
    setrlimit(Resource::As, before).unwrap();
}

#[test]
fn a_child_that_cannot_start_a_thread_joins_when_it_can() {
    alone(|| {
        let redis = Redis::start();
        let eventual = joined(patient(&redis.url(), PLENTY));
        let strict = joined(patient(&redis.url(), PLENTY).name("strict").mode(Mode::Strict));
        let permits = InFlight::builder(1).name("jobs").store(redis.url()).timeout(PATIENCE);
        let permits = permits.build().unwrap();
        let child = fork(|| {
            without_threads(|| {
                assert_eq!(strict.check("k", 1).reason, Some(Reason::StoreUnreachable));
                assert!(!permits.acquire("k", Duration::ZERO).is_granted());
                assert_eq!(admitted(&eventual, "k", 3), 3);
            });
            wait_until("the child joins", || strict.allow("k"));
            wait_until("it gets a permit", || permits.acquire("k", Duration::ZERO).is_granted());
        });
        child.finish();
        assert_eq!((stored(&redis), stored_by(&redis, "strict")), (3, 1));
    });
}

/// To a child in a time namespace whose boot clock is ahead, the machine has slept since the fork.
#[test]
fn windows_buckets_and_blocks_go_on_while_the_machine_sleeps() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let stores = ["memory://".into(), format!("shm://{}/store", folder.path().display())];
        let build = |(store, algorithm)| {
            let builder = Limiter::builder("1/day").name("api").store(store).algorithm(algorithm);
            builder.build().unwrap()
        };
        let each = stores.iter().flat_map(|store| Algorithm::ALL.map(|by| (store, by)));
        let limiters: Vec<_> = each.map(build).collect();
        for limiter in &limiters {
            assert!(limiter.allow("k"));
            limiter.block("blocked", Duration::from_secs(3600)).unwrap();
        }
        with_one_thread(|| {
            const NEW_TIME: i32 = 0x80;
            // SAFETY: `unshare` takes no pointers.
            let unshare = |flags| unsafe { libc::unshare(flags) } == 0;
            if !unshare(NEW_TIME) && !unshare(NEW_TIME | libc::CLONE_NEWUSER) {
                return println!("skipped: this process may not make a time namespace");
            }
            std::fs::write("/proc/self/timens_offsets", "boottime 172800 0").unwrap();
            let woken = fork(|| {
                // Waking takes longer than a tick of the coarse clock.
                std::thread::sleep(Duration::from_millis(40));
                for limiter in &limiters {
                    assert!(limiter.allow("k") && limiter.allow("blocked"), "{limiter:?}");
                }
            });
            woken.finish();
        });
    });
}
