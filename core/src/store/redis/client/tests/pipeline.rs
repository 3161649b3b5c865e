use std::sync::{Arc, mpsc};

use tidegate_testkit::{Cluster, Distant, Fault as Break, Proxy, Redis, Sharded, wait_until};

use super::FaultKind::{CrossSlot, MaybeApplied, NotApplied};
use super::*;
use crate::base::future::{Pending, block_on, block_until};
use crate::store::redis::client::Reply;
use crate::store::redis::client::pool::MAX_IDLE;

fn send(client: &Client, key: &str, timeout: Duration) -> Pending<Reply> {
    client.send(hash_slot(key.as_bytes()), addition(&[key]), Instant::now() + timeout)
}

fn echo(client: &Client, text: &[u8]) -> Pending<Reply> {
    client.send(0, Request::command(redis::cmd("ECHO").arg(text)), Instant::now() + PATIENCE)
}

#[test]
fn many_calls_to_a_distant_server_share_a_few_connections_and_get_their_own_replies() {
    let redis = Redis::start();
    let distant = Distant::start(&redis, Duration::from_millis(50));
    let client = client(&distant.url());
    let text = |number: usize| number.to_string().repeat(number % 50).into_bytes();
    let calls: Vec<_> =
        (0..10_000).map(|n| (echo(&client, &text(n)), send(&client, "k", PATIENCE))).collect();
    for (number, (echo, addition)) in calls.into_iter().enumerate() {
        assert_eq!(block_on(echo).unwrap(), Value::BulkString(text(number)));
        block_on(addition).unwrap();
    }
    assert_eq!(redis.query::<i64>(&["GET", "k"]), 10_000);
    assert!(distant.accepted() <= MAX_IDLE, "{}", distant.accepted());
}

#[test]
fn replies_are_read_whole_however_they_are_split() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let client = client(&proxy.url());
    let nested = "return {1, {'ab', {}, false}, {ok = 'fine'}, -20, {{'x\\r\\ny'}}}";
    let mut command = redis::cmd("EVAL");
    let whole = client.command(0, command.arg(nested).arg(0), Instant::now() + PATIENCE).unwrap();
    proxy.set(Break::DripReply(Duration::from_millis(1)));
    let calls =
        [(); 3].map(|()| client.send(0, Request::command(&command), Instant::now() + PATIENCE));
    calls.into_iter().for_each(|call| assert_eq!(block_on(call).unwrap(), whole));
}

#[test]
fn calls_larger_than_the_socket_holds_are_pipelined() {
    let mut servers = vec![Redis::start()];
    servers.extend(cfg!(feature = "tls").then(Redis::start_tls));
    for redis in servers {
        let client = client(&redis.url());
        let calls = [1, 2, 3].map(|byte| (byte, echo(&client, &vec![byte; 6 << 20])));
        for (byte, call) in calls {
            assert!(block_on(call).unwrap() == Value::BulkString(vec![byte; 6 << 20]));
        }
    }
}

#[test]
fn a_timeout_closes_no_connection_and_its_late_reply_goes_to_nobody() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let client = client(&proxy.url());
    let id = || {
        block_on(client.send(
            0,
            Request::command(redis::cmd("CLIENT").arg("ID")),
            Instant::now() + PATIENCE,
        ))
    };
    block_on(send(&client, "k", PATIENCE)).unwrap();
    let first = id().unwrap();
    // A second each to send the call, to give it up, and to read the reply before the client takes
    // the connection for dead.
    let timeout = Duration::from_secs(1);
    let blocking = || add_within(&client, 0, &["k"], timeout).map(Value::Int);
    let awaited = || block_on(send(&client, "k", timeout));
    for call in [&awaited as &dyn Fn() -> Reply, &blocking] {
        proxy.arm(Break::DelayReply(2 * timeout), "EVALSHA");
        assert_fault(call(), MaybeApplied, "timed out");
        let Value::Int(first) = first else { panic!("{first:?}") };
        // Whichever connection answers, it is with the right reply.
        assert_eq!(block_on(echo(&client, b"x")).unwrap(), Value::BulkString(b"x".into()));
        let began = Instant::now();
        wait_until("the first connection serves again", || {
            // If it came back while the second was out, it is under that one in the pool.
            let mut read = redis::cmd("XREAD");
            read.arg(&["BLOCK", "50", "STREAMS", "none", "$"]);
            let hold = || client.send(0, Request::command(&read), Instant::now() + PATIENCE);
            let (held, id) = ((began.elapsed() > timeout + 4 * SHORT).then(hold), id());
            held.map(block_on).transpose().unwrap();
            id.unwrap() == Value::Int(first)
        });
    }
    assert_eq!(redis.query::<i64>(&["GET", "k"]), 3);
}

