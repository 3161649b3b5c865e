//! Processes that share one table, and so are one node.

use std::os::unix::fs::MetadataExt;

use tidegate_testkit::{Cluster, Distant, Sentinel};

use super::processes::{Fork, alone, fork, program, ready, say};
use super::*;

fn on_host(url: &str, rate: &str) -> Builder {
    steady(url, rate).node(NodeScope::Host)
}

/// Numbers that forked children share.
fn shared_numbers() -> &'static [AtomicU64; 16] {
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
    // SAFETY: the mapping is new, zeroed, large enough and never unmapped.
    unsafe { &*libc::mmap(std::ptr::null_mut(), 4096, access, flags, -1, 0).cast() }
}

/// The addresses of this process's System V segments.
fn segments() -> Vec<std::ops::Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let range = |line: &str| {
        let mut ends = line.split(['-', ' ']).map(|it| usize::from_str_radix(it, 16).unwrap());
        ends.next().unwrap()..ends.next().unwrap()
    };
    maps.lines().filter(|line| line.contains("/SYSV")).map(range).collect()
}

#[test]
fn processes_that_start_apart_and_together_are_exact() {
    let worker = program(|arguments| {
        ready();
        let limiter = joined(on_host(arguments[0], "100/366 days"));
        say(admitted(&limiter, "k", 100));
        ready();
        wait_until("all have joined", || limiter.stats().processes == 6);
        say(format!("{:?}", (limiter.stats().nodes, limiter.stats().alone_because)));
        ready();
    });
    let redis = Redis::start();
    let mut workers = [(); 6].map(|()| worker.start(&[&redis.url()]));
    workers.iter_mut().for_each(|worker| worker.go());
    assert_eq!(workers.iter_mut().map(|it| it.says().parse::<u64>().unwrap()).sum::<u64>(), 100);
    for worker in &mut workers {
        worker.go();
        let [_, stats, _] = [(); 3].map(|()| worker.says());
        assert!(stats.ends_with(", None)"), "{stats}");
    }
    let other_host = joined(patient(&redis.url(), "100/366 days"));
    wait_until("the fleet has two nodes", || other_host.stats().nodes == 2);
    workers.iter_mut().for_each(|worker| worker.go());
    workers.iter_mut().for_each(|worker| _ = worker.finish());
    assert_eq!(stored(&redis), 100);
}

#[test]
fn remaining_falls_by_one_whichever_limiter_is_asked() {
    let redis = Redis::start();
    for algorithm in Algorithm::ALL {
        let builder = on_host(&redis.url(), "1000/366 days").algorithm(algorithm);
        let limiters = [(); 4].map(|()| joined(builder.clone()));
        let remaining: Vec<_> =
            (0..8).map(|turn| limiters[turn % 4].check("k", 1).remaining).collect();
        assert_eq!(remaining, Vec::from_iter((992..1000).rev()), "{algorithm}");
    }
}

#[test]
fn a_worker_that_starts_in_an_outage_knows_what_its_host_knows() {
    let worker = program(|arguments| {
        ready();
        let limiter = on_host(arguments[0], TEN).build().unwrap();
        say(format!("{} {}", admitted(&limiter, "used", 10), limiter.stats().connected));
    });
    let redis = Redis::start();
    let first = joined(on_host(&redis.url(), TEN));
    assert_eq!(admitted(&first, "used", 7), 7);
    redis.kill();
    wait_until("the host is in an outage", || !first.stats().connected);
    let mut second = worker.start(&[&redis.url()]);
    second.go();
    assert_eq!(second.says(), "3 false");
    second.finish();
    redis.restart_empty();
    wait_until("the store has the cost of both", || stored(&redis) == 10);
}

