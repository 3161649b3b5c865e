//! What someone on call types, and what they are told.

use std::time::{Duration, SystemTime};

use serde_json::json;
use tidegate::{Limiter, ManualClock};
use tidegate_testkit::{PATIENCE, Redis, wait_until};

use crate::operating::{limiter, on_each_store};
use crate::{assert_fails, assert_inert, json_of, run, text_of};

#[test]
fn blocking_a_network_blocks_the_addresses_in_it() {
    on_each_store(|store| {
        let nodes = [limiter(store, "api", &[("198.51.100.7", 1)]), limiter(store, "login", &[])];
        let on = |words: &str| {
            run(&[&Vec::from_iter(words.split(' '))[..], &["--store", store]].concat(), b"")
        };
        let said = text_of(on("block 198.51.100.0/24 --all"));
        assert!(
            said.contains("login: 198.51.100.0/24 is blocked until") && said.contains("2 limiters"),
            "{said}"
        );
        text_of(on("exempt 198.51.100.5 tenant-7 --name api --for 7d"));
        let admits = |key| nodes.each_ref().map(|node| node.peek(key, 1).allowed);
        wait_until("the nodes have them", || {
            admits("198.51.100.7") == [false; 2] && admits("198.51.100.5") == [true, false]
        });
        assert!(
            text_of(on("status 198.51.100.5 --name api"))
                .starts_with("198.51.100.5 in api is exempt.")
        );
        assert!(text_of(on("list")).contains("  198.51.100.0/24 is blocked until"));
        for verb in ["unset", "reset"] {
            let said = text_of(on(&format!("{verb} 198.51.100.7 --name api")));
            assert!(
                said.contains("is still in a network: 198.51.100.0/24 is blocked")
                    && !said.contains("lifted"),
                "{said}"
            );
        }
        assert_eq!(
            json_of(on("unset 198.51.100.0/24 --all --json"))["controls"][1]["network"],
            "198.51.100.0/24"
        );
        wait_until("it is lifted", || admits("198.51.100.7") == [true; 2]);
        assert_fails(on("block 198.51.100.0/42 --all"), "`198.51.100.0/42` is not a network");
        assert_fails(on("block 198.51.100.0/24"), "--name");

        text_of(on("block 2001:db8::7 --name api"));
        wait_until("its /64 is blocked", || !admits("2001:db8::/64")[0]);
        text_of(on("reset 2001:db8::7 --name api"));
        wait_until("it is free", || admits("2001:db8::/64")[0] && admits("2001:db8::7")[0]);
    });
}

#[test]
fn each_command_says_whom_it_does_not_reach() {
    on_each_store(|store| {
        let api = limiter(store, "api", &[]);
        let _other = Limiter::builder("5/second")
            .name("other")
            .store(store)
            .timeout(PATIENCE)
            .build()
            .unwrap();
        let on = |words: &[&str]| text_of(run(&[words, &["--store", store]].concat(), b""));
        for (words, note) in [
            (
                &["set", "--rate", "2/300 days", "--name=api"][..],
                "with_rate does for a customer's plan",
            ),
            (&["set", "--rate", "2/300 days", "--name=api"], "use --at-most"),
            (&["set", "--at-most", "3/300 days", "--all"], "does not reach other, whose windows"),
            (
                &["override", "10.0.0.0/8", "--rate", "9/300 days", "--name=api"],
                "not the addresses in that network",
            ),
            (&["block", "192.0.2.256", "--name=api"], "`192.0.2.256` is no address"),
            (&["block", "2001:db8::/112", "--name=api"], "count IPv6 by /64"),
            (&["set", "--dry-run", "on", "--name=other"], "the dry run is on"),
            (&["block", "k", "--all"], "refuses nobody in other"),
        ] {
            let said = on(words);
            assert!(said.contains(note), "{said}");
        }
        let plan = api.with_rate("900/300 days").unwrap();
        wait_until("the plan is capped", || plan.peek("customer", 1).limit == 3);
    });
}