#[test]
fn a_silent_connection_is_passed_over_and_then_closed() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let client = client(&proxy.url());
    block_on(send(&client, "k", PATIENCE)).unwrap();
    let id = redis::cmd("CLIENT").arg("ID").clone();
    let Ok(Value::Int(id)) = client.command(0, &id, Instant::now() + PATIENCE) else { panic!() };
    proxy.arm(Break::LoseReply, "EVALSHA");
    assert_fault(block_on(send(&client, "k", Duration::from_secs(2))), MaybeApplied, "timed out");
    assert_eq!(block_on(send(&client, "k", PATIENCE)).unwrap(), Value::Int(3));
    wait_until("the silent connection is closed", || {
        redis.query::<String>(&["CLIENT", "LIST", "ID", &id.to_string()]).is_empty()
    });
}

#[test]
fn a_stalled_connection_takes_calls_when_no_other_can_be_had() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let client = client(&proxy.url());
    let full = Request::command(redis::cmd("CONFIG").arg(&["SET", "maxclients", "1"]));
    block_on(send(&client, "k", PATIENCE)).unwrap();
    block_on(client.send(0, full, Instant::now() + PATIENCE)).unwrap();
    proxy.arm(Break::DelayReply(Duration::from_secs(2)), "EVALSHA");
    let (dials, mut calls) = (proxy.accepted(), vec![send(&client, "k", PATIENCE)]);
    wait_until("another connection is tried", || {
        calls.push(send(&client, "k", PATIENCE));
        proxy.accepted() > dials
    });
    calls.into_iter().for_each(|call| _ = block_on(call).unwrap());
}

#[test]
fn a_server_that_greets_and_never_answers_gets_few_connections() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    (0..1000).for_each(|_| proxy.arm(Break::LoseReply, "EVALSHA"));
    let (client, began) = (client(&proxy.url()), Instant::now());
    wait_until("calls have stalled for long", || {
        drop(send(&client, "k", 10 * PATIENCE));
        proxy.fired() > MAX_IDLE
    });
    assert!(began.elapsed() >= Duration::from_secs(3));
    proxy.heal();
    wait_until("calls are answered again", || add_briefly(&client, "k").is_ok());
}

#[test]
fn a_call_with_less_time_than_a_round_trip_is_refused_unsent() {
    let redis = Redis::start();
    let distant = Distant::start(&redis, Duration::from_millis(200));
    let client = client(&distant.url());
    (0..9).for_each(|_| assert!(add(&client, "k").is_ok()));
    let time = Duration::from_millis(100);
    // If the I/O thread is late, the call has simply timed out.
    assert_fault(block_on(send(&client, "k", time)), NotApplied, "timed out");
    assert_fault(add_within(&client, 0, &["k"], time), NotApplied, "round trip");
    assert_eq!(add(&client, "k").unwrap(), 10);
}

#[test]
fn calls_that_a_frozen_server_never_took_are_not_applied() {
    let redis = Redis::start();
    let client = client(&redis.url());
    add(&client, "k").unwrap();
    let huge = addition(&[&"k".repeat(32 << 20)]);
    redis.freeze();
    let before = send(&client, "k", PATIENCE);
    let stuck = client.send(0, huge, Instant::now() + Duration::from_secs(1));
    let (hasty, patient) = (send(&client, "k", SHORT), send(&client, "k", PATIENCE));
    assert_fault(block_on(hasty), NotApplied, "timed out");
    assert_fault(block_on(stuck), NotApplied, "timed out");
    redis.thaw();
    assert!(block_on(before).is_ok() && block_on(patient).is_ok());
    assert_eq!((redis.query::<i64>(&["GET", "k"]), redis.query::<i64>(&["DBSIZE"])), (3, 1));
}

#[test]
fn each_callback_runs_once_through_cuts_panics_and_closing() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let (client, (sender, replies)) = (client(&proxy.url()), mpsc::channel());
    client.submit(0, addition(&["other"]), Instant::now() + PATIENCE, |_| panic!("a bad callback"));
    for number in 0..3000 {
        let sender = sender.clone();
        let done = move |reply: Reply| sender.send((number, reply.map_err(|it| it.kind))).unwrap();
        client.submit(0, addition(&["k"]), Instant::now() + 10 * PATIENCE, done);
        match number {
            500 | 1500 => drop(add(&client, "other")),
            1000 => proxy.cut_all(),
            2000 => proxy.black_hole(),
            2500 => client.close(),
            _ => {}
        }
    }
    drop(sender);
    let mut replies: Vec<_> = std::iter::from_fn(|| replies.recv_timeout(PATIENCE).ok()).collect();
    replies.sort_by_key(|(number, _)| *number);
    assert!(replies.iter().map(|(number, _)| *number).eq(0..3000));
    assert!(replies[2501..].iter().all(|(_, reply)| *reply == Err(NotApplied)));
    let count =
        |wanted: fn(&Result<_, _>) -> bool| replies.iter().filter(|it| wanted(&it.1)).count();
    let (applied, possible) = (count(Result::is_ok), count(|reply| *reply != Err(NotApplied)));
    let stored = redis.query::<Option<usize>>(&["GET", "k"]).unwrap_or(0);
    assert!((applied..=possible).contains(&stored), "{applied} {stored} {possible}");
}

