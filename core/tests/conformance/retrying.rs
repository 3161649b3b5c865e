//! `retry_after`, for mixes of rates, blocks and bans.

use std::time::Duration;

use tidegate::{Decision, Limiter, Reason};
use tidegate_testkit::{PATIENCE, wait_until};

use crate::SECOND;
use crate::stage::Stage;

const DAY: Duration = Duration::from_secs(86_400);

pub fn a_banned_key_is_told_to_wait_for_its_rate_too(stage: &Stage) {
    let fleet = stage.fleet("5/day");
    let node = fleet.builder().ban(30 * SECOND).build().unwrap();
    assert!(node.check("k", 5).allowed);
    for reason in [Reason::OverLimit, Reason::Blocked, Reason::Blocked] {
        let refusal = node.check("k", 1);
        assert_eq!((refusal.reason, refusal.retry_after), (Some(reason), DAY));
    }
    assert_eq!(node.peek("k", 1).retry_after, DAY);
}

pub fn a_node_that_only_heard_of_a_ban_gives_the_same_wait(stage: &Stage) {
    let fleet = stage.fleet("5/day");
    let [node, other] = [(); 2].map(|()| fleet.builder().ban(30 * SECOND).build().unwrap());
    assert!(node.check("k", 5).allowed && !node.allow("k"));
    node.flush(PATIENCE).unwrap();
    let is_heard = |peek: Decision| peek.reason == Some(Reason::Blocked) && peek.retry_after == DAY;
    wait_until("the other node has heard", || is_heard(other.peek("k", 1)));
    assert_eq!(other.check("k", 1).retry_after, DAY);
    // The store is asked once, and not for each request of a blocked client.
    assert_eq!(other.try_check("k", 1).map(|refusal| refusal.retry_after), Some(DAY));
}

pub fn whoever_sleeps_retry_after_is_admitted(stage: &Stage) {
    const RATES: [[&str; 2]; 3] =
        [["5/day", "8/day"], ["3/minute", "6/minute"], ["4/minute; 9/hour", "7/minute; 12/hour"]];
    let mut dice = fastrand::Rng::with_seed(7);
    let bans = [None, Some(30 * SECOND), Some(2 * DAY)];
    for ([rate, plan], ban) in RATES.into_iter().flat_map(|rates| bans.map(|ban| (rates, ban))) {
        for fleet in stage.fleets(rate) {
            let node =
                ban.into_iter().fold(fleet.builder(), |it, ban| it.ban(ban)).build().unwrap();
            let limiters: [Limiter; 2] = [node.with_rate(plan).unwrap(), node];
            for step in 0..25 {
                let (limiter, cost) = (&limiters[dice.usize(..4).min(1)], dice.u64(1..=3));
                if dice.u8(..6) == 0 {
                    limiter.block("k", SECOND * dice.u32(1..4000)).unwrap();
                }
                // The clock must not leap while the store's answer to the last call is on its way.
                let check = || (limiter.check("k", cost), limiter.flush(PATIENCE).unwrap()).0;
                let mut answer = check();
                // An impatient client asks again, and goes by the last answer.
                while !answer.allowed && dice.bool() {
                    fleet.clock().advance(answer.retry_after / dice.u32(2..1000));
                    answer = check();
                }
                if !answer.allowed {
                    let story = format!("{limiter:?}, ban {ban:?}, step {step}: {answer:?}");
                    fleet.clock().advance(answer.retry_after - Duration::from_micros(1));
                    assert!(!limiter.peek("k", cost).allowed, "too long a wait: {story}");
                    fleet.clock().advance(Duration::from_micros(1));
                    assert!(check().allowed, "too short a wait: {story}");
                }
            }
        }
    }
}
