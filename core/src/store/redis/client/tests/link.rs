use tidegate_testkit::{Fault as Break, Proxy, Redis, wait_until};

use super::FaultKind::{MaybeApplied, NotApplied};
use super::*;
use crate::store::redis::client::pool::MAX_DIALS;

#[test]
fn a_request_in_doubt_is_never_sent_again() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let client = client(&proxy.url());
    // At this pace the reply takes longer than the call may, though no one byte does.
    let drip = Break::DripReply(Duration::from_secs(1));
    for (fault, applied, cause) in [
        (Break::LoseReply, 1, "timed out"),
        (drip, 1, "timed out"),
        (Break::HalfReply, 1, "no reply"),
        (Break::CutBeforeReply, 1, "no reply"),
        (Break::CutMidRequest, 0, "no reply"),
    ] {
        let before = add(&client, "k").unwrap();
        proxy.arm(fault, "EVALSHA");
        let timeout = if cause == "timed out" { Duration::from_secs(2) } else { PATIENCE };
        assert_fault(add_within(&client, 0, &["k"], timeout), MaybeApplied, cause);
        wait_until("the request has landed", || {
            redis.query::<i64>(&["GET", "k"]) == before + applied
        });
        assert_eq!(add(&client, "k").unwrap(), before + applied + 1, "{fault:?}");
    }
    assert_eq!(proxy.fired(), 5);
}

#[test]
fn a_frozen_server_fails_calls_at_their_deadline() {
    let redis = Redis::start();
    let client = client(&redis.url());
    let huge = "k".repeat(32 << 20);
    add(&client, "k").unwrap();
    redis.freeze();
    assert_fault(
        add_within(&client, 0, &[&huge], Duration::from_secs(1)),
        NotApplied,
        "cannot send: timed out",
    );
    assert_times_out_unsent(&client, "k");
    redis.thaw();
    assert_eq!(add(&client, "k").unwrap(), 2);
}

#[test]
fn a_call_past_its_deadline_sends_nothing() {
    let redis = Redis::start();
    let client = client(&redis.url());
    add(&client, "k").unwrap();
    assert_fault(add_within(&client, 0, &["k"], Duration::ZERO), NotApplied, "timed out");
    assert_eq!(add(&client, "k").unwrap(), 2);
}

#[test]
fn a_handshake_slower_than_any_call_still_serves() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    for _ in 0..1000 {
        proxy.arm(Break::DelayReply(3 * SHORT), "HELLO");
    }
    let client = client(&proxy.url());
    assert_times_out_unsent(&client, "k");
    wait_until("a call succeeds", || add_briefly(&client, "k").is_ok());
}

#[test]
fn dials_into_a_black_hole_are_bounded_and_do_not_block_recovery() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let client = client(&proxy.url());
    proxy.black_hole();
    std::thread::scope(|scope| {
        for _ in 0..3 * MAX_DIALS {
            scope.spawn(|| assert_times_out_unsent(&client, "k"));
        }
    });
    assert!(proxy.accepted() <= MAX_DIALS);
    proxy.heal();
    assert_eq!(add(&client, "k").unwrap(), 1);
}