#[test]
fn a_list_is_read_as_people_paste_it() {
    let folder = tempfile::TempDir::new().unwrap();
    let store = &format!("shm://{}/store", folder.path().display());
    let _api = limiter(store, "api", &[]);
    let on = |words: &[&str], list: &[u8]| {
        run(&[words, &["--store", store, "--name=api", "--json"]].concat(), list)
    };
    let named = |output| {
        let controls = json_of(output)["controls"].as_array().unwrap().clone();
        Vec::from_iter(
            controls
                .iter()
                .map(|it| it["key"].as_str().or(it["network"].as_str()).unwrap().to_owned()),
        )
    };
    let clean = "192.0.2.1\n198.51.100.0/24\ntenant-7\n";
    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let lists = [
        clean,
        "\u{feff}192.0.2.1\r\n\r\n  198.51.100.0/24\u{a0}\r\ntenant-7",
        "# case 42\n192.0.2.1, 198.51.100.0/24,\n\"tenant-7\"\n192.0.2.1\n",
        "; a feed\n192.0.2.1:4711 # first\n198.51.100.0/24 ; SBL123\ntenant-7 # theirs",
        "```\n- `192.0.2[.]1`\n* 198.51.100.0/24;\n• tenant-7\n```",
        "[\n  \"192.0.2.1\",\t\"198.51.100.0/24\",\n  \"tenant-7\"\n]",
    ];
    for list in lists.map(Vec::from).into_iter().chain([utf16]) {
        assert_eq!(
            named(on(&["block"], &list)),
            Vec::from_iter(clean.lines()),
            "{}",
            list.escape_ascii()
        );
        assert_eq!(named(on(&["unset", "-"], &list)).len(), 3);
    }
    assert_eq!(
        named(on(&["exempt", "192.0.2.1,", "192.0.2.2", "acme, inc"], b"")),
        ["192.0.2.1", "192.0.2.2", "acme, inc"]
    );
    assert_fails(
        on(&["block"], b"192.0.2.9\n 1500 192.0.2.8\n"),
        "line 2 of standard input, ` 1500 192.0.2.8`",
    );
    assert_fails(on(&["block", "-"], b"192.0.2.9\n192.0.2/24\n"), "`192.0.2/24` is not a network");
    assert_fails(on(&["block", "-"], b"# nothing\n"), "give keys");
    assert!(named(on(&["unset", "192.0.2.9"], b"")).is_empty());
}

#[test]
fn a_reason_stays_text_in_the_log() {
    on_each_store(|store| {
        let _api = limiter(store, "api", &[]);
        let on = |words: &[&str]| run(&[words, &["--store", store]].concat(), b"");
        assert_eq!(text_of(on(&["log"])), "No operator has changed anything.\n");
        let reason = "case 42\n2030-01-01 forged\x1b[2J\u{9b}\u{202e}";
        text_of(on(&["block", "192.0.2.1", "api-secret", "--name=api", "--reason", reason]));
        let (text, changes) = (text_of(on(&["log"])), &json_of(on(&["log", "--json"]))["changes"]);
        assert!(text.contains("api: block 192.0.2.1, key ") && text.lines().count() == 1, "{text}");
        assert_eq!((&changes[0]["reason"], &changes[0]["name"]), (&json!(reason), &json!("api")));
        let both = text + &text_of(on(&["log", "--json"]));
        assert_inert(&both);
        assert!(!both.contains("secret"));
        assert_fails(on(&["block", "k", "--all", "--reason", &"x".repeat(1001)]), "1000 bytes");
    });
}

#[test]
fn top_points_to_a_flood_that_has_ended() {
    let redis = Redis::start();
    let clock =
        ManualClock::at(SystemTime::UNIX_EPOCH.elapsed().unwrap() - Duration::from_secs(300));
    let builder = Limiter::builder("0/day").name("api").store(redis.url()).timeout(PATIENCE);
    // In an outage, which is two missed syncs, a flush does not wait for its report to be stored.
    let api = builder.sync_interval(PATIENCE).clock(&clock).build().unwrap();
    assert!((0..1500).all(|_| !api.allow("flooder")));
    api.flush(PATIENCE).unwrap();
    let top = |words: &[&str]| run(&[&["top", "--store", &redis.url()], words].concat(), b"");
    let said = text_of(top(&[]));
    assert!(
        said.contains("1,500 were refused. The busiest minute began ")
            && said.contains("top --since 1h"),
        "{said}"
    );
    assert_eq!(json_of(top(&["--since", "1h", "--json"]))["keys"][0]["refused"], 1500);
    assert_eq!(json_of(top(&["--since", "2m", "--json"]))["refused_earlier"], 1500);
    assert_fails(top(&["--since", "2h"]), "1 hour");
    assert_fails(top(&["--group", "48"]), "from 1 to 32");
}
