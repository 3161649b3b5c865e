//! The client against real servers.

mod address;
mod cluster;
mod link;
mod pipeline;
mod sentinel;
mod server;
#[cfg(feature = "tls")]
mod tls;

use std::time::{Duration, Instant};

use redis::Value;
use tidegate_testkit::PATIENCE;

use super::reactor::GRACE;
use super::{Address, Args, Client, Fault, FaultKind, Request, Script, hash_slot};

const SHORT: Duration = Duration::from_millis(150);

fn client(url: &str) -> Client {
    Client::new(Address::parse(url).unwrap())
}

/// Adds 1 to each key in one script, which returns the last total.
fn addition(keys: &[&str]) -> Request {
    let source =
        "local n for _, key in ipairs(KEYS) do n = redis.call('INCRBY', key, ARGV[1]) end return n";
    let (mut names, mut args) = (Args::default(), Args::default());
    for key in keys {
        names.bytes(key.as_bytes());
    }
    Request::script(&Script::new(source.into()), &names, args.int(1))
}

fn add_within(client: &Client, slot: u16, keys: &[&str], timeout: Duration) -> Result<i64, Fault> {
    let reply = client.call(slot, addition(keys), Instant::now() + timeout)?;
    Ok(redis::from_redis_value(reply).unwrap())
}

fn add(client: &Client, key: &str) -> Result<i64, Fault> {
    add_within(client, hash_slot(key.as_bytes()), &[key], PATIENCE)
}

fn add_briefly(client: &Client, key: &str) -> Result<i64, Fault> {
    add_within(client, hash_slot(key.as_bytes()), &[key], SHORT)
}

#[track_caller]
fn assert_times_out_unsent(client: &Client, key: &str) {
    let (began, result) = (Instant::now(), add_briefly(client, key));
    // A caller that gives up on a stalled I/O thread cannot know what was sent.
    if began.elapsed() < SHORT + GRACE {
        assert_fault(result, FaultKind::NotApplied, "timed out");
    } else {
        result.unwrap_err();
    }
}

impl Client {
    fn command(&self, slot: u16, command: &redis::Cmd, deadline: Instant) -> Result<Value, Fault> {
        self.call(slot, super::Request::command(command), deadline)
    }
}

fn block_on_stream(client: &Client) -> Result<Value, Fault> {
    let mut read = redis::cmd("XREAD");
    read.arg(&["BLOCK", "0", "STREAMS", "stream", "$"]);
    client.command(hash_slot(b"stream"), &read, Instant::now() + PATIENCE)
}

#[track_caller]
fn assert_fault<T: std::fmt::Debug>(result: Result<T, Fault>, kind: FaultKind, cause: &str) {
    let fault = result.unwrap_err();
    assert_eq!(fault.kind, kind, "{fault}");
    assert!(fault.message.contains(cause), "{fault}");
    assert!(!fault.message.contains("s3cret"), "{fault}");
}
