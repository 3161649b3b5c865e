//! Writes the fixtures. It is compiled only in a checkout of the release; see `../README.md`.

use std::fs::{self, File};
use std::process::Command;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use redis::Value;
use tempfile::TempDir;
use tidegate::admin::Admin;
use tidegate::{Algorithm, Builder, Limiter, Mode};
use tidegate_testkit::{PATIENCE, Redis};

use super::cases::*;
use super::redis_data::{admin, open, server};
use super::restamp::restamp;
use super::shm_files::{FULL_KEYS, MANY_KEYS, full};
use crate::cases::*;
use crate::fixture;
use crate::shm_files::MAX_KEYS;
use crate::spending::{spend, spend_previous_window};

const IMPOSED_RATE: &str = "70/366 days";

fn spend_and_impose(open: impl Fn(Builder) -> Limiter, admin: &Admin) {
    let (month, plans) = (open(month()), open(plans()));
    keys().for_each(|(key, used)| assert!(key.check(&month, used).allowed));
    assert!(month.with_rate(MONTHLY_PLAN).unwrap().check(CUSTOMER, CUSTOMER_USED).allowed);
    assert!(plans.with_rate(BUCKET_PLAN).unwrap().check(CUSTOMER, CUSTOMER_USED).allowed);

    let controls = open(controlled("controls").ban(CONTROL_LENGTH));
    keys().for_each(|(key, _)| controls.block(key.bytes(), CONTROL_LENGTH).unwrap());
    assert!(controls.check(BANNED, LIMIT).allowed && !controls.allow(BANNED));
    assert!(controls.check(OVERRIDDEN, OVERRIDDEN_USED).allowed);
    admin.override_rate("controls", OVERRIDDEN, IMPOSED_RATE, CONTROL_LENGTH).unwrap();
    admin.block("controls", BLOCKED_BY_OPERATOR, CONTROL_LENGTH).unwrap();
    admin.block("controls", UNBLOCKED, CONTROL_LENGTH).unwrap();
    admin.unset_key("controls", UNBLOCKED).unwrap();

    let (lowered, relaxed) = (open(controlled("lowered")), open(controlled("relaxed")));
    assert!(lowered.allow("someone") && relaxed.allow("someone"));
    admin.set_rate("lowered", IMPOSED_RATE, CONTROL_LENGTH).unwrap();
    admin.set_dry_run("relaxed", true, CONTROL_LENGTH).unwrap();
    for limiter in [month, plans, controls, lowered, relaxed] {
        limiter.flush(PATIENCE).unwrap();
        limiter.close().unwrap();
    }
}

/// The strings of a reply, in order, as the words of a command.
fn words(value: &Value) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
    match value {
        Value::BulkString(bytes) => percent_encode(bytes, ESCAPED).to_string(),
        Value::Array(values) => Vec::from_iter(values.iter().map(words)).join(" "),
        other => panic!("{other:?}"),
    }
}

/// The commands that make this key again.
fn commands_for(redis: &Redis, key: &str) -> Vec<String> {
    let mut commands = match redis.query::<String>(&["TYPE", key]).as_str() {
        "string" => vec![format!("SET {key} {}", words(&redis.query(&["GET", key])))],
        "hash" => vec![format!("HSET {key} {}", words(&redis.query(&["HGETALL", key])))],
        "zset" => {
            let members: Vec<(Value, Value)> =
                redis.query(&["ZRANGE", key, "0", "-1", "WITHSCORES"]);
            let add = |(member, score)| format!("ZADD {key} {} {}", words(&score), words(&member));
            members.into_iter().map(add).collect()
        }
        "stream" => {
            let posts: Vec<Value> = redis.query(&["XRANGE", key, "-", "+"]);
            posts.iter().map(|post| format!("XADD {key} {}", words(post))).collect()
        }
        other => panic!("{key} is a {other}"),
    };
    commands.push(format!("PEXPIREAT {key} {}", redis.query::<u64>(&["PEXPIRETIME", key])));
    commands
}

#[test]
fn redis_data() {
    let redis = server(Duration::ZERO);
    spend_and_impose(|builder| open(&redis, builder, Mode::Eventual), &admin(&redis));
    let mut keys: Vec<String> = redis.query(&["KEYS", "*"]);
    keys.sort();
    let commands = Vec::from_iter(keys.iter().flat_map(|key| commands_for(&redis, key)));
    fs::write(fixture("b0f5431/redis.txt"), commands.join("\n") + "\n").unwrap();
}

#[test]
fn shm_files() {
    let folder = TempDir::new().unwrap();
    let files = || fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let tables = || files().filter(|path| path.to_str().unwrap().contains(".tidegate"));
    let url = format!("shm://{}", folder.path().display());
    let open = |builder: Builder| builder.store(&url).build().unwrap();
    let open_small = |builder: Builder| open(builder.max_keys(MAX_KEYS));

    spend_previous_window(open_small(one_rate(Algorithm::SlidingWindow)));
    tables().for_each(|path| restamp(&path, WINDOW));
    spend(open_small);
    for (builder, keys) in [(grown(), MANY_KEYS), (full(), FULL_KEYS)] {
        let limiter = open(builder);
        (0..keys).for_each(|key| assert!(limiter.check(key, grown_use(key)).allowed));
    }
    spend_and_impose(open, &Admin::open(&url, PATIENCE).unwrap());

    for path in tables() {
        let name = format!("b0f5431/shm/{}.gz", path.file_name().unwrap().display());
        let (mut gzip, packed) = (Command::new("gzip"), File::create(fixture(&name)).unwrap());
        assert!(gzip.arg("-9nc").arg(path).stdout(packed).status().unwrap().success());
    }
}
