use super::*;

/// Two nodes that have shared a count, and every packet that node 1 sent to node 0.
fn recorded() -> (Net, Vec<Packet>) {
    let mut net = Net::new(1).with(2, limiter("100/day"));
    assert!(net.allow(1, "k", 5));
    net.run(3 * SECOND);
    assert_eq!(net.remaining(0, "k"), 95);
    net.hosts.remove(&1);
    net.run(10 * MILLISECOND);
    let packets = net.sent.iter().filter(|packet| (packet.from, packet.to) == (1, 0));
    let packets = packets.cloned().collect();
    (net, packets)
}

#[track_caller]
fn assert_ignored(net: &mut Net, packets: &[Packet]) {
    let state = |net: &mut Net| {
        let transport = &net.hosts[&0].node.membership.transport;
        let sessions: Vec<_> =
            transport.sessions.values().map(|it| (it.address, it.heard_at)).collect();
        (sessions, net.stats(0), net.size(0), net.remaining(0, "k"))
    };
    let before = state(net);
    packets.iter().for_each(|packet| net.deliver(&Packet { from: 9, ..packet.clone() }));
    assert_eq!(state(net), before);
}

#[test]
fn a_replay_changes_nothing_at_once_or_later_or_after_a_restart() {
    let (mut net, packets) = recorded();
    assert_ignored(&mut net, &packets);
    for _ in 0..70 {
        net.run(SECOND);
        assert_ignored(&mut net, &packets);
    }
    assert!(net.hosts[&0].node.membership.transport.sessions.is_empty());

    let (mut net, packets) = recorded();
    net.start(0, limiter("100/day"));
    assert_ignored(&mut net, &packets);
    assert_eq!(net.remaining(0, "k"), 100);
}

#[test]
fn a_packet_that_is_altered_cut_padded_or_signed_by_another_secret_changes_nothing() {
    let mut net = Net::new(2).with(2, limiter("100/day"));
    net.run(SECOND / 10);
    net.is_cut = |_, _| true;
    assert!(net.allow(1, "k", 50));
    let genuine = net.sent.last().unwrap().clone();
    let (bytes, body) = (&genuine.bytes, &genuine.bytes[..genuine.bytes.len() - 16]);
    let mut wrong = vec![
        Secret::new(b"another secret entirely").sign(body.to_vec()),
        secret().sign([body, &[0]].concat()),
        secret().sign([body, &[0; MAX_PACKET]].concat()),
        secret().sign([&[2], &body[1..]].concat()),
        [bytes, &[0][..]].concat(),
    ];
    wrong.extend((0..bytes.len()).map(|length| bytes[..length].to_vec()));
    wrong.extend((0..body.len()).map(|length| secret().sign(body[..length].to_vec())));
    for bit in 0..8 * bytes.len() {
        let mut flipped = bytes.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        wrong.push(flipped);
    }
    let wrong: Vec<_> =
        wrong.into_iter().map(|bytes| Packet { bytes, ..genuine.clone() }).collect();
    let sent = net.sent.len();
    assert_ignored(&mut net, &wrong);
    assert_eq!(net.sent.len(), sent, "none is answered");
    assert_eq!((net.complained(0, "not signed"), net.complained(0, "unknown format")), (1, 1));
    net.deliver(&genuine);
    assert_eq!(net.remaining(0, "k"), 50);
}
