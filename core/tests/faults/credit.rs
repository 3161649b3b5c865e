//! What credit in hand must not do to a `leased` client.

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// On a manual clock, credit goes back only when the test has it.
fn leased(redis: &Redis, algorithm: Algorithm, clock: &tidegate::ManualClock) -> Builder {
    patient(&redis.url(), "1000/hour").mode(Mode::Leased).algorithm(algorithm).clock(clock)
}

#[test]
fn a_client_within_its_limit_is_not_banned_for_credit_that_other_nodes_hold() {
    for algorithm in Algorithm::ALL {
        let (redis, clock) = (Redis::start(), tidegate::ManualClock::new());
        let [holders @ .., last] =
            [(); 4].map(|()| joined(leased(&redis, algorithm, &clock).ban(HOUR)));
        assert!(holders.iter().all(|node| admitted(node, "k", 60) == 60));
        let served = admitted(&last, "k", 820);
        assert!(served < 820, "{algorithm}: no credit was in the way");
        assert_eq!(last.check("k", 1).reason, Some(Reason::OverLimit), "{algorithm}");
        holders.iter().for_each(flush);
        assert_eq!(served + admitted(&last, "k", 820 - served), 820, "{algorithm}");
        assert!(!last.allow("k"));
        assert_eq!(last.check("k", 1).reason, Some(Reason::Blocked), "{algorithm}");
    }
}

#[test]
fn flush_gives_back_unspent_credit() {
    let (redis, clock) = (Redis::start(), tidegate::ManualClock::new());
    let limiter = joined(leased(&redis, Algorithm::FixedWindow, &clock));
    for round in 1..=3 {
        assert!(["a", "b"].iter().all(|key| admitted(&limiter, key, 40) == 40));
        assert!(stored(&redis) > round * 80, "no credit was granted");
        flush(&limiter);
        assert_eq!(stored(&redis), round * 80);
    }
}

#[test]
fn flush_ends_while_checks_go_on_taking_credit() {
    let redis = Redis::start();
    let limiter = joined(patient(&redis.url(), PLENTY).mode(Mode::Leased));
    let load = Load::on(&limiter);
    for _ in 0..5 {
        load.wait_for_more();
        flush(&limiter);
    }
    let (admitted, refused) = load.stop();
    flush(&limiter);
    assert_eq!((stored(&redis), refused), (admitted, 0));
}
