//! Several nodes in this process, through the public API.

use std::time::Duration;

use tidegate_testkit::{PATIENCE, wait_until};

use super::super::Gossip;
use super::super::address::GossipAddress;
use super::*;
use crate::api::together::check_all;
use crate::base::error::Error;
use crate::limit::options::{Algorithm, Mode, OnOutage};
use crate::store::interface::Store;

const NEVER: Duration = Duration::from_secs(3600);

fn member(ports: &Ports, number: usize) -> Builder {
    builder(&ports.port(number), &ports.address(0)).sync_interval(NEVER).timeout(PATIENCE)
}

fn pair(ports: &Ports) -> [Limiter; 2] {
    let pair = [0, 1].map(|number| member(ports, number).build().unwrap());
    wait_until("they meet", || pair.iter().all(|limiter| limiter.stats().nodes == 2));
    pair
}

#[test]
fn flush_and_close_deliver_and_a_new_node_starts_caught_up() {
    let ports = Ports::reserve();
    let [first, second] = pair(&ports);
    assert!(second.check("k", 5).allowed);
    assert_eq!((second.stats().unsent, used(&first, "k")), (5, 0));
    second.flush(PATIENCE).unwrap();
    assert_eq!((second.stats().unsent, used(&first, "k")), (0, 5));
    assert!(second.allow("k"));
    second.close().unwrap();
    assert_eq!(used(&first, "k"), 6);
    assert!(second.allow("k") && !second.stats().connected && second.flush(PATIENCE).is_err());
    wait_until("the port is free", || is_free(ports.first + 1));
    assert_eq!(used(&member(&ports, 2).build().unwrap(), "k"), 6);
}

#[test]
fn a_used_up_key_is_refused_by_a_node_that_never_saw_it() {
    let ports = Ports::reserve();
    let [first, second] = pair(&ports);
    assert!(first.check("k", LIMIT).allowed);
    wait_until("the early send arrives", || used(&second, "k") == LIMIT);
    assert!(!second.allow("k"));
}

#[test]
fn a_key_under_another_rate_is_shared_and_judged_by_that_rate() {
    const LARGE: u64 = 9_000_000_000_000;
    let ports = Ports::reserve();
    let [first, second] = pair(&ports);
    let large = |limiter: &Limiter| limiter.with_rate(&format!("{LARGE}/366 days")).unwrap();
    assert!(large(&first).check("k", LARGE - 7).allowed);
    wait_until("the early send arrives", || large(&second).peek("k", 0).remaining == 7);
    assert!(!second.allow("k") && !large(&second).check("k", 8).allowed);
    assert!(large(&second).check("k", 7).allowed);
    large(&second).flush(PATIENCE).unwrap();
    assert!(!large(&first).allow("k"));
    for stats in [first.stats(), second.stats()] {
        assert_eq!((stats.overshoot, stats.disagreeing_nodes), (0, 0));
    }
}

#[test]
fn the_billing_day_cannot_change() {
    let url = format!("gossip://127.0.0.1:0?secret={SECRET}");
    let limiter = Limiter::builder("9/month from day 17").name("api").store(url).build().unwrap();
    for rate in ["9/month from day 3", "9/month"] {
        for error in [limiter.with_rate(rate).unwrap_err(), limiter.set_rate(rate).unwrap_err()] {
            let Error::Invalid(why) = error else { panic!("{error:?}") };
            assert!(why.contains("billing day") && why.contains("`from day 17`"), "{why}");
        }
    }
    assert_eq!(limiter.rate(), "9/month from day 17");
    assert_eq!(limiter.with_rate("20/month from day 17").unwrap().check("k", 1).remaining, 19);
}

#[test]
fn limiters_with_one_url_share_a_port_and_those_with_one_name_their_counts() {
    let ports = Ports::reserve();
    let build = |name| member(&ports, 0).name(name).build().unwrap();
    let (one, twin, other) = (build("api"), build("api"), build("other"));
    assert!(one.check("k", 2).allowed && twin.allow("k"));
    one.close().unwrap();
    assert_eq!((used(&twin, "k"), used(&other, "k")), (3, 0));
    twin.flush(PATIENCE).unwrap();
    assert_eq!(used(&build("api"), "k"), 3);
    let clash = builder(&ports.port(0), "").build().unwrap_err().to_string();
    assert!(clash.contains("in use") && clash.contains("range"), "{clash}");
}

