//! `controls.lua` on a real Redis against the simulation's model.

use std::time::Instant;

use fastrand::Rng;
use tidegate_testkit::{PATIENCE, Redis};

use super::wire::Wire;
use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::control::{Action, Cause, Effect, Order};
use crate::simulation::Model;
use crate::store::redis::client::{Address, Client};
use crate::store::redis::protocol::{Call, ControlCall, Cursor, Reply};

const START: Micros = 1_800_000_000 * SECOND;

fn any_order(rng: &mut Rng, now: Micros) -> Order {
    let (subject, ends) = (Digest(rng.u128(..4)), now + rng.u64(..8) * SECOND - 2 * SECOND);
    let effect = match rng.u8(..6) {
        0 => Effect::Rate(vec![format!("{}/minute", rng.u8(..)).parse().unwrap()]),
        1 => Effect::Network { bits: 128, is_exempt: rng.bool() },
        2 if subject.0 == 0 => Effect::AtMost(vec!["5/minute".parse().unwrap()]),
        2 => Effect::Exempt,
        3 if subject.0 != 0 => Effect::Bans { count: rng.u8(..), length: SECOND },
        _ if subject.0 == 0 => Effect::DryRun(rng.bool()),
        _ => Effect::Block(Cause::ALL[rng.usize(..3)]),
    };
    let actions =
        [Action::Look, Action::Replace, Action::Extend, Action::Ban, Action::Lift, Action::Restore];
    Order {
        age: rng.u64(..5) * SECOND,
        ..actions[rng.usize(..actions.len())].of(subject, effect, ends)
    }
}

#[test]
fn the_script_does_as_the_model_does() {
    let redis = Redis::start();
    let (client, wire) = (Client::new(Address::parse(&redis.url()).unwrap()), Wire::new().unwrap());
    for seed in 0..30 {
        let (mut rng, mut model, mut cursors) =
            (Rng::with_seed(seed), Model::default(), vec![Cursor::default()]);
        // Within the time for which the script keeps a record that has ended.
        for step in 0..50 {
            let now = START + step * SECOND;
            let orders = (0..rng.u8(..3)).map(|_| any_order(&mut rng, now)).collect();
            let (name, after) = (seed.to_string().into(), rng.choice(&cursors).copied());
            let call = Call::Controls(ControlCall { name, now, orders, after, tallied: None });
            let (slot, request) = wire.request(&call);
            let reply = client.call(slot, request, Instant::now() + PATIENCE).unwrap();
            let (Ok(Reply::Controls(real)), Reply::Controls(modelled)) =
                (wire.reply(&call, reply), model.call(0, &call))
            else {
                panic!("seed {seed}: no report for {call:?}");
            };
            assert_eq!(real, modelled, "seed {seed}: {call:?}");
            cursors.push(real.cursor);
        }
    }
}
