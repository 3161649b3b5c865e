//! All that the release left in a Redis, met by a new node in each mode.

use std::fs;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tidegate::admin::Admin;
use tidegate::{Builder, Limiter, Mode};
use tidegate_testkit::{PATIENCE, Redis};

use super::cases::*;
use crate::cases::{LIMIT, assert_goes_on, keys};
use crate::fixture;
use crate::restamp::unix_time;

/// Redis's clock when the fixture was written: 22:30 UTC on 31 March 2027, so 1 April in Berlin.
const WRITTEN_AT: Duration = Duration::from_secs(1_806_532_200);

const MODES: [Mode; 3] = [Mode::Eventual, Mode::Leased, Mode::Strict];

/// An empty server whose clock, which its nodes follow, is `age` past the time of writing.
pub fn server(age: Duration) -> Redis {
    let redis = Redis::start_with_own_clock();
    redis.shift_clock((WRITTEN_AT + age).as_secs() as i64 - unix_time().as_secs() as i64);
    redis
}

/// Each line of the fixture is a command, with its words percent-encoded.
fn released(age: Duration) -> Redis {
    let (redis, mut commands) = (server(age), redis::pipe());
    for line in fs::read_to_string(fixture("b0f5431/redis.txt")).unwrap().lines() {
        let (command, words) = line.split_once(' ').unwrap();
        commands.cmd(command);
        for word in words.split(' ') {
            commands.arg(Vec::from_iter(percent_decode_str(word)));
        }
    }
    commands.exec(&mut redis.connection()).unwrap();
    redis
}

pub fn open(redis: &Redis, builder: Builder, mode: Mode) -> Limiter {
    // Two missed syncs are an outage, in which `usage` fails.
    let builder = builder.timeout(PATIENCE).sync_interval(Duration::from_secs(2));
    builder.store(redis.url()).mode(mode).build().unwrap()
}

pub fn admin(redis: &Redis) -> Admin {
    Admin::open(&redis.url(), PATIENCE).unwrap()
}

#[test]
fn a_month_in_a_time_zone_goes_on() {
    for mode in MODES {
        assert_the_month_goes_on(&open(&released(DAY), month(), mode));
    }
}

#[test]
fn a_month_ends_at_midnight_in_its_zone_on_its_billing_day() {
    let hour = Duration::from_secs(3600);
    for (age, customer_used) in [(16 * DAY - hour, CUSTOMER_USED), (16 * DAY, 0)] {
        let redis = released(age);
        let plan = open(&redis, month(), Mode::Strict).with_rate(MONTHLY_PLAN).unwrap();
        assert_eq!(used(&plan, CUSTOMER), customer_used);
    }
    for (age, has_ended) in [(30 * DAY - hour, false), (30 * DAY, true)] {
        let redis = released(age);
        let limiter = open(&redis, month(), Mode::Strict);
        for (key, used) in keys().step_by(8) {
            assert_goes_on(&limiter, &key, if has_ended { LIMIT } else { LIMIT - used });
        }
    }
}

#[test]
fn a_bucket_drains_at_the_rate_that_with_rate_gave_it() {
    for mode in MODES {
        // Half the time in which the plan drains by 1, so that a slow test sees the same count.
        let redis = released(PLAN_AGE + Duration::from_secs(150));
        assert_the_bucket_drained_at_its_plans_rate(&open(&redis, plans(), mode), &admin(&redis));
    }
}

#[test]
fn blocks_bans_and_overrides_hold() {
    let age = Duration::from_secs(3600);
    for mode in MODES {
        let redis = released(age);
        assert_the_controls_hold(|builder| open(&redis, builder, mode), &admin(&redis), age);
    }
}

#[test]
fn controls_end_when_they_were_to() {
    let redis = released(CONTROL_LENGTH + Duration::from_secs(30));
    assert_the_controls_have_ended(|builder| open(&redis, builder, Mode::Eventual));
}