#[test]
fn peers_are_found_by_name() {
    let ports = Ports::reserve();
    let seed = member(&ports, 0).build().unwrap();
    let _named = builder("0", &format!("localhost:{}", ports.port(0))).build().unwrap();
    wait_until("they meet", || seed.stats().nodes == 2);
}

#[test]
fn a_name_that_stops_resolving_keeps_its_address_and_holds_up_no_other() {
    let url = format!("gossip://127.0.0.1:7?peers=lost,moved&secret={SECRET}");
    let (address, mut known) = (GossipAddress::parse(&url).unwrap(), Default::default());
    address.resolve_peers(&mut known, |_| Ok(vec![[192, 0, 2, 1].into()]));
    let (peers, failure) = address.resolve_peers(&mut known, |host| match host {
        "moved" => Ok(vec![[192, 0, 2, 2].into()]),
        _ => Err(std::io::ErrorKind::NotFound.into()),
    });
    assert_eq!(format!("{peers:?}"), "[192.0.2.1:7, 192.0.2.2:7]");
    assert!(failure.unwrap().contains("peer 1"));
}

#[test]
fn an_undo_cancels_what_is_unsent() {
    let ports = Ports::reserve();
    let [first, second] = pair(&ports);
    let local = Limiter::new("1/day").unwrap();
    // Each look at `local` passes, and its second charge does not.
    assert!(!check_all(&[(&first, "k", 9), (&local, "k", 1), (&local, "k", 1)]).allowed);
    assert!(first.allow("k"));
    first.flush(PATIENCE).unwrap();
    assert_eq!((used(&first, "k"), used(&second, "k")), (1, 1));
}

#[test]
fn a_node_with_another_secret_counts_alone_and_both_say_so() {
    let ports = Ports::reserve();
    let seed = member(&ports, 0).build().unwrap();
    let url = format!("gossip://{}?secret={SECRET}!&peers={}", ports.address(1), ports.address(0));
    let stranger = builder("", "").store(url).timeout(Duration::from_millis(10)).build().unwrap();
    assert!(stranger.allow("k"));
    let why = stranger.flush(Duration::from_millis(50)).unwrap_err().to_string();
    assert!(why.contains("no peer answers"), "{why}");
    wait_until("the seed notices", || {
        seed.stats().last_error.is_some_and(|e| e.contains("secret"))
    });
    assert!(!stranger.stats().connected && stranger.close().is_err());
    assert_eq!((stranger.stats().dropped, used(&seed, "k"), seed.stats().nodes), (1, 0, 1));
    assert!(!format!("{stranger:?} {:?} {:?}", stranger.stats(), seed.stats()).contains(SECRET));
}

#[test]
fn a_fault_is_reported_and_the_node_rejoins_with_nothing_doubled() {
    let ports = Ports::reserve();
    let peer = member(&ports, 0).build().unwrap();
    let (_, settings) = member(&ports, 1).check().unwrap();
    let store = Gossip::open(&settings).unwrap();
    let faulty = Limiter::over(store.clone() as std::sync::Arc<dyn Store>, settings);
    wait_until("they meet", || faulty.stats().nodes == 2);
    assert!(faulty.check("k", 5).allowed && faulty.flush(PATIENCE).is_ok() && faulty.allow("k"));
    assert_eq!(store.link().unwrap().hub.with(|_, _| panic!("on purpose")), None::<()>);
    assert!(faulty.stats().last_error.unwrap().contains("on purpose"));
    faulty.flush(PATIENCE).unwrap();
    wait_until("both know", || (used(&peer, "k"), used(&faulty, "k")) == (6, 6));
}

#[test]
fn what_gossip_cannot_do_is_a_clear_error() {
    let refused = |builder: Builder, word| match builder.build() {
        Err(Error::Invalid(why)) => assert!(why.contains(word) && why.contains("gossip"), "{why}"),
        other => panic!("{other:?}"),
    };
    refused(builder("0", "").mode(Mode::Strict), "strict");
    refused(builder("0", "").mode(Mode::Leased), "leased");
    refused(builder("0", "").algorithm(Algorithm::TokenBucket), "token_bucket");
    refused(builder("0", "").on_outage(OnOutage::Deny), "deny");
    refused(builder("0", "").on_outage(OnOutage::Divide), "divide");
    let url = format!("gossip://127.0.0.1:0?secret={SECRET}");
    refused(Limiter::builder("5/s burst 9").name("api").store(&url), "burst");
    let limiter = Limiter::builder("5/s; 9/day").name("api").store(url).build().unwrap();
    let algorithms: Vec<_> = limiter.rates().into_iter().map(|(_, algorithm)| algorithm).collect();
    assert_eq!(algorithms, [Algorithm::SlidingWindow, Algorithm::FixedWindow]);
    assert!(matches!(limiter.refund("k", 1), Err(Error::Invalid(why)) if why.contains("refund")));
    assert!(matches!(limiter.reset("k"), Err(Error::Invalid(why)) if why.contains("reset")));
    assert_eq!(limiter.store().unwrap(), "gossip://127.0.0.1:0");
}