#[test]
fn a_dropped_future_still_runs_and_a_callback_may_submit() {
    let redis = Redis::start();
    let (client, (sender, replies)) = (Arc::new(client(&redis.url())), mpsc::channel());
    drop(send(&client, "k", PATIENCE));
    let (again, deadline) = (client.clone(), Instant::now() + PATIENCE);
    client.submit(0, addition(&["k"]), deadline, move |_| {
        again.submit(0, addition(&["k"]), deadline, move |reply| sender.send(reply).unwrap());
    });
    replies.recv_timeout(PATIENCE).unwrap().unwrap();
    wait_until("all three have run", || redis.query::<i64>(&["GET", "k"]) == 3);
}

#[test]
fn a_blocking_read_holds_up_no_other_call() {
    let redis = Redis::start();
    let client = client(&redis.url());
    let mut read = redis::cmd("XREAD");
    read.arg(&["BLOCK", "0", "STREAMS", "stream", "$"]);
    let blocked = client.send(0, Request::command(&read), Instant::now() + 10 * PATIENCE);
    assert_eq!(block_on(send(&client, "k", PATIENCE)).unwrap(), Value::Int(1));
    wait_until("the read blocks", || redis.info("blocked_clients") == "1");
    redis.query::<()>(&["XADD", "stream", "*", "a", "b"]);
    assert!(matches!(block_on(blocked), Ok(Value::Array(_))));

    let timed_out =
        client.send(0, Request::command(&read), Instant::now() + Duration::from_secs(2));
    assert_fault(block_on(timed_out), MaybeApplied, "timed out");
    wait_until("its connection is closed", || redis.info("blocked_clients") == "0");
}

#[test]
fn futures_pass_a_frozen_primary_and_follow_a_moved_slot() {
    let cluster = Cluster::start();
    let client = client(&cluster.url());
    let owner = |key: &str| cluster.owner(hash_slot(key.as_bytes()));
    let (frozen, healthy) = ("a", "b");
    assert_ne!(owner(frozen), owner(healthy));
    [frozen, healthy].iter().for_each(|key| assert_eq!(add(&client, key).unwrap(), 1));
    let migration = cluster.begin_migration(hash_slot(b"b"), 3 - owner(frozen) - owner(healthy));
    migration.move_keys(1);
    assert_eq!(block_on(send(&client, healthy, PATIENCE)).unwrap(), Value::Int(2));
    migration.finish();

    cluster.node(owner(frozen)).freeze();
    let stuck: Vec<_> = (0..100).map(|_| send(&client, frozen, 10 * PATIENCE)).collect();
    assert_eq!(block_on(send(&client, healthy, PATIENCE)).unwrap(), Value::Int(3));
    cluster.node(owner(frozen)).thaw();
    assert!(stuck.into_iter().all(|call| block_on(call).is_ok()));
}

#[test]
fn the_child_of_a_fork_has_its_own_connections_and_no_call_hangs_there() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let client = client(&proxy.url());
    add(&client, "k").unwrap();
    proxy.arm(Break::DelayReply(Duration::from_secs(2)), "ECHO");
    let mut inherited = echo(&client, b"x");
    wait_until("the call is on its way", || proxy.fired() == 1);
    // SAFETY: the child uses only the client, which is made for this, and leaves by `_exit`.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let lost = block_until(Instant::now(), &mut inherited);
        let works = lost.is_some_and(|reply| reply.is_err_and(|fault| fault.kind == MaybeApplied))
            && block_on(send(&client, "k", PATIENCE)).is_ok();
        client.close();
        // SAFETY: it ends the process.
        unsafe { libc::_exit(i32::from(!works)) };
    }
    let child = rustix::process::Pid::from_raw(child);
    let ended = rustix::process::waitpid(child, rustix::process::WaitOptions::empty());
    assert_eq!(ended.unwrap().unwrap().1.exit_status(), Some(0));
    assert_eq!(block_on(inherited).unwrap(), Value::BulkString(b"x".into()));
    assert_eq!(add(&client, "k").unwrap(), 3);
}

#[test]
fn shards_behind_one_address_give_a_fault_of_their_own() {
    let sharded = Sharded::start();
    let client = client(&sharded.url());
    assert_fault(add_within(&client, 0, &["a", "b"], PATIENCE), CrossSlot, "CROSSSLOT");
    assert_eq!(add_within(&client, 0, &["{a}b", "a"], PATIENCE).unwrap(), 1);
    assert_eq!(sharded.server().query::<i64>(&["DBSIZE"]), 2);
}

#[test]
fn a_caller_that_blocks_after_a_pipelined_call_reuses_its_connection() {
    let redis = Redis::start();
    let proxy = Proxy::start(&redis);
    let mut dials = 0;
    for _ in 0..100 {
        let began = Instant::now();
        let client = Client::new(Address::parse(&proxy.url()).unwrap());
        block_on(echo(&client, b"x")).unwrap();
        client.command(0, &redis::cmd("PING"), Instant::now() + PATIENCE).unwrap();
        // A call that waits for a connection starts another dial every 400 ms.
        dials += 1 + began.elapsed().as_millis() as usize / 400;
        assert!(proxy.accepted() <= dials, "{} connections", proxy.accepted());
    }
}