#[test]
fn a_follower_refunds_resets_blocks_and_flushes_through_its_leader() {
    let redis = Redis::start();
    let builder = patient(&redis.url(), TEN).node(NodeScope::Host);
    let [leader, follower] = [(); 2].map(|()| joined(builder.clone()));
    let other_host = joined(steady(&redis.url(), TEN));
    assert_eq!(admitted(&follower, "k", 11), 10);
    flush(&follower);
    assert_eq!(stored(&redis), 10);
    follower.refund("k", 3).unwrap();
    flush(&follower);
    assert_eq!((stored(&redis), leader.peek("k", 1).remaining), (7, 3));
    follower.reset("k").unwrap();
    assert_eq!((stored(&redis), leader.peek("k", 1).remaining), (0, 10));
    follower.block("bad", Duration::from_secs(3600)).unwrap();
    assert!(!leader.allow("bad"));
    wait_until("the other host has the block", || !other_host.peek("bad", 1).allowed);
    assert_eq!(admitted(&other_host, "theirs", 10), 10);
    wait_until("the host hears of the other", || !follower.peek("theirs", 1).allowed);
}

/// Each leader closes in turn, and the next must send what the host has admitted since.
fn leaders_come_and_go(url: &str, stored: impl Fn() -> u64) {
    let limiters = [(); 3].map(|()| joined(on_host(url, TEN)));
    let other_host = joined(patient(url, TEN));
    for leader in &limiters {
        for key in 0..500 {
            assert!(limiters[2].check(key, 3).allowed);
        }
        limiters[2].refund(0, 1).unwrap();
        leader.close().unwrap();
    }
    assert_eq!(stored(), 500 * 9 - 3);
    assert_eq!([0, 499].map(|key| other_host.usage(key).unwrap()[0].used), [6, 9]);
}

#[test]
fn a_host_hands_over_on_a_cluster() {
    let cluster = Cluster::start();
    let stored_on = |node: &Redis| -> u64 {
        let mut connection = node.connection();
        let count = |key| redis::cmd("GET").arg(key).query::<u64>(&mut connection).unwrap();
        counters(node, "api").iter().map(count).sum()
    };
    leaders_come_and_go(&cluster.url(), || cluster.nodes().iter().map(stored_on).sum());
}

#[test]
fn a_host_hands_over_behind_sentinel() {
    let sentinel = Sentinel::start();
    leaders_come_and_go(&sentinel.url(), || stored(sentinel.primary()));
}

#[test]
fn a_host_hands_over_far_from_redis() {
    let redis = Redis::start();
    let link = Distant::start(&redis, Duration::from_millis(20));
    leaders_come_and_go(&link.url(), || stored(&redis));
}

#[test]
fn a_followers_reset_is_not_undone_by_a_ban_that_its_leader_sends_later() {
    let redis = Redis::start();
    let builder =
        on_host(&redis.url(), "1/366 days").max_keys(100_000).ban(Duration::from_secs(3600));
    let builder = builder.sync_interval(Duration::from_secs(3600));
    let [leader, follower] = [(); 2].map(|()| joined(builder.clone()));
    redis.freeze();
    assert!((0..10_000_u64).all(|key| follower.allow(key) && !follower.allow(key)));
    let reset = follower.reset_async(9_000);
    redis.thaw();
    finish(reset).unwrap();
    flush(&leader);
    let admin = tidegate::admin::Admin::open(&redis.url(), PATIENCE).unwrap();
    let is_banned = |key: u64| !admin.status("api", key).unwrap()[0].blocked_for.is_zero();
    assert_eq!([8_999, 9_000, 9_999].map(is_banned), [true, false, true]);
    assert!(leader.allow(9_000));
}

#[test]
fn the_last_to_close_sends_all_and_ends_the_table() {
    let redis = Redis::start();
    let builder = on_host(&redis.url(), PLENTY).sync_interval(Duration::from_secs(3600));
    let limiters = [(); 3].map(|()| joined(builder.clone()));
    for limiter in &limiters {
        (0..100).for_each(|key| assert!(limiter.allow(key)));
        limiter.close().unwrap();
    }
    assert_eq!(stored(&redis), 300);
    wait_until("the host has gone", || redis.info("connected_clients") == "1");
    assert_eq!(joined(builder).stats().keys, 0);
}

