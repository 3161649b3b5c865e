use serde_json::json;
use tempfile::TempDir;
use tidegate::Limiter;
use tidegate::http::RequestKey;
use tidegate_testkit::{PATIENCE, Port, Redis, wait_until};

use crate::{assert_fails, assert_inert, json_of, run, text_of, tidegate};

pub fn on_each_store(case: impl Fn(&str)) {
    let folder = TempDir::new().unwrap();
    case(&format!("shm://{}/store", folder.path().display()));
    case(&Redis::start().url());
}

pub fn limiter(store: &str, name: &str, used: &[(&str, u64)]) -> Limiter {
    let builder = Limiter::builder("5/300 days burst 5; 10/366 days").name(name).store(store);
    let limiter = builder.max_keys(100).timeout(PATIENCE).build().unwrap();
    assert!(used.iter().all(|(key, cost)| limiter.check(key, *cost).allowed));
    limiter.flush(PATIENCE).unwrap();
    limiter
}

#[test]
fn support_sees_and_unblocks_a_customer() {
    on_each_store(|store| {
        let api = limiter(store, "api", &[("192.0.2.1", 5), ("-7", 2)]);
        let on = |words: &[&str]| run(&[words, &["--store", store, "--name", "api"]].concat(), b"");
        let status = json_of(on(&["status", "192.0.2.1", "--json"]));
        assert_eq!((&status["limited"], &status["remaining"]), (&json!(true), &json!(0)));
        assert_eq!(status["rates"][1]["rate"], "10/366 days");
        assert_eq!(status["rates"][1]["remaining"], 5);
        assert!(text_of(on(&["status", "192.0.2.1"])).contains("is limited for another 60d"));
        assert!(text_of(on(&["status", "192.0.2.1 \r"])).contains("192.0.2.1 in api is limited"));
        assert!(text_of(on(&["status", "-7"])).contains("is within its limit"));
        assert!(text_of(on(&["status", "nobody"])).contains("has nothing in use"));

        assert_eq!(json_of(on(&["reset", "192.0.2.1", "--json"]))["before"][0]["used"], 5);
        wait_until("the node admits the key", || api.allow("192.0.2.1"));
        assert!(text_of(on(&["reset", "nobody"])).contains("It had used nothing"));
        assert_eq!(json_of(on(&["status", "-7", "--json"]))["remaining"], 3);
    });
}

#[test]
fn a_large_monthly_quota_shows_with_its_billing_day() {
    on_each_store(|store| {
        let rate = "9000000000000/month from day 17";
        let builder = Limiter::builder(rate).name("api").store(store).time_zone("Asia/Tokyo");
        let api = builder.timeout(PATIENCE).build().unwrap();
        let decision = api.check("k", 8_000_000_000_000);
        api.flush(PATIENCE).unwrap();
        let on = |words: &[&str]| run(&[words, &["--store", store, "--name", "api"]].concat(), b"");
        let month = &json_of(on(&["status", "k", "--json"]))["rates"][0];
        assert_eq!((&month["rate"], &month["billing_day"]), (&json!(rate), &json!(17)));
        let sooner = decision.reset_after.as_secs_f64() - month["reset_after"].as_f64().unwrap();
        assert!(sooner.abs() < 600.0, "the month ends at midnight in Tokyo: {month}");
        assert!(text_of(on(&["status", "k"])).contains("8,000,000,000,000"));
        assert!(text_of(on(&["list"])).contains(rate));
    });
}

#[test]
fn an_ipv6_address_finds_the_key_that_it_is_counted_under() {
    on_each_store(|store| {
        let used = [("2001:db8:1:2::/64", 1), ("2001:db8::7", 2), ("192.0.2.1", 3)];
        let _api = limiter(store, "api", &used);
        let given = ["[2001:db8:1:2:a:b:c:d]", "2001:DB8:0::7", "::ffff:192.0.2.1"];
        for (given, (key, cost)) in given.into_iter().zip(used) {
            let on =
                |verb| json_of(run(&[verb, given, "--store", store, "--name=api", "--json"], b""));
            let status = on("status");
            assert_eq!((&status["key"], &status["remaining"]), (&json!(key), &json!(5 - cost)));
            assert_eq!(on("reset")["key"], key);
            assert_eq!(on("status")["remaining"], 5);
        }
    });
}

