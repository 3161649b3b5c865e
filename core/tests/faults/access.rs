//! Passwords, ACL users, TLS and Unix sockets.

use tidegate::Error;
use tidegate::admin::Admin;
use tidegate_testkit::Cluster;

use super::*;

const SECRET: &str = "s3cr3t-w0rd";

fn with_login(url: &str, user: &str, password: &str) -> String {
    url.replacen("://", &format!("://{user}:{password}@"), 1)
}

#[track_caller]
fn assert_no_secret(text: impl std::fmt::Debug) {
    let text = format!("{text:?}");
    assert!(!text.contains(SECRET), "{text}");
}

#[track_caller]
fn assert_rejected(url: &str, cause: &str) {
    let error = patient(url, TEN).build().unwrap_err();
    assert!(matches!(&error, Error::Store(message) if message.contains(cause)), "{error:?}");
    assert_no_secret((error, logs::all()));
}

/// Every verb, in every mode and algorithm, with a second node that must hear of it.
fn use_everything(url: &str) {
    for (mode, algorithm) in modes_and_algorithms() {
        let builder = patient(url, "1000/366 days").name(mode.as_str()).algorithm(algorithm);
        let (node, other) = (joined(builder.clone().mode(mode)), joined(builder));
        assert_eq!(admitted(&node, "busy", 20), 20);
        node.refund("busy", 15).unwrap();
        assert!(node.check("k", 999).allowed);
        node.charge("k", 1).unwrap();
        flush(&node);
        wait_until("the other node hears", || other.peek("k", 1).remaining == 0);
        node.reset("k").unwrap();
        wait_until("the other node hears", || other.peek("k", 1).remaining == 1000);
        node.set_rate("2000/366 days").unwrap();
        wait_until("credit has gone back", || {
            let witness = patient(url, "1000/366 days").name(mode.as_str()).algorithm(algorithm);
            joined(witness.mode(Mode::Strict)).peek("busy", 1).remaining == 995
        });
        assert_eq!([node, other].map(|node| node.stats().last_error), [None, None]);
    }
}

/// The words of the manual's `ACL SETUSER` line that has `word`.
fn documented(word: &str) -> Vec<&'static str> {
    let mut lines = include_str!("../../../docs/reference/redis.md").lines();
    let line = lines.find(|line| line.starts_with("ACL SETUSER") && line.contains(word));
    line.expect("the line is in the manual").split(' ').collect()
}

fn refusals(redis: &Redis) -> Vec<redis::Value> {
    redis.query(&["ACL", "LOG"])
}

#[test]
fn the_documented_acl_is_enough_and_has_nothing_to_spare() {
    let (redis, acl) = (Redis::start(), documented("+evalsha"));
    redis.query::<()>(&acl);
    let url = with_login(&redis.url(), "tidegate", "PASSWORD");
    use_everything(&url);
    for command in acl.iter().filter_map(|word| word.strip_prefix('+')) {
        assert_ne!(redis.info(&format!("cmdstat_{command}")), "", "{command} is never used");
    }

    redis.query::<()>(&documented("+select"));
    redis.query::<()>(&documented("+zrangebyscore"));
    let (url, limiter) = (format!("{url}/3"), joined(patient(&format!("{url}/3"), TEN)));
    assert!(limiter.allow("k"));
    flush(&limiter);
    let admin = Admin::open(&url, PATIENCE).unwrap();
    assert_eq!(admin.status("api", "k").unwrap()[0].remaining, 9);
    admin.reset("api", "k").unwrap();
    assert_eq!(refusals(&redis), []);
}

#[test]
fn the_documented_acl_is_enough_on_a_cluster() {
    let cluster = Cluster::start();
    for node in cluster.nodes() {
        ["+evalsha", "+asking"].iter().for_each(|word| node.query::<()>(&documented(word)));
    }
    use_everything(&with_login(&cluster.url(), "tidegate", "PASSWORD"));
    assert!(cluster.nodes().iter().all(|node| refusals(node).is_empty()));
}