#[test]
fn many_that_close_together_all_succeed_and_lose_nothing() {
    let redis = Redis::start();
    let builder = hasty(&redis.url(), PLENTY).node(NodeScope::Host).timeout(PATIENCE);
    let limiters = [(); 16].map(|()| joined(builder.clone()));
    (0..10_000).for_each(|key| assert!(limiters[0].allow(key)));
    flush(&limiters[0]);
    let barrier = std::sync::Barrier::new(limiters.len());
    std::thread::scope(|scope| {
        for limiter in &limiters {
            scope.spawn(|| {
                assert!(limiter.allow("last"));
                barrier.wait();
                limiter.close().unwrap();
            });
        }
    });
    assert_eq!(stored(&redis), 10_016);
}

#[test]
fn a_table_of_any_size_is_shared_and_fills_up() {
    let redis = Redis::start();
    for max_keys in [1, 100, 14_000, 14_600, 1_000_000, 100_000_000] {
        let builder = on_host(&redis.url(), "9/366 days; 9/365 days burst 9").max_keys(max_keys);
        let builder = builder.sync_interval(Duration::from_secs(3600));
        let [first, second] = [(); 2].map(|()| joined(builder.clone()));
        let keys = 2 * max_keys.min(10_000) as u64;
        (0..keys).for_each(|key| _ = first.peek(key, 1).allowed && first.allow(key));
        let stats = second.stats();
        assert_eq!((stats.alone_because, stats.last_error), (None, None), "{max_keys}");
        assert!(stats.keys >= keys.min(max_keys as u64), "{max_keys}: {}", stats.keys);
    }
}

#[test]
fn limiters_that_differ_have_tables_of_their_own() {
    let redis = Redis::start();
    let builder = || on_host(&redis.url(), PLENTY);
    let first = joined(builder());
    assert!(first.allow("k"));
    assert_eq!(joined(builder()).stats().keys, 1);
    let elsewhere = format!("redis://127.0.0.1:{}/1", redis.port());
    for other in [
        builder().name("other"),
        builder().max_keys(1000),
        builder().reveal_keys(true),
        builder().on_outage(OnOutage::Deny),
        builder().store(elsewhere),
    ] {
        assert_eq!(joined(other).stats().keys, 0);
    }
    let because = |builder| joined(builder).stats().alone_because.unwrap();
    assert_eq!(because(builder().node(NodeScope::Process)), "node is set to process");
    assert_eq!(because(builder().mode(Mode::Strict)), "in this mode each process asks the store");
}

#[test]
fn limiters_share_the_windows_that_they_have_in_common() {
    let redis = Redis::start();
    let (one, both) = ("10/366 days", "4/365 days; 10/366 days");
    let other_host = joined(patient(&redis.url(), both));
    assert_eq!(admitted(&other_host, "theirs", 4), 4);
    flush(&other_host);
    let [leader, follower] =
        [one, both].map(|rate| joined(patient(&redis.url(), rate).node(NodeScope::Host)));
    assert!(!follower.peek("theirs", 1).allowed, "the leader reads the records of the new window");
    assert_eq!([admitted(&follower, "k", 9), admitted(&leader, "k", 9)], [4, 6]);
    assert!(follower.check("new", 2).allowed);
    flush(&follower);
    let used = |key| Vec::from_iter(other_host.usage(key).unwrap().iter().map(|it| it.used));
    assert_eq!([used("k"), used("new")], [[4, 10], [2, 2]]);
    other_host.close().unwrap();

    let admin = tidegate::admin::Admin::open(&redis.url(), PATIENCE).unwrap();
    let windows = || admin.status("api", "k").unwrap().len();
    wait_until("the host is one node with both", || leader.stats().nodes == 1 && windows() == 2);
    admin.override_rate("api", "new", "7/365 days", Duration::from_secs(3600)).unwrap();
    wait_until("the follower has the override", || follower.peek("new", 1).remaining == 5);
    assert!(follower.allow("last"));
    follower.close().unwrap();
    wait_until("the fleet is no longer told of its window", || windows() == 1);
    leader.close().unwrap();
    let later = joined(patient(&redis.url(), both));
    assert!(later.usage("last").unwrap().iter().all(|it| it.used == 1));
}

