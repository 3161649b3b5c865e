use std::collections::HashSet;

use tidegate_testkit::{Cluster, wait_until};

use super::FaultKind::{Credentials, NotApplied};
use super::*;

fn key_on(cluster: &Cluster, node: usize) -> String {
    (0..)
        .map(|n| format!("key{n}"))
        .find(|key| cluster.owner(hash_slot(key.as_bytes())) == node)
        .unwrap()
}

#[test]
fn calls_go_straight_to_the_owner_and_past_frozen_nodes() {
    let cluster = Cluster::start();
    let routed = client(&cluster.url());
    assert_eq!(routed.endpoint(0), 0);
    let keys = [0, 1, 2].map(|node| key_on(&cluster, node));
    for (key, node) in keys.iter().zip(cluster.nodes()) {
        assert_eq!(hash_slot(key.as_bytes()), cluster.slot_of(key));
        assert_eq!(add(&routed, key).unwrap(), 1);
        assert_eq!(node.info("errorstat_MOVED"), "");
    }
    let endpoints: HashSet<_> =
        keys.iter().map(|key| routed.endpoint(hash_slot(key.as_bytes()))).collect();
    assert!(endpoints.len() == 3 && !endpoints.contains(&0));
    assert_fault(add(&client(&cluster.node(0).url()), "k"), Credentials, "use redis+cluster://");

    cluster.node(0).freeze();
    cluster.node(1).freeze();
    let fresh = client(&cluster.url());
    assert_eq!(add(&fresh, &keys[2]).unwrap(), 2);
    assert_times_out_unsent(&fresh, &keys[0]);
    assert_eq!(add(&fresh, &keys[2]).unwrap(), 3);
}

#[test]
fn a_migrating_slot_loses_and_doubles_nothing() {
    let cluster = Cluster::start();
    let client = client(&cluster.url());
    let slot = hash_slot(b"t");
    let target = (cluster.owner(slot) + 1) % 3;
    let add_both = || add_within(&client, slot, &["{t}a", "{t}b"], PATIENCE);
    assert_eq!(add_both().unwrap(), 1);
    let before = client.endpoint(slot);

    let migration = cluster.begin_migration(slot, target);
    assert_eq!(add_both().unwrap(), 2);
    migration.move_keys(1);
    assert_fault(add_both(), NotApplied, "TRYAGAIN");
    migration.move_keys(1);
    // The target has never seen the script, so this takes ASKING twice.
    assert_eq!(add_both().unwrap(), 3);
    assert_fault(add_within(&client, slot, &["{t}a", "{t}new"], PATIENCE), NotApplied, "TRYAGAIN");
    assert_eq!(client.endpoint(slot), before);

    migration.finish();
    assert_eq!(add_both().unwrap(), 4);
    assert_eq!(cluster.node(target).query::<i64>(&["GET", "{t}a"]), 4);
    wait_until("the slot has a new endpoint", || {
        add_both().is_ok() && client.endpoint(slot) != before
    });
}

#[test]
fn failovers_are_followed_after_the_only_seed_has_died() {
    let cluster = Cluster::start_with_replicas();
    let client = client(&format!("redis+cluster://127.0.0.1:{}", cluster.node(0).port()));
    let keys = [0, 1].map(|node| key_on(&cluster, node));
    assert_eq!(add(&client, &keys[1]).unwrap(), 1);
    cluster.failover(1);
    assert_eq!(add(&client, &keys[1]).unwrap(), 2);

    cluster.node(0).kill();
    assert_eq!(add(&client, &keys[1]).unwrap(), 3);
    cluster.wait_for_successor(0);
    // Until every node has heard of the successor, a slot map can still name the dead primary.
    wait_until("the dead primary's slots are served", || {
        add(&client, &keys[0]).inspect(|total| assert_eq!(*total, 1)).is_ok()
    });
}
