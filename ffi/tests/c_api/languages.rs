use tidegate::Limiter;
use tidegate_testkit::{PATIENCE, Redis, wait_until};

use crate::running::{Running, command};
use crate::stored;
use crate::toolchain::{program, program_source, source};

/// Each process spends 3 of 9 on two keys, spelled as its language would, and at once sees both full.
#[test]
fn rust_c_and_python_are_one_node() {
    let redis = Redis::start();
    let python = source("../target/venv/bin/python");
    assert!(python.exists(), "{python:?} is missing; tests/run makes it and installs the package");
    let mut others = [
        Running::start(command(program("stores.c")).args(["share", &redis.url()])),
        Running::start(command(python).arg(program_source("share.py")).arg(redis.url())),
    ];
    let limiter = Limiter::builder("9/366 days").name("shared").store(redis.url());
    let limiter = limiter.timeout(PATIENCE).build().unwrap();
    for _ in 0..3 {
        assert!(limiter.allow("clé") && limiter.allow(42));
    }

    let [c, python] = &mut others;
    c.on("spent", || {
        python.on("spent", || {
            assert!(!limiter.peek("clé", 1).allowed && !limiter.peek(42, 1).allowed);
            // After a change of leader, the host can count as two nodes until a heartbeat.
            wait_until("three processes run as one node", || {
                let stats = limiter.stats();
                (stats.processes, stats.nodes) == (3, 1)
            });
        });
    });
    others.into_iter().for_each(Running::succeeds);
    limiter.flush(PATIENCE).unwrap();
    assert_eq!(stored(&redis, "shared"), 18);
}
