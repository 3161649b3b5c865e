//! Looking into Redis from outside the fleet.

use tidegate::admin::Admin;

use super::*;

#[test]
fn support_can_see_and_unblock_a_key() {
    let redis = Redis::start();
    let builder = Limiter::builder("3/day burst 3; 5/366 days").name("a {b}: c").store(redis.url());
    let limiter = builder.timeout(PATIENCE).build().unwrap();
    assert_eq!(admitted(&limiter, "k", 5), 3);
    flush(&limiter);

    let admin = Admin::open(&redis.url(), PATIENCE).unwrap();
    let [listing] = &admin.list().unwrap()[..] else { panic!("one limiter") };
    assert_eq!((listing.name.as_str(), &listing.rates), ("a {b}: c", &limiter.rates()));
    assert_eq!(listing.nodes.iter().map(|node| node.pid).collect::<Vec<_>>(), [std::process::id()]);
    let left = || {
        admin
            .status("a {b}: c", "k")
            .unwrap()
            .iter()
            .map(|status| status.remaining)
            .collect::<Vec<_>>()
    };
    assert_eq!(left(), [0, 2]);

    admin.reset("a {b}: c", "k").unwrap();
    assert_eq!(left(), [3, 5]);
    wait_for_remaining(&limiter, "k", 3);

    drop(limiter);
    assert_eq!(left(), [3, 5], "a limiter is known after its nodes have gone");
    assert!(admin.status("nope", "k").unwrap_err().to_string().contains("`nope`"));
}
