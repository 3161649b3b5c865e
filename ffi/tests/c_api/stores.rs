//! Shared stores, healthy and not.

use std::time::{Duration, Instant};

use tidegate_testkit::{Port, Redis};

use crate::running::{Running, command, run, valgrind};
use crate::stored;
use crate::toolchain::{program, scratch};

fn scenario(name: &str, store: &str) -> std::process::Command {
    let mut command = command(program("stores.c"));
    command.args([name, store]);
    command
}

#[test]
fn the_verbs_reach_redis_in_every_mode() {
    let redis = Redis::start();
    run(&mut scenario("every_mode", &redis.url()));
    for mode in ["eventual", "leased", "strict"] {
        assert_eq!(stored(&redis, mode), 150, "{mode}");
    }
}

#[test]
fn tls_is_built_in() {
    let redis = Redis::start_tls();
    run(&mut scenario("check_and_exit", &redis.url()));
    assert_eq!(stored(&redis, "exit"), 1);
}

#[test]
fn processes_share_a_table_in_shared_memory() {
    let store = format!("shm://{}", scratch("shm").display());
    let left = || run(&mut scenario("check_and_exit", &store));
    assert_eq!([left(), left()], ["999\n", "998\n"]);
}

#[test]
fn an_admin_lists_reads_resets_and_controls() {
    let redis = Redis::start();
    run(command(program("admin.cpp")).arg(redis.url()));
    run(valgrind(program("admin.cpp")).arg(format!("shm://{}", scratch("admin-shm").display())));
}

#[test]
fn an_incident_is_handled_and_plans_are_sold() {
    let (redis, program) = (Redis::start(), program("incident.cpp"));
    run(command(&program).arg(redis.url()));
    run(valgrind(program).arg(format!("shm://{}", scratch("incident-shm").display())));
}

#[test]
fn estimates_are_settled_and_keys_blocked() {
    let redis = Redis::start();
    let program = program("quota.cpp");
    run(command(&program).arg(redis.url()));
    run(valgrind(program).arg("memory://"));
}

#[test]
fn gossip_is_built_in() {
    let reserved = [(); 2].map(|()| Port::reserve());
    // A reservation holds its own UDP port, and also covers the port 10,000 above.
    let [first, second] = reserved.each_ref().map(|port| port.number() + 10_000);
    let url = |own, peer| {
        format!("gossip://127.0.0.1:{own}?peers=127.0.0.1:{peer}&secret=hunter2-hunter2-hunter2")
    };
    run(scenario("gossip", &url(first, second)).arg(url(second, first)));
}

#[test]
fn stats_and_the_log_tell_of_an_outage_and_hide_the_password() {
    let redis = Redis::start_with(&["--requirepass", "hunter2"]);
    let url = |password| format!("redis://:{password}@127.0.0.1:{}", redis.port());
    run(&mut scenario("wrong_password", &url("hunter2-mistyped")));

    let mut node = Running::start(&mut scenario("outage", &url("hunter2")));
    node.on("freeze", || redis.freeze());
    node.on("thaw", || redis.thaw());
    node.succeeds();
    assert_eq!(stored(&redis, "outage"), 3);
}

#[test]
fn neither_a_dead_server_nor_a_closed_stderr_raises_sigpipe() {
    for redis in [Redis::start(), Redis::start_tls()] {
        let mut node = Running::start(&mut scenario("broken_pipes", &redis.url()));
        node.on("kill", || redis.kill());
        node.succeeds();
    }
}

#[test]
fn exit_flushes_a_limiter_that_was_never_freed() {
    let redis = Redis::start();
    run(&mut scenario("check_and_exit", &redis.url()));
    assert_eq!(stored(&redis, "exit"), 1);
}

#[test]
fn exit_does_not_wait_long_for_a_frozen_redis() {
    let redis = Redis::start();
    let mut node = Running::start(&mut scenario("exit_while_frozen", &redis.url()));
    node.on("freeze", || redis.freeze());
    let started = Instant::now();
    node.succeeds();
    assert!(started.elapsed() < Duration::from_secs(2), "{:?}", started.elapsed());
}

#[test]
fn an_event_loop_goes_on_while_a_strict_check_waits() {
    let redis = Redis::start();
    let mut node = Running::start(command(program("event_loop.c")).args(["strict", &redis.url()]));
    node.on("freeze", || redis.freeze());
    node.on("thaw", || redis.thaw());
    node.on("freeze", || redis.freeze());
    node.on("thaw", || redis.thaw());
    node.succeeds();
}
