//! Blocks and an operator's controls, on a Redis that fails, forgets or is damaged.

use tidegate::ManualClock;
use tidegate::admin::{Admin, TopOptions};
use tidegate_testkit::Cluster;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

fn is_blocked(limiter: &Limiter, key: impl tidegate::Key) -> bool {
    limiter.peek(key, 1).reason == Some(Reason::Blocked)
}

fn records_of(name: &str) -> String {
    format!("tidegate:1:{{14}}:{name}:controls")
}

#[test]
fn controls_hold_through_an_outage_and_return_to_a_redis_that_lost_them() {
    let redis = Redis::start();
    let build = || hasty(&redis.url(), TEN).name("controls-outage").ban(HOUR);
    let (nodes, admin) =
        ([(); 4].map(|()| joined(build())), Admin::open(&redis.url(), PATIENCE).unwrap());
    admin.block("controls-outage", "blocked", HOUR).unwrap();
    admin.override_rate("controls-outage", "vip", "900/366 days", HOUR).unwrap();
    admin.set_rate("controls-outage", "20/366 days", HOUR).unwrap();
    let has_all = |node: &Limiter| {
        is_blocked(node, "blocked")
            && [node.peek("vip", 1).limit, node.peek("k", 1).limit] == [900, 20]
    };
    wait_until("every node has them", || nodes.iter().all(has_all));
    let is_logged =
        |line: &String| line.contains("by an operator's order, the rate is 20/366 days until 20");
    wait_until("every node logs it", || {
        logs::of(&nodes[0]).iter().filter(|it| is_logged(it)).count() == 4
    });

    redis.kill();
    wait_until("the outage is declared", || nodes.iter().all(|node| !node.stats().connected));
    assert!(nodes.iter().all(has_all));
    assert_eq!(admitted(&nodes[0], "banned", 30), 20);
    let error = nodes[1].block("meanwhile", HOUR).unwrap_err().to_string();
    assert!(error.contains("still being sent") && is_blocked(&nodes[1], "meanwhile"), "{error}");

    redis.restart_empty();
    let has_more = |node: &Limiter| {
        has_all(node) && is_blocked(node, "banned") && is_blocked(node, "meanwhile")
    };
    wait_until("every node has the new ones", || nodes.iter().all(has_more));
    wait_until("Redis has them again", || {
        admin.controls("controls-outage").is_ok_and(|it| it.len() == 5)
    });
    assert!(has_more(&build().timeout(PATIENCE).build().unwrap()));
}

#[test]
fn a_node_that_was_cut_off_hears_what_was_lifted() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let (near, far) = (joined(patient(&redis.url(), TEN)), joined(hasty(&proxy.url(), TEN)));
    near.block("freed", HOUR).unwrap();
    wait_until("it has the block", || is_blocked(&far, "freed"));
    proxy.black_hole();
    near.reset("freed").unwrap();
    near.block("new", HOUR).unwrap();
    // So that no notice is left to tell of it.
    redis.query::<u64>(&["DEL", "tidegate:1:{14}:!news"]);
    proxy.heal();
    proxy.cut_all();
    proxy.heal();
    wait_until("it has caught up", || !is_blocked(&far, "freed") && is_blocked(&far, "new"));
}

#[test]
fn a_reset_lifts_a_block_that_was_held_up_with_it() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let build = || joined(patient(&redis.url(), TEN).clock(&clock));
    let node = build();
    // Counts can still be stored, and so the reset gets as far as lifting the block.
    redis.query::<()>(&["SET", &records_of("api"), "in the way"]);
    let (block, mut reset) = (node.block_async("k", HOUR), pin!(node.reset_async("k")));
    wait_until("the key is free here", || {
        poll(reset.as_mut()).is_none() && !is_blocked(&node, "k")
    });
    clock.advance(Duration::from_secs(10));
    redis.query::<()>(&["DEL", &records_of("api")]);
    assert_eq!([finish(block), finish(reset)], [Ok(()), Ok(())]);
    assert!(node.allow("k") && build().allow("k"));
}