#[test]
fn a_bucket_drains_at_the_limit_last_applied_to_it_whatever_the_leaders_is() {
    // The leader has the bucket with a lower limit, or only another window.
    for leaders_rate in ["1/hour", TEN] {
        let redis = Redis::start();
        let [_leader, follower] = [leaders_rate, "2/hour"].map(|rate| {
            joined(
                patient(&redis.url(), rate).algorithm(Algorithm::TokenBucket).node(NodeScope::Host),
            )
        });
        follower.set_rate("360000/hour").unwrap();
        assert!(follower.check("k", 50).allowed);
        flush(&follower);
        wait_until("the bucket has drained", || follower.peek("k", 360_000).allowed);
        assert!(follower.allow("k"));
        flush(&follower);
        assert!(follower.peek("k", 359_999).allowed, "beside {leaders_rate}");
        let admin = tidegate::admin::Admin::open(&redis.url(), PATIENCE).unwrap();
        let rates = || admin.list().unwrap().remove(0).nodes.remove(0).rates;
        if leaders_rate == TEN {
            wait_until("the fleet is told", || rates().iter().any(|it| it.0.limit() == 360_000));
        }
    }
}

#[test]
fn a_workers_lower_limit_does_not_lower_its_burst() {
    let redis = Redis::start();
    let [leader, follower] = ["600/hour", "100/hour burst 600"].map(|rate| {
        joined(patient(&redis.url(), rate).algorithm(Algorithm::TokenBucket).node(NodeScope::Host))
    });
    assert!(follower.check("k", 600).allowed);
    flush(&follower);
    assert_eq!(leader.stats().overshoot, 0);
}

#[test]
fn an_unused_bucket_keeps_no_trace_of_a_former_limit() {
    let redis = Redis::start();
    let builder = patient(&redis.url(), "36000/hour").algorithm(Algorithm::TokenBucket);
    let limiter = joined(builder.node(NodeScope::Host));
    assert!(limiter.allow("k"));
    flush(&limiter);
    wait_until("the bucket has drained", || limiter.peek("k", 36_000).allowed);
    limiter.set_rate("72000/hour").unwrap();
    limiter.reset("k").unwrap();
    let admin = tidegate::admin::Admin::open(&redis.url(), PATIENCE).unwrap();
    let limit = || admin.list().unwrap()[0].nodes[0].rates[0].0.limit();
    wait_until("the fleet is told", || limit() == 72_000);
    assert_eq!(admin.status("api", "k").unwrap()[0].rate.limit(), 72_000);
}

#[test]
fn a_month_ends_on_the_billing_day_last_applied_to_it_whatever_the_leaders_is() {
    let redis = Redis::start();
    let [_leader, follower] = ["10/month from day 3", "10/month from day 17"]
        .map(|rate| joined(patient(&redis.url(), rate).node(NodeScope::Host)));
    assert!(follower.check("k", 3).allowed);
    flush(&follower);
    let admin = tidegate::admin::Admin::open(&redis.url(), PATIENCE).unwrap();
    let status = admin.status("api", "k").unwrap().remove(0);
    assert_eq!((status.used, status.rate.to_string()), (3, "10/month from day 17".into()));
}

#[test]
fn a_ban_in_an_outage_reaches_the_fleet_after_another_window_has_come() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let other_host = joined(patient(&redis.url(), PLENTY));
    let with_bans = |rate| on_host(&proxy.url(), rate).ban(Duration::from_secs(3600));
    let leader = joined(with_bans(TEN).timeout(Duration::from_secs(1)));
    proxy.black_hole();
    assert_eq!(admitted(&leader, "k", 11), 10);
    // This moves the ban into the leader's own queue.
    assert!(leader.flush(Duration::from_millis(300)).is_err());
    let _follower = with_bans("5/365 days").timeout(Duration::from_millis(300)).build().unwrap();
    proxy.heal();
    wait_until("the other host has the ban", || !other_host.peek("k", 1).allowed);
}

#[test]
fn limiters_whose_windows_find_no_place_share_with_their_like() {
    let redis = Redis::start();
    let with_days = |days: u32| joined(on_host(&redis.url(), &format!("5/{days} days")));
    let earlier = Vec::from_iter((301..=308).map(with_days));
    assert!(earlier.iter().all(|it| it.allow("k")));
    let [first, second] = [366, 366].map(with_days);
    assert_eq!([admitted(&first, "k", 3), admitted(&second, "k", 3)], [3, 2]);
    assert_eq!(second.stats().alone_because, None);
    wait_until("they are two nodes", || second.stats().nodes == 2);
    earlier.iter().chain([&second]).for_each(flush);
    assert_eq!(stored(&redis), 8 + 5);
}

