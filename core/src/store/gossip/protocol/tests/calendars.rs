//! Months, time zones and large quotas, and what they leave as it was on the wire.

use super::super::wire::OriginCount;
use super::*;
use crate::limit::options::Algorithm;
use crate::limit::rate::{DAY, MAX_QUOTA};

const HOUR: Micros = 3600 * SECOND;

/// Two nodes that meet a minute before an edge, which is this long after `START`, 4 October 2024.
fn before(edge: Micros, builder: Builder) -> Net {
    Net { skew: edge - 60 * SECOND, ..Net::new(1) }.with(2, builder)
}

#[test]
fn counts_are_shared_until_the_calendars_edge_and_again_after_it() {
    let in_zone = |rate, zone| limiter(rate).time_zone(zone);
    for (builder, edge) in [
        (limiter("100/month"), 28 * DAY),
        (limiter("100/month from day 17"), 13 * DAY),
        // 30 November, the last day of a shorter month.
        (limiter("100/month from day 31"), 57 * DAY),
        (in_zone("100/month", "America/New_York"), 28 * DAY + 4 * HOUR),
        (in_zone("100/day", "Asia/Tokyo"), 15 * HOUR),
        // The end of a Sunday of 25 hours.
        (in_zone("100/day", "Europe/Berlin"), 23 * DAY + 23 * HOUR),
        (in_zone("100/week", "Europe/Berlin"), 23 * DAY + 23 * HOUR),
    ] {
        let mut net = before(edge, builder);
        assert!(net.allow(0, "k", 30) && net.allow(1, "k", 40));
        net.run(60 * SECOND - net.now - 1);
        assert!(net.all_have_left("k", 30), "before {edge}");
        net.run(1);
        assert!(net.all_have_left("k", 100), "at {edge}");
        assert!(net.allow(1, "k", 5));
        net.run(SECOND);
        assert!(net.all_have_left("k", 95), "after {edge}");
        assert_eq!(net.size(0).0, 1, "the old counts are gone");
    }
}

#[test]
fn a_sliding_day_carries_the_fleets_count_over_midnight_in_its_zone() {
    let builder = limiter("100/day").time_zone("Asia/Tokyo").algorithm(Algorithm::SlidingWindow);
    let mut net = before(15 * HOUR, builder.clone());
    assert!(net.allow(0, "k", 30) && net.allow(1, "k", 40));
    net.run(61 * SECOND);
    net.start(2, builder);
    net.until("a new node has yesterday's", 5 * SECOND, |net| net.all_have_left("k", 31));
}

#[test]
fn a_count_from_a_clock_that_is_ahead_waits_for_its_month() {
    let mut net = Net { skew: 28 * DAY - 60 * SECOND, ..Net::new(1) };
    net.start(0, limiter("100/month"));
    net.skew += 70 * SECOND;
    net.start(1, limiter("100/month"));
    net.until("they meet", 30 * SECOND, |net| net.all_see(2));
    assert!(net.allow(1, "k", 40));
    net.run(60 * SECOND - net.now - 1);
    assert_eq!(net.remaining(0, "k"), 100);
    net.run(2 * MILLISECOND);
    assert_eq!(net.remaining(0, "k"), 60);
}

#[test]
fn nodes_with_other_calendars_count_apart_and_say_so() {
    for (ours, theirs) in [
        (limiter("100/month"), limiter("100/month from day 2")),
        (limiter("100/month"), limiter("100/month").time_zone("Europe/Berlin")),
        (limiter("100/day"), limiter("100/day").time_zone("Europe/London")),
    ] {
        let mut net = Net::new(1);
        net.start(0, ours);
        net.start(1, theirs);
        net.until("they meet", 30 * SECOND, |net| net.all_see(2));
        assert!(net.allow(0, "k", 30) && net.allow(1, "k", 40));
        net.run(3 * SECOND);
        assert_eq!((net.remaining(0, "k"), net.remaining(1, "k")), (70, 60));
        assert_eq!(net.stats(0).disagreeing_nodes, 1);
    }
}

#[test]
fn the_largest_quota_is_counted_to_the_unit() {
    let mut net = Net::new(1).with(2, limiter(&format!("{MAX_QUOTA}/month")));
    assert!(net.allow(0, "k", MAX_QUOTA / 2) && net.allow(1, "k", MAX_QUOTA / 2 - 1));
    net.until("they agree", SECOND, |net| net.all_have_left("k", 1));
    net.run(SECOND);
    net.is_cut = |_, _| true;
    let tenth = MAX_QUOTA / 10;
    assert!(net.allow(0, "both", 6 * tenth) && net.allow(1, "both", 6 * tenth));
    assert_eq!(net.stats(0).unsent, 6 * tenth);
    net.is_cut = |_, _| false;
    net.until("it heals", 5 * SECOND, |net| net.stats(0).overshoot == tenth);
}

#[test]
fn plain_limits_keep_the_channels_and_counts_of_released_nodes() {
    for builder in [limiter("100/minute"), limiter("100/minute").time_zone("Asia/Tokyo")] {
        let net = Net::new(1).with(1, builder);
        let attached = net.hosts[&0].node.limiters.values().next().unwrap();
        assert_eq!(attached.rate_ids, [0x04a8_41be_f443_7021]);
        assert_eq!(attached.listing().rates, 0x962a_aff8_7323_010a);
    }
    let count = OriginCount { offset: 1, window: 2, digest: [3; 16], cost: u32::MAX.into() };
    let released = (1u64, 2u64, [3u8; 16], u32::MAX);
    assert_eq!(postcard::to_allocvec(&count), postcard::to_allocvec(&released));
}