#[test]
fn list_shows_limiters_and_nodes_of_the_store_in_the_environment() {
    on_each_store(|store| {
        let list = |words| tidegate(words).env("TIDEGATE_STORE", store).output().unwrap();
        assert_eq!(text_of(list(&["list"])), "The store has no limiters.\n");
        let _open = [limiter(store, "api", &[]), limiter(store, "\x1b[2J\u{9b}x", &[])];
        let listed = &json_of(list(&["list", "--json"]))["limiters"];
        assert_eq!(
            (&listed[0]["name"], &listed[1]["name"]),
            (&json!("\x1b[2J\u{9b}x"), &json!("api"))
        );
        assert_eq!(listed[1]["nodes"][0]["pid"], std::process::id());
        assert_eq!(listed[1]["rates"][0]["algorithm"], "token_bucket");
        assert!(text_of(list(&["list", "--name", "api"])).contains("1 live node\n"));
        assert_inert(&(text_of(list(&["list"])) + &text_of(list(&["list", "--json"]))));
    });
}

#[test]
fn an_unknown_name_is_an_error_that_gives_the_known_ones() {
    on_each_store(|store| {
        let _api = limiter(store, "api", &[]);
        for verb in ["status", "reset"] {
            let output = run(&[verb, "k", "--store", store, "--name", "apo"], b"");
            assert_fails(output, "no limiter named `apo`; it has `api`");
        }
        assert_fails(run(&["list", "--store", store, "--name", "apo"], b""), "`apo`");
    });
}

#[test]
fn a_shared_memory_folder_that_is_not_there_is_named() {
    let folder = TempDir::new().unwrap();
    let store = format!("shm://{}/mistyped", folder.path().display());
    let output = run(&["status", "k", "--store", &store, "--name", "api"], b"");
    assert_fails(output, "mistyped\" does not exist");
}

#[test]
fn a_missing_or_unusable_store_is_an_error_with_no_password() {
    let down = Port::reserve();
    let url = format!("redis://:hunter2@127.0.0.1:{}", down.number());
    assert_fails(run(&["list"], b""), "--store");
    assert_fails(run(&["list", "--store", "memory://"], b""), "only Redis and shm://");
    let error = assert_fails(run(&["list", "--store", &url], b""), "refused");
    let help = tidegate(&["list", "--help"]).env("TIDEGATE_STORE", &url).output().unwrap();
    assert!(!(error + &text_of(help)).contains("hunter2"));
}

#[test]
fn a_clients_key_reaches_its_count_on_each_route() {
    on_each_store(|store| {
        let api = limiter(store, "api", &[]);
        let key = RequestKey::new(b"192.0.2.1").for_route(&api, "GET /a\x1b");
        assert!(api.check(&key, 5).allowed);
        api.flush(PATIENCE).unwrap();
        let on = |words: &[&str]| run(&[words, &["--store", store, "--name", "api"]].concat(), b"");
        let status = json_of(on(&["status", "192.0.2.1", "--json"]));
        assert_eq!(status["limited"], true);
        assert_eq!(status["rates"][0]["route"], "GET /a\x1b");
        let text = text_of(on(&["status", "192.0.2.1"]));
        assert!(text.contains("it is refused by 5/300 days on GET /a"), "{text}");
        assert_inert(&text);

        text_of(on(&["override", "192.0.2.1", "--rate", "6/300 days"]));
        wait_until("the override holds on the route", || api.peek(&key, 1).allowed);
        assert!(text_of(on(&["reset", "192.0.2.1"])).contains("It had used 5 of 6/300 days on"));
        wait_until("the route is free", || api.peek(&key, 1).remaining == 6);
    });
}
