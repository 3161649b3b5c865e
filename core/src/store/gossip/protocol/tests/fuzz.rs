//! Mutated messages with a valid header and tag, so that they reach the decoder and what is behind it.

use super::super::wire::{PacketHeader, size_of};
use super::*;

/// Three nodes at work, and the messages that they have exchanged.
pub(super) fn fleet() -> (Net, Vec<Vec<u8>>) {
    let mut net = Net { loss_percent: 20, ..Net::new(1) }.with(3, limiter("50/s").max_keys(100));
    for hit in 0..60 {
        net.allow(hit % 3, &(hit % 7).to_string(), 1);
        net.run(20 * MILLISECOND);
    }
    net.input(2, GossipNode::leave);
    net.hosts.remove(&2);
    let message = |Packet { bytes, .. }: &Packet| {
        let (header, _) = secret().open(bytes).unwrap();
        bytes[1 + size_of(&header)..bytes.len() - 16].to_vec()
    };
    let messages = net.sent.iter().map(message).collect();
    (net, messages)
}

/// Gives node 0 a message as from node 1, and returns whether it could be read.
pub(super) fn feed(net: &mut Net, message: &[u8]) -> bool {
    net.run(MILLISECOND);
    let id = |node| net.hosts[&node].node.membership.transport.id;
    let now = micros(START) + net.now;
    let header = PacketHeader { from: id(1), to: id(0), stamp: now, echo: now - 20 * SECOND };
    let body = [&postcard::to_allocvec(&(1u8, header)).unwrap(), message].concat();
    let bytes = secret().sign(body);
    let readable = secret().open(&bytes).is_ok();
    net.deliver(&Packet { from: 1, to: 0, bytes });
    assert!(net.size(0).0 <= 4096);
    net.sent.clear();
    readable
}

#[test]
fn no_message_panics_or_stops_a_node() {
    let (mut net, messages) = fleet();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut readable = 0;
    for _ in 0..20_000 {
        let mut message = rng.choice(&messages).unwrap().clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..=message.len());
            let end = (at + 1).min(message.len());
            let other = rng.choice(&messages).unwrap();
            let (replaced, with) = match rng.u8(..8) {
                0 => (at..message.len(), other[rng.usize(..other.len())..].to_vec()),
                1 => (at..end, Vec::new()),
                2 => (at..at, vec![rng.u8(..)]),
                3 => (at..end, postcard::to_allocvec(&u64::MAX).unwrap()),
                4 => (at..end, vec![rng.u8(..3)]),
                _ => (at..end, vec![rng.u8(..)]),
            };
            message.splice(replaced, with);
        }
        readable += u32::from(feed(&mut net, &message));
    }
    assert!((2_000..18_000).contains(&readable), "{readable}");
    net.start(1, limiter("50/s"));
    net.until("a count gets through", 100 * SECOND, |net| {
        net.allow(1, "afterwards", 1);
        net.remaining(0, "afterwards") < 50
    });
}