#[test]
fn a_damaged_control_is_reported_and_ignored() {
    let redis = Redis::start();
    let build = || joined(patient(&redis.url(), TEN).name("damaged-control"));
    let (_first, admin) = (build(), Admin::open(&redis.url(), PATIENCE).unwrap());
    for key in ["garbled", "other window", "whole"] {
        admin.override_rate("damaged-control", key, "900/366 days", HOUR).unwrap();
    }
    let rewrite = "local it = redis.call('HGET', KEYS[1], '2') \
                   redis.call('HSET', KEYS[1], '1', 'junk', '2', it:sub(1, 41) .. '900/second')";
    redis.query::<()>(&["EVAL", rewrite, "1", &records_of("damaged-control")]);
    let node = build();
    assert_eq!(
        ["garbled", "other window", "whole"].map(|key| node.peek(key, 1).limit),
        [10, 10, 900]
    );
    wait_for_error(&node, "control in the store is ignored");
    assert_eq!(admin.controls("damaged-control").unwrap().len(), 2);
    admin.override_rate("damaged-control", "garbled", "50/366 days", HOUR).unwrap();
    wait_until("it can be set again", || node.peek("garbled", 1).limit == 50);
}

#[test]
fn a_block_is_stored_whole_whichever_command_fails() {
    let redis = Redis::start();
    let rewriter = Rewriter::to_port(redis.port());
    let (node, witness) =
        (joined(patient(&rewriter.url(), TEN)), joined(patient(&redis.url(), TEN)));
    let fails = |nth: &usize| {
        rewriter.fail_command(*nth, "api:controls");
        node.block(*nth as u64, HOUR).unwrap();
        wait_until("the other node has it", || is_blocked(&witness, *nth as u64));
        redis.query::<bool>(&["DEL", Rewriter::FAILED]) && *nth < 40
    };
    let blocks = (1..).take_while(fails).count() + 1;
    let listed = Admin::open(&redis.url(), PATIENCE).unwrap().controls("api").unwrap();
    assert!(blocks > 8 && listed.len() == blocks, "{blocks}: {listed:?}");
    assert!(redis.query::<i64>(&["PTTL", &records_of("api")]) > 0);
}

#[test]
fn ten_thousand_blocks_reach_a_new_node_and_bans_that_are_over_leave_redis() {
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let build = || patient(&redis.url(), "1/day").clock(&clock).ban(Duration::from_secs(1));
    let node = joined(build());
    let blocking: Vec<_> = (0..10_000_u64).map(|key| node.block_async(key, 24 * HOUR)).collect();
    blocking.into_iter().for_each(|block| finish(block).unwrap());
    for round in 0..20 {
        (0..2000).for_each(|key| _ = admitted(&node, &format!("{round}-{key}"), 2));
        flush(&node);
        clock.advance(Duration::from_secs(100));
    }
    // Two fields for each record.
    assert!(redis.query::<u64>(&["HLEN", &records_of("api")]) < 2 * 25_000);
    let late = build().build().unwrap();
    assert!((0..10_000_u64).all(|key| is_blocked(&late, key)) && !is_blocked(&late, "0-0"));
}

