//! Damaged rates and URLs, and damage in what is read back from Redis.

use std::sync::Arc;

use redis::Value;
use tidegate_testkit::fuzz;

use super::control_packing::{pack_counts, pack_order, unpack_counts, unpack_report};
use super::names::{describe, parse_listing};
use super::packing::{pack_notices, push_numbers, unpack_notices, unpack_records};
use crate::api::limiter::Limiter;
use crate::base::clock::{ManualClock, SECOND};
use crate::base::digest::Digest;
use crate::base::url::redact;
use crate::limit::control::{Action, Cause, Effect};
use crate::limit::parse::parse_rates;
use crate::limit::quota::Quota;
use crate::limit::rate::join;
use crate::limit::state::Usage;
use crate::local::outcome::Intent;
use crate::local::rate_set::Request;
use crate::local::signals::Signals;
use crate::local::tally::{Count, Series};
use crate::simulation::Model;
use crate::store::redis::client::Address;
use crate::store::redis::protocol::{
    Call, Config, ControlCall, CounterSpec, News, Node, Notice, Output, Post, PostId, Reply,
};

const NOW: u64 = 1_800_000_000 * SECOND;

#[track_caller]
fn assert_inert(message: &str) {
    assert!(!message.contains(char::is_control), "{message:?}");
}

#[test]
fn a_rate_is_a_clear_error_or_prints_as_itself_and_limits() {
    let samples = [
        "100/minute",
        "10 per 15 s burst 20; 1,000/day",
        "5,000,000/month from day 17",
        "100r/m;0/2 weeks",
    ];
    fuzz(&samples, |input| {
        let text = String::from_utf8_lossy(input);
        let Ok(rates) = parse_rates(&text).inspect_err(|error| assert_inert(&error.to_string()))
        else {
            return false;
        };
        let normalized =
            |rates: &[_]| Vec::from_iter(rates.iter().copied().map(crate::Rate::normalized));
        assert_eq!(normalized(&parse_rates(&join(rates.clone())).unwrap()), normalized(&rates));
        let Ok(limiter) = Limiter::builder(&text).clock(&ManualClock::new()).build() else {
            return false;
        };
        let least = rates.iter().map(|rate| rate.burst()).min().unwrap();
        assert_eq!([limiter.check("k", least).allowed, limiter.allow("k")], [least > 0, false]);
        true
    });
}

#[test]
fn a_url_is_read_or_a_clear_error() {
    let samples = [
        "redis://app:s3cret@[::1]:7000/3?socket_timeout=5&protocol=3",
        "redis+sentinel://:s3cret@a, b:1/main/4?sentinel_password=s3cret",
        "async+valkey+unix://:s3cret@/run/a%20b.sock?db=2",
        "rediss+cluster://a,b:7001?ssl_cert_reqs=none&password=s3cret",
        "gossip://0.0.0.0:7946-7953?peers=10.0.0.1,web:7946,[::1]&secret=s3cret-s3cret-s3cret",
    ];
    fuzz(&samples, |input| {
        let url = String::from_utf8_lossy(input);
        redact(&url);
        #[cfg(feature = "gossip")]
        if url.starts_with("gossip://") {
            let read = crate::store::gossip::address::GossipAddress::parse(&url);
            return read.inspect_err(|error| assert_inert(&error.to_string())).is_ok();
        }
        Address::parse(&url).inspect_err(|error| assert_inert(&error.to_string())).is_ok()
    });
}

#[test]
fn a_listing_or_a_report_for_top_is_read_or_skipped() {
    let (series, subject, text) = (Series::of_code(2), Digest::of(b"k"), Some(b"k".into()));
    let count = Count { minute: 7, series, subject, slices: [1, 0, 9], text, address: None };
    let report = pack_counts([&count].into_iter());
    assert_eq!(unpack_counts(&report, 7), [count]);
    let listing =
        b"api token_bucket 60/minute burst 5; fixed_window 9/month from day 3 in Europe/Berlin";
    fuzz(&[report, listing.into()], |input| {
        unpack_counts(input, 7).iter().for_each(|count| _ = count.since(NOW));
        let Some(listing) = parse_listing(&String::from_utf8_lossy(input)) else { return false };
        assert_eq!(parse_listing(&describe(&listing)).unwrap().retention(), listing.retention());
        true
    });
}

