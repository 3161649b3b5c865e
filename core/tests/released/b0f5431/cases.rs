//! The limiters that are in both stores' fixtures, and what a later build must find in them.

use std::time::Duration;

use tidegate::admin::{Admin, ControlKind};
use tidegate::{Algorithm, Builder, Limiter, Reason};
use tidegate_testkit::PATIENCE;

use crate::cases::{LIMIT, RATE, WINDOW, assert_goes_on, keys};

pub const DAY: Duration = Duration::from_secs(86_400);
pub const ZONE: &str = "Europe/Berlin";

/// A key that was checked through `with_rate`, and what it used.
pub const CUSTOMER: &str = "customer";
pub const CUSTOMER_USED: u64 = 50_000;
pub const MONTHLY_PLAN: &str = "100000/month from day 17";
pub const BUCKET_PLAN: &str = "100000/366 days";
pub const PLAN_LIMIT: u64 = 100_000;

/// How long every control was imposed for.
pub const CONTROL_LENGTH: Duration = Duration::from_secs(200 * 86_400);
pub const BLOCKED_BY_OPERATOR: &str = "blocked by an operator";
pub const BANNED: &str = "banned";
pub const UNBLOCKED: &str = "unblocked";
pub const OVERRIDDEN: &str = "overridden";
pub const OVERRIDDEN_USED: u64 = 30;
/// The limit of the override, and of `set --rate`.
pub const IMPOSED_LIMIT: u64 = 70;

pub fn month() -> Builder {
    Limiter::builder("1000/month").name("month").time_zone(ZONE)
}

pub fn plans() -> Builder {
    Limiter::builder(RATE).name("plans").algorithm(Algorithm::TokenBucket)
}

/// `controls` has those on keys, `lowered` an operator's rate, and `relaxed` an operator's dry run.
pub fn controlled(name: &str) -> Builder {
    Limiter::builder(RATE).name(name).algorithm(Algorithm::TokenBucket)
}

pub fn used(limiter: &Limiter, key: &str) -> u64 {
    limiter.usage(key).unwrap()[0].used
}

pub fn assert_the_month_goes_on(limiter: &Limiter) {
    // An `eventual` node learns a key's count when it first sends the key.
    keys().for_each(|(key, _)| assert!(key.allow(limiter)));
    limiter.flush(PATIENCE).unwrap();
    keys().for_each(|(key, used)| assert_goes_on(limiter, &key, LIMIT - used - 1));
    assert_eq!(used(&limiter.with_rate(MONTHLY_PLAN).unwrap(), CUSTOMER), CUSTOMER_USED);
}

/// A hundredth of the window after the fixture was written.
pub const PLAN_AGE: Duration = Duration::from_secs(WINDOW.as_secs() / 100);

pub fn assert_the_bucket_drained_at_its_plans_rate(limiter: &Limiter, admin: &Admin) {
    let in_use = CUSTOMER_USED - PLAN_LIMIT / 100;
    let status = admin.status("plans", CUSTOMER).unwrap()[0];
    assert_eq!((status.rate.limit(), status.used), (PLAN_LIMIT, in_use));
    assert_eq!(used(&limiter.with_rate(BUCKET_PLAN).unwrap(), CUSTOMER), in_use);
}

/// For controls that were imposed `age` ago, which is less than a bucket takes to drain by 1.
pub fn assert_the_controls_hold(open: impl Fn(Builder) -> Limiter, admin: &Admin, age: Duration) {
    let left = CONTROL_LENGTH - age;
    let is_time_left = |time: Duration| time.abs_diff(left) < Duration::from_secs(600);

    let controls = admin.controls("controls").unwrap();
    let count = |kind| controls.iter().filter(|control| control.kind == kind).count();
    let kinds = [ControlKind::Block, ControlKind::Ban, ControlKind::Override];
    assert_eq!(kinds.map(count), [keys().count() + 1, 1, 1]);
    assert!(controls.iter().all(|control| is_time_left(control.left)), "{controls:?}");

    let limiter = open(controlled("controls"));
    let by_text = [BLOCKED_BY_OPERATOR, BANNED].map(|key| limiter.check(key, 1));
    for decision in keys().map(|(key, _)| key.check(&limiter, 1)).chain(by_text) {
        assert_eq!(decision.reason, Some(Reason::Blocked));
        assert!(is_time_left(decision.retry_after), "{decision:?}");
    }
    assert!(limiter.allow(UNBLOCKED));
    let status = limiter.usage(OVERRIDDEN).unwrap()[0];
    assert_eq!((status.rate.limit(), status.used), (IMPOSED_LIMIT, OVERRIDDEN_USED));

    assert_eq!(open(controlled("lowered")).check("anyone", 1).limit, IMPOSED_LIMIT);
    assert!(open(controlled("relaxed")).is_dry_run());

    admin.unset_key("controls", BLOCKED_BY_OPERATOR).unwrap();
    tidegate_testkit::wait_until("the block is lifted", || limiter.allow(BLOCKED_BY_OPERATOR));
}

pub fn assert_the_controls_have_ended(open: impl Fn(Builder) -> Limiter) {
    let limiter = open(controlled("controls"));
    assert!(keys().all(|(key, _)| key.allow(&limiter)) && limiter.allow(BLOCKED_BY_OPERATOR));
    assert_eq!(limiter.check(OVERRIDDEN, 1).limit, LIMIT);
    assert_eq!(open(controlled("lowered")).check("anyone", 1).limit, LIMIT);
    assert!(!open(controlled("relaxed")).is_dry_run());
}