#[test]
fn tls_with_a_client_certificate_carries_every_mode() {
    let redis = Redis::start_tls_with(&["--requirepass", SECRET]);
    let url = with_login(&redis.url(), "", SECRET);
    use_everything(&url);
    assert_rejected(url.split("&cert_file").next().unwrap(), "cert_file");
    assert_rejected(url.split('?').next().unwrap(), "ca_file");
}

#[test]
fn a_unix_socket_carries_every_mode() {
    let redis = Redis::start_unix();
    use_everything(&redis.url());
}

#[test]
fn rejected_credentials_fail_the_build() {
    let (locked, open) = (Redis::start_with(&["--requirepass", "other"]), Redis::start());
    assert_rejected(&locked.url(), "authentication is required");
    assert_rejected(&with_login(&locked.url(), "", SECRET), "wrong user or password");
    assert_rejected(&with_login(&locked.url(), "nobody", SECRET), "wrong user or password");
    assert_rejected(&with_login(&open.url(), "", SECRET), "the server has none");
    let password = format!(">{SECRET}");
    for (rules, cause) in [(["~*", "+get"], "NOPERM"), (["~other:*", "+@all"], "NOPERM")] {
        open.query::<()>(&["ACL", "SETUSER", "weak", "reset", "on", &password, rules[0], rules[1]]);
        assert_rejected(&with_login(&open.url(), "weak", SECRET), cause);
    }
    wait_until("a failed build leaves no connection", || open.info("connected_clients") == "1");
}

#[test]
fn a_password_that_changes_is_reported_and_never_shown() {
    let redis = Redis::start();
    let set_password = |password: &str| {
        let password = format!(">{password}");
        redis.query::<()>(&["ACL", "SETUSER", "app", "reset", "on", &password, "~*", "+@all"]);
        redis.query::<()>(&["CLIENT", "KILL", "USER", "app"]);
    };
    set_password(SECRET);
    let url = with_login(&redis.url(), "app", SECRET);
    let limiter = joined(steady(&url, TEN).name("rotated"));
    assert_eq!(admitted(&limiter, "k", 3), 3);
    flush(&limiter);

    set_password("another");
    assert_eq!(admitted(&limiter, "k", 20), 7);
    wait_for_error(&limiter, "WRONGPASS");
    logs::wait_for(&limiter, "WRONGPASS");
    assert_rejected(&url, "WRONGPASS");
    let failures = [limiter.flush(Duration::from_millis(10)), limiter.reset("k")];
    assert!(failures.iter().all(Result::is_err));
    assert_no_secret((failures, &limiter, limiter.store(), limiter.stats(), logs::all()));

    set_password(SECRET);
    flush(&limiter);
    assert_eq!(stored_by(&redis, "rotated"), 10);
}

#[test]
fn no_kind_of_store_shows_a_password_when_it_is_down() {
    let redis = Redis::start();
    redis.kill();
    let host = format!("user:{SECRET}@127.0.0.1:{}", redis.port());
    let folder = tempfile::TempDir::new().unwrap();
    for url in [
        format!("redis://{host}"),
        format!("rediss://{host}"),
        format!("redis+cluster://{host}"),
        format!("redis+sentinel://{host}/main?sentinel_password={SECRET}"),
        format!("redis+unix://user:{SECRET}@{}/absent", folder.path().display()),
    ] {
        let limiter = hasty(&url, TEN).name(url.split(':').next().unwrap()).build().unwrap();
        assert!(limiter.allow("k"));
        logs::wait_for(&limiter, "outage");
        let admin = Admin::open(&url, PATIENCE).and_then(|admin| admin.list()).unwrap_err();
        let closing = limiter.close().unwrap_err();
        assert_no_secret((admin, closing, &limiter, limiter.stats(), logs::all()));
        assert_no_secret(hasty(&format!("{url}?{SECRET}"), TEN).build().err());
    }
}