/// Each input is given to a running node as notices, as records and as a control.
#[test]
fn a_node_goes_on_checking_whatever_it_reads_back() {
    for rates in ["60/minute; 1000/month from day 9", "60/hour burst 9", "60/hour"] {
        let clock = ManualClock::at(std::time::Duration::from_micros(NOW));
        let builder = Limiter::builder(rates).clock(&clock).max_keys(100);
        let builder = if rates == "60/hour" {
            builder.algorithm(crate::Algorithm::SlidingWindow)
        } else {
            builder
        };
        let settings = builder.check().unwrap().1;
        let rate_set =
            settings.private_tables(Some(&Arc::new(Signals::new(settings.on_outage)))).unwrap();
        let (mut node, mut model, mut now) = (Node::new(false, 0, NOW, 1), Model::default(), 0);
        node.add("api".into(), &rate_set, Config::of(&settings), 0);

        let spec = CounterSpec::of(rate_set.tables.last().unwrap());
        let (counter, digest) = (spec.counter("api"), Digest::of(b"k"));
        let (usage, own) =
            (Usage { at: NOW, count: 5, extra: 1 }, Quota::of(spec.rate, spec.algorithm).ok());
        let notices = [News::Raised, News::Lowered, News::Joined]
            .map(|news| pack_notices(&[Notice { news, counter, digest, usage, own }]));
        let mut record = [&digest.0.to_be_bytes()[..], b"0"].concat();
        push_numbers(&mut record, &[NOW, 5, 1, 60, 60, 1, NOW + SECOND]);
        let (network, bans) = (Effect::Network { bits: 128, is_exempt: true }, Effect::NO_BANS);
        let effects = [Effect::Block(Cause::Ban), Effect::Rate(vec![spec.rate]), network, bans];
        let controls = effects
            .map(|it| pack_order(&Action::Replace.of(digest, it, NOW + SECOND)).split_off(16));
        let call = ControlCall {
            name: "api".into(),
            now: NOW,
            orders: Vec::new(),
            after: None,
            tallied: None,
        };

        fuzz(&[&notices[..], &[record], &controls].concat(), |input| {
            let notices: Vec<_> =
                unpack_notices(input).chain(unpack_records(input, counter, &spec)).collect();
            let parts = [
                Value::BulkString(vec![0; 24]),
                Value::Array(vec![]),
                Value::Array(vec![Value::BulkString(input.into())]),
            ];
            let report = unpack_report(&call, &Value::Array(parts.into())).unwrap();
            now += SECOND / 10;
            for output in node.poll(now) {
                let Output::Call { call_id, call, .. } = output else { continue };
                model.now = NOW + now;
                let reply = match call {
                    Call::Read { after } => {
                        let (id, follows) = (after, PostId { number: 1, ..after });
                        Reply::Posts(vec![Post { id, follows, notices: notices.clone() }])
                    }
                    Call::Controls(_) => Reply::Controls(report.clone()),
                    call => model.call(0, &call),
                };
                node.handle_reply(call_id, Ok(reply), now);
            }
            for intent in [Intent::Peek, Intent::Check] {
                let decision = rate_set.decide(&mut Request::new(b"k", 1, intent), false);
                assert!(
                    decision.remaining <= 1000
                        && decision.allowed == decision.retry_after.is_zero()
                );
            }
            rate_set.controls.in_force().for_each(|control| assert_inert(&control.describe()));
            !notices.is_empty() || report.changes[0].is_ok()
        });
    }
}