#[test]
fn a_verbs_own_control_goes_ahead_of_a_hundred_thousand_bans() {
    let redis = Redis::start();
    let node = joined(patient(&redis.url(), "1/366 days").max_keys(200_000).ban(HOUR));
    redis.freeze();
    assert!((0..100_000_u64).all(|key| node.allow(key) && !node.allow(key)));
    // The second has a longer ban waiting, which must not be lost for being overtaken.
    let blocks = [node.block_async("new", HOUR), node.block_async(50_000, HOUR / 60)];
    let reset = node.reset_async(60_000);
    redis.thaw();
    blocks.into_iter().chain([reset]).for_each(|verb| finish(verb).unwrap());
    // Records are numbered as they are stored, and end with who blocked.
    let first_block = "for number = 1, 100000 do local it = redis.call('HGET', KEYS[1], number) \
                       if it and it:byte(-1) == 0 then return number end end";
    let number: u64 = redis.query(&["EVAL", first_block, "1", &records_of("api")]);
    assert!(number < 600, "the block was stored after {number} bans");

    flush(&node);
    let admin = Admin::open(&redis.url(), PATIENCE).unwrap();
    let minutes = |key: u64| admin.status("api", key).unwrap()[0].blocked_for.as_secs() / 60;
    // A flush does not wait for bans that found the queue full.
    wait_until("the last ban is stored", || minutes(99_999) > 30);
    assert!(minutes(50_000) > 30);
    assert_eq!(minutes(60_000), 0);
    assert!(node.allow(60_000));
}

#[test]
fn the_log_keeps_the_last_thousand_changes() {
    let (redis, folder) = (Redis::start(), tempfile::TempDir::new().unwrap());
    for url in [redis.url(), format!("shm://{}/store", folder.path().display())] {
        let (_node, admin) = (joined(patient(&url, TEN)), Admin::open(&url, PATIENCE).unwrap());
        for change in 0..1005 {
            admin.because(&change.to_string()).unwrap().set_dry_run("api", true, HOUR).unwrap();
        }
        let log = admin.log().unwrap();
        assert_eq!((log.len(), log[0].reason.as_deref()), (1000, Some("5")));
    }
}

#[test]
fn no_key_text_is_in_redis_unless_it_is_revealed() {
    let redis = Redis::start_with(&["--rdbcompression", "no"]);
    let admin = Admin::open(&redis.url(), PATIENCE).unwrap();
    let holds = |text: &str| {
        let keys: Vec<Vec<u8>> = redis.query(&["KEYS", "*"]);
        let dump =
            |key: &Vec<u8>| redis::cmd("DUMP").arg(key).query::<Vec<u8>>(&mut redis.connection());
        let all: Vec<u8> =
            keys.iter().flat_map(|key| [key.clone(), dump(key).unwrap()].concat()).collect();
        all.windows(text.len()).any(|it| it == text.as_bytes())
    };
    for (name, reveals) in [("hidden", false), ("shown", true)] {
        let node = joined(patient(&redis.url(), TEN).name(name).ban(HOUR).reveal_keys(reveals));
        for group in [None, Some(24)] {
            let mut all = TopOptions::default();
            (all.admitted, all.addresses, all.group) = (!reveals, true, group);
            admin.top_with(&all).unwrap();
        }
        admin.exempt(name, "exempt-quiet-client", HOUR).unwrap();
        wait_until("it samples", || node.peek("exempt-quiet-client", 11).allowed);
        assert_eq!(admitted(&node, &format!("refused-{name}"), 20), 10);
        assert!(node.allow("quiet-client"));
        node.block("quiet-client", HOUR).unwrap();
        admin.override_rate(name, "quiet-client", "5/366 days", HOUR).unwrap();
        flush(&node);
        assert_eq!((holds(&format!("refused-{name}")), holds("quiet-client")), (reveals, false));
    }
}

#[test]
fn controls_and_top_work_on_a_cluster() {
    let cluster = Cluster::start();
    let (a, b) = (joined(patient(&cluster.url(), TEN)), joined(patient(&cluster.url(), TEN)));
    (0..64_u64).for_each(|key| a.block(key, HOUR).unwrap());
    wait_until("the other node has them", || (0..64_u64).all(|key| is_blocked(&b, key)));
    assert!(!b.allow(7));
    // A node reports by itself.
    let admin = Admin::open(&cluster.url(), PATIENCE).unwrap();
    wait_until("it is in top", || admin.top(None, 5).unwrap().keys.len() == 1);
    assert_eq!(admin.unset_key("api", 7).unwrap().len(), 1);
    wait_until("it is lifted", || !is_blocked(&a, 7));
}