#[test]
fn a_bad_url_names_the_cause_and_never_the_secret() {
    for (url, cause) in [
        ("", "address to bind"),
        ("127.0.0.1?secret=$", "needs a port"),
        ("$:1?secret=$", "must be an IP address"),
        ("$@127.0.0.1:1", "address to bind"),
        ("::1:7946?secret=$", "brackets"),
        ("127.0.0.1:9-1?secret=$", "rising range"),
        ("127.0.0.1:1-999?secret=$", "at most 256"),
        ("127.0.0.1:1", "secret is required"),
        ("127.0.0.1:1?secret=short", "from 16"),
        ("127.0.0.1:1?secret=$&secret=$", "only one"),
        ("127.0.0.1:1?secret=a&$", "option 2 is unknown"),
        ("127.0.0.1:1?secret=%ff$", "UTF-8"),
        ("127.0.0.1:1?secret_env=$", "is not set"),
        ("127.0.0.1:1?secret_file=$", "cannot be read"),
        ("127.0.0.1:1?secret_file=/dev/zero", "to 4096"),
        ("127.0.0.1:1?peers=a,b;secret=$", "peer 2"),
        ("127.0.0.1:1?peers=[::1]&secret=$", "IP version"),
        ("127.0.0.1:0?peers=a&secret=$", "port other than 0"),
        ("127.0.0.1:1?secret=$&interval=5s", "sync_interval"),
        ("127.0.0.1:1?secret=$&early_sends=$", "true or false"),
    ] {
        let url = format!("gossip://{}", url.replace('$', SECRET));
        let why = GossipAddress::parse(&url).err().expect(&url).to_string();
        assert!(why.contains(cause) && !why.contains(SECRET), "{url}: {why}");
    }
}

#[test]
fn a_variable_that_nothing_expanded_is_no_secret() {
    let parse = |secret| GossipAddress::parse(&format!("gossip://127.0.0.1:1?secret={secret}"));
    for slip in
        ["$TIDEGATE_SECRET", "${TIDEGATE_SECRET}", "$(TIDEGATE_SECRET)", "{{ gossip.secret }}"]
    {
        assert!(parse(slip).err().expect(slip).to_string().contains("secret_env"));
    }
    assert!(parse("$k3Vq9xTm2LwZ8pRd").is_ok() && parse("{k3Vq9+Tm2/wZ8pR=}").is_ok());
}

#[test]
fn peers_take_the_ports_of_the_address_unless_they_have_their_own() {
    let url = format!("gossip://[::]:7-8/?peers=192.0.2.1, [2001:db8::1]:9,&secret={SECRET}");
    let peers = GossipAddress::parse(&url).unwrap().numeric_peers();
    assert_eq!(format!("{peers:?}"), "[192.0.2.1:7, 192.0.2.1:8, [2001:db8::1]:9]");
    assert_eq!(crate::base::url::redact(&url), "gossip://[::]:7-8/");
}

#[test]
fn a_secret_is_the_same_from_a_url_a_saved_file_and_the_environment() {
    let ports = Ports::reserve();
    // Setting a variable would race with the other tests, so this borrows one that cargo sets.
    let (variable, secret) = ("CARGO_PKG_DESCRIPTION", env!("CARGO_PKG_DESCRIPTION"));
    let file = std::env::temp_dir().join(format!("tidegate-secret-{}", std::process::id()));
    std::fs::write(&file, format!("\u{feff}{secret}\r\n")).unwrap();
    let options = [
        format!("secret={}", secret.replace(' ', "%20")),
        format!("secret_file={}", file.display()),
        format!("secret_env={variable}"),
    ];
    let build = |(number, option)| {
        let url = format!("gossip://{}?peers={}&{option}", ports.address(number), ports.address(0));
        builder("", "").store(url).build().unwrap()
    };
    let nodes: Vec<_> = options.into_iter().enumerate().map(build).collect();
    std::fs::remove_file(file).unwrap();
    wait_until("they meet", || nodes.iter().all(|node| node.stats().nodes == 3));
}