/// `TIDEGATE_TEST_BLOWS` asks for a longer run.
#[test]
fn no_count_is_lost_or_doubled_when_processes_are_killed_and_stopped() {
    alone(|| {
        let blows = std::env::var("TIDEGATE_TEST_BLOWS").map_or(90, |it| it.parse().unwrap());
        let redis = Redis::start();
        let proxy = Proxy::start(&redis);
        let builder =
            on_host(&proxy.url(), PLENTY).max_keys(1 << 20).timeout(Duration::from_secs(1));
        let builder = builder.sync_interval(Duration::from_millis(20));
        let [admitted, rounds, ..] = shared_numbers();
        let worker = || {
            fork(|| {
                let limiter = builder.clone().build().unwrap();
                loop {
                    // The keys spread as the run goes on, so the table grows throughout.
                    let keys = 100 + 50 * rounds.load(SeqCst);
                    for _ in 0..20 {
                        let is_admitted = limiter.allow(fastrand::u64(..keys));
                        admitted.fetch_add(is_admitted.into(), SeqCst);
                    }
                    let _ = limiter.flush(Duration::from_millis(1));
                }
            })
        };
        // One that is stopped keeps the table, and leaves the others to lead.
        let keeper = fork(|| {
            let limiter = joined(builder.clone());
            rounds.store(1, SeqCst);
            wait_for_the_end(rounds);
            wait_until("all is sent", || limiter.flush(PATIENCE).is_ok());
        });
        wait_until("the keeper has joined", || rounds.load(SeqCst) == 1);
        keeper.stop();
        let mut workers: Vec<Fork> = (0..4).map(|_| worker()).collect();
        let mut killed = 0;
        for blow in 0..blows {
            rounds.fetch_add(1, SeqCst);
            std::thread::sleep(Duration::from_micros(fastrand::u64(..60_000)));
            // The oldest leads.
            let victim = if fastrand::u8(..4) == 0 { 0 } else { fastrand::usize(1..4) };
            match blow % 15 {
                0 => proxy.arm(Fault::CutBeforeReply, "!sequence"),
                1 => workers[0].stop(),
                2 => workers[victim].stop(),
                // Long enough for another to take over from one that is stopped.
                3 => std::thread::sleep(Duration::from_millis(800)),
                4 => workers.iter().for_each(Fork::resume),
                _ => {
                    workers.remove(victim).kill();
                    workers.push(worker());
                    killed += 1;
                }
            }
        }
        killed += workers.drain(..).map(Fork::kill).count() as u64;
        assert!(proxy.fired() > 0 && stored(&redis) > 0, "the workers sent nothing");
        rounds.store(0, SeqCst);
        keeper.resume();
        keeper.finish();
        let (admitted, stored) = (admitted.load(SeqCst), stored(&redis));
        assert!((admitted..=admitted + killed).contains(&stored), "{admitted} {stored} {killed}");
    });
}

