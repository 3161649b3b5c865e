use super::super::spans::{VersionRange, VersionSet};
use super::super::transport::MAX_PEERS;
use super::super::wire::{Message, PacketHeader};
use super::*;

#[test]
fn a_flood_of_keys_is_bounded_and_a_used_up_key_survives_it() {
    // New keys compete for a small part of a full table, and must be sent before they lose it.
    let builder = limiter("100/day").max_keys(1000).sync_interval(Duration::from_millis(5));
    let mut net = Net::new(1).with(2, builder.clone());
    assert!(net.allow(0, "hot", 100));
    for key in 0..20_000 {
        net.allow(1, &key.to_string(), 1);
        net.run(MILLISECOND / 5);
    }
    net.run(SECOND);
    assert!(net.size(0).0 <= 4096 && net.size(1).0 <= 4096);
    assert!(net.stats(0).evictions > 10_000, "{:?} {:?}", net.stats(0), net.stats(1));
    net.start(2, builder);
    net.run(SECOND);
    assert!(net.all_have_left("hot", 0));
}

#[test]
fn early_sends_keep_to_their_budget() {
    let mut net = Net::new(2).with(5, limiter("1/day"));
    let before = net.sent.len();
    for key in 0..5000 {
        net.allow(0, &key.to_string(), 1);
        net.run(100);
    }
    let packets = net.sent[before..].iter().filter(|packet| packet.from == 0).count();
    assert!((1500..2300).contains(&packets), "{packets} in half a second");
    net.until("all is shared", SECOND, |net| net.size(4).0 == 5000);
}

#[test]
fn the_counts_of_more_past_nodes_than_a_packet_lists_reach_a_new_one() {
    let builder = limiter("1000/day").max_keys(10);
    let mut net = Net::new(3).with(1, builder.clone());
    for _ in 0..120 {
        net.start(1, builder.clone());
        assert!(net.allow(1, "k", 1));
        net.run(150 * MILLISECOND);
    }
    net.start(2, builder);
    net.until("it has them all", SECOND / 2, |net| net.all_have_left("k", 880) && net.all_see(3));
}

#[test]
fn a_flood_of_node_ids_is_bounded_and_passes() {
    let mut net = Net::new(4).with(2, limiter("100/day"));
    let (to, now) = (net.hosts[&0].node.membership.transport.id, micros(START) + net.now);
    for from in 1..1500 {
        let header = PacketHeader { from, to, stamp: now, echo: now - SECOND };
        let bytes = secret().seal(header, &Message::HaveRoster(0));
        net.deliver(&Packet { from: 10 + from as usize, to: 0, bytes });
    }
    assert_eq!(net.hosts[&0].node.membership.transport.sessions.len(), MAX_PEERS);
    assert_eq!(net.complained(0, "others spoke"), 1);
    assert!(net.allow(1, "k", 1));
    net.run(SECOND);
    assert_eq!(net.remaining(0, "k"), 99);
    net.run(61 * SECOND);
    assert_eq!(net.hosts[&0].node.membership.transport.sessions.len(), 1);
}

#[test]
fn a_roster_of_many_packets_arrives_whole() {
    let mut net = Net { loss_percent: 20, ..Net::new(5) }.with(1, limiter("100/day"));
    let clock = net.hosts[&0].clock.clone();
    for number in 0..100 {
        let builder = limiter("100/day").name(number.to_string()).max_keys(1).clock(&clock);
        let (_, settings) = builder.check().unwrap();
        let signals = Arc::new(Signals::new(settings.on_outage));
        let rate_set = settings.private_tables(Some(&signals)).unwrap();
        net.input(0, |node, now| node.attach(now, &settings, rate_set)).unwrap();
    }
    net.start(1, limiter("100/day").name("99"));
    net.until("it finds its name", 20 * SECOND, |net| net.stats(1).nodes == 2);
}

#[test]
fn spans_behave_as_sets() {
    let mut rng = fastrand::Rng::with_seed(6);
    let bits = |span: &VersionRange| (1u32 << span.through) - (1 << span.after);
    let mut random = || {
        let (mut spans, mut set) = (VersionSet::default(), 0);
        for _ in 0..rng.usize(..8) {
            let after = rng.u64(..26);
            let span = VersionRange { after, through: after + rng.u64(..6) };
            assert_eq!(spans.add(span), bits(&span) & !set != 0);
            set |= bits(&span);
        }
        assert!(spans.is_well_formed());
        assert_eq!(spans.last_contiguous(), u64::from(set.trailing_ones()));
        (spans, set)
    };
    for _ in 0..2000 {
        let ((these, this_set), (those, that_set)) = (random(), random());
        assert_eq!(these.without(&those).iter().map(bits).sum::<u32>(), this_set & !that_set);
    }
}