fn wait_for_the_end(rounds: &AtomicU64) {
    // SAFETY: it takes no pointers. A long run outlasts the alarm.
    unsafe { libc::alarm(0) };
    while rounds.load(SeqCst) != 0 {
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn another_takes_over_from_a_leader_that_is_killed_or_stopped() {
    alone(|| {
        for is_killed in [true, false] {
            let (redis, [step, ..]) = (Redis::start(), shared_numbers());
            let leader = fork(|| {
                let limiter = joined(on_host(&redis.url(), PLENTY));
                assert!(limiter.check("k", 5).allowed);
                step.store(5, SeqCst);
                wait_for_the_end(step);
                admitted(&limiter, "k", 1);
            });
            wait_until("the leader has joined", || step.load(SeqCst) == 5);
            leader.stop();
            let stopped = if is_killed { (leader.kill(), None).1 } else { Some(leader) };
            let next = fork(|| {
                let limiter = joined(on_host(&redis.url(), PLENTY));
                admitted(&limiter, "k", 2);
                flush(&limiter);
            });
            next.finish();
            step.store(0, SeqCst);
            if let Some(leader) = stopped {
                assert_eq!(stored(&redis), 7);
                leader.resume();
                leader.finish();
                assert_eq!(stored(&redis), 8);
            } else {
                // Its table ended with it, and with that whatever it had not sent.
                assert!([2, 7].contains(&stored(&redis)));
            }
        }
    });
}

#[test]
fn a_process_that_may_not_share_works_alone_and_says_why() {
    alone(|| {
        let redis = Redis::start();
        for call in [libc::SYS_shmget, libc::SYS_shmat, libc::SYS_shmctl] {
            let child = fork(|| {
                forbid(call);
                let limiter = joined(on_host(&redis.url(), TEN));
                let because = limiter.stats().alone_because.unwrap();
                assert!(because.contains("failed: Operation not permitted"), "{because}");
                assert_eq!(admitted(&limiter, &call.to_string(), 11), 10);
            });
            child.finish();
        }
        assert_eq!(stored(&redis), 30);
    });
}

/// Has seccomp fail one system call in this process.
fn forbid(call: libc::c_long) {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    // SAFETY: the filter outlives the call, which copies it.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter), 0);
    }
}

fn give_up_root() {
    // SAFETY: they take no pointers.
    unsafe {
        assert_eq!(libc::setuid(65_534), 0);
        // The change of user has cleared this, and a failed test must leave no process behind.
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
    }
}

#[test]
fn only_its_own_user_has_a_hosts_table() {
    alone(|| {
        let (redis, [step, ..]) = (Redis::start(), shared_numbers());
        let builder = on_host(&redis.url(), PLENTY);
        let is_root = std::fs::metadata("/proc/self").unwrap().uid() == 0;
        // It comes first, and stays.
        let stranger = is_root.then(|| {
            fork(|| {
                give_up_root();
                let limiter = joined(builder.clone());
                step.store(admitted(&limiter, "theirs", 1), SeqCst);
                wait_for_the_end(step);
                assert_eq!((limiter.stats().keys, limiter.stats().processes), (1, 1));
            })
        });
        wait_until("the stranger has joined", || !is_root || step.load(SeqCst) == 1);
        let limiter = joined(builder);
        assert!(limiter.allow("ours"));
        let stats = limiter.stats();
        assert_eq!((stats.keys, stats.processes, stats.alone_because), (1, 1, None));
        let (listing, own) =
            (std::fs::read_to_string("/proc/sysvipc/shm").unwrap(), std::process::id());
        let rows = listing.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        let made: Vec<_> = rows.filter(|row| row[4] == own.to_string()).map(|row| row[2]).collect();
        // For its owner alone, and marked for removal.
        assert!(!made.is_empty() && made.iter().all(|mode| *mode == "1600"), "{made:?}");
        step.store(0, SeqCst);
        match stranger {
            Some(stranger) => stranger.finish(),
            None => eprintln!("skipped: a second user's limiter, as only root can start one"),
        }
    });
}

#[test]
fn a_process_that_changes_user_joins_anew() {
    if std::fs::metadata("/proc/self").unwrap().uid() != 0 {
        return eprintln!("skipped: a change of user, as only root can make one");
    }
    alone(|| {
        let (redis, [step, total, ..]) = (Redis::start(), shared_numbers());
        let builder = patient(&redis.url(), TEN).node(NodeScope::Host);
        let neighbour = fork(|| {
            give_up_root();
            let limiter = joined(builder.clone());
            step.store(admitted(&limiter, "theirs", 1), SeqCst);
            wait_for_the_end(step);
            assert_eq!(limiter.peek("k", 1).remaining, 0);
        });
        wait_until("the other user's process has joined", || step.load(SeqCst) == 1);
        let parent = joined(builder.clone());
        assert_eq!(admitted(&parent, "k", 3), 3);
        flush(&parent);
        let of_root = segments().into_iter().max_by_key(ExactSizeIterator::len).unwrap();
        let worker = fork(|| {
            // As in Python, it joins before the server drops its privileges.
            parent.after_fork();
            let (plan, reserved) = (parent.with_rate(PLENTY).unwrap(), parent.reserve("r", 5));
            parent.set_rate("12/366 days").unwrap();
            give_up_root();
            wait_until("it has let go of root's table", || {
                total.fetch_add(admitted(&plan, "busy", 10), SeqCst);
                !segments().contains(&of_root)
            });
            wait_until("it is with the other process", || parent.stats().processes == 2);
            wait_until("it knows what root admitted", || parent.peek("k", 1).remaining == 9);
            assert_eq!(admitted(&parent, "k", 10), 9);
            assert!(tidegate::check_all(&[(&parent, "pair", 1), (&plan, "plan", 20)]).allowed);
            reserved.settle(2).unwrap();
            parent.block("bad", Duration::from_secs(3600)).unwrap();
            assert!(!plan.allow("bad") && parent.stats().last_error.is_none());
            flush(&parent);
        });
        worker.finish();
        wait_until("root's host is a node apart", || {
            (parent.stats().processes, parent.stats().nodes) == (1, 2)
        });
        flush(&parent);
        assert_eq!(stored(&redis), 1 + 12 + 1 + 20 + 2 + total.load(SeqCst));
        step.store(0, SeqCst);
        neighbour.finish();
    });
}

#[test]
fn a_call_that_is_out_during_a_change_of_user_gets_its_answer() {
    if std::fs::metadata("/proc/self").unwrap().uid() != 0 {
        return eprintln!("skipped: a change of user, as only root can make one");
    }
    alone(|| {
        let redis = Redis::start();
        let proxy = Proxy::start(&redis);
        let parent = joined(patient(&proxy.url(), TEN).node(NodeScope::Host));
        assert_eq!(admitted(&parent, "k", 3), 3);
        flush(&parent);
        proxy.arm(Fault::DelayReply(Duration::from_secs(2)), ":api:f:");
        let worker = fork(|| {
            give_up_root();
            assert_eq!(parent.usage("k").unwrap()[0].used, 3);
        });
        worker.finish();
        assert_eq!(proxy.fired(), 1);
    });
}

#[test]
fn damage_to_the_shared_memory_hangs_and_crashes_nothing() {
    alone(|| {
        let redis = Redis::start();
        for seed in 0..6 {
            let child = fork(|| {
                let builder = on_host(&redis.url(), "10/366 days; 5/second").name(seed.to_string());
                let builder = builder.timeout(Duration::from_millis(100));
                let limiter = builder.clone().build().unwrap();
                (0..500).for_each(|key| _ = limiter.allow(key));
                // The largest is the limiter's. The other is the process registry, which other tests use.
                let table = segments().into_iter().max_by_key(ExactSizeIterator::len).unwrap();
                scribble(table, &mut fastrand::Rng::with_seed(seed));
                for limiter in [Ok(limiter), builder.build()].iter().flatten() {
                    (0..1000).for_each(|key| _ = limiter.allow(key));
                    (0..20).for_each(|key| _ = limiter.refund(key, 1));
                    let _ = (limiter.flush(Duration::from_millis(100)), limiter.stats());
                }
            });
            child.finish();
        }
    });
}

/// Overwrites words at random, in the pages that are in use.
fn scribble(memory: std::ops::Range<usize>, dice: &mut fastrand::Rng) {
    let mut is_used = vec![0u8; memory.len().div_ceil(4096)];
    // SAFETY: the range is mapped, and there is a byte for each of its pages.
    unsafe { libc::mincore(memory.start as *mut _, memory.len(), is_used.as_mut_ptr()) };
    let one_in = 1 << dice.u32(1..7);
    for (page, _) in is_used.iter().enumerate().filter(|(_, it)| **it & 1 == 1) {
        for word in 0..512 {
            if dice.u32(..one_in) == 0 {
                let value = dice.u64(..) >> dice.u32(..64);
                // SAFETY: the word is in the mapping, which is used only through atomics.
                unsafe { AtomicU64::from_ptr((memory.start + 4096 * page + 8 * word) as *mut _) }
                    .store(value, SeqCst);
            }
        }
    }
}
