//! Each node is a process of its own: this test program, running only [`node`].

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tidegate_testkit::{PATIENCE, wait_until};

use super::relay::Relay;
use super::*;

const SETTINGS: &str = "TIDEGATE_TEST_GOSSIP_NODE";

#[test]
#[ignore = "the program that the other tests run as a node"]
fn node() {
    let Ok(settings) = std::env::var(SETTINGS) else { return };
    let [place, peers, interval] = settings.split(' ').collect::<Vec<_>>()[..] else { panic!() };
    let interval = Duration::from_millis(interval.parse().unwrap());
    let builder = builder(place, peers).sync_interval(interval).timeout(PATIENCE);
    let limiter = builder.build().unwrap();
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let answer = match line.split(' ').collect::<Vec<_>>()[..] {
            ["hit", key, hits] => {
                (0..hits.parse().unwrap()).filter(|_: &u64| limiter.allow(key)).count() as u64
            }
            ["check", key, cost] => limiter.check(key, cost.parse().unwrap()).allowed.into(),
            ["used", key] => used(&limiter, key),
            ["nodes"] => limiter.stats().nodes,
            ["flush"] => limiter.flush(PATIENCE).is_ok().into(),
            ["fork", children] => fork(children.parse().unwrap(), || {
                limiter.after_fork();
                limiter.allow("k") && limiter.stats().unsent == 1 && limiter.stats().nodes > 1
            }),
            // SAFETY: `fork` has no precondition, and the child goes on with this thread alone.
            ["daemonize"] if unsafe { libc::fork() } > 0 => std::process::exit(0),
            ["daemonize"] => limiter.allow("k").into(),
            _ => panic!("unknown command {line}"),
        };
        println!("\n= {answer}");
    }
    std::process::exit(0);
}

/// Returns how many of the children succeeded. They leave by a normal exit, with no `close`.
fn fork(children: usize, work: impl Fn() -> bool) -> u64 {
    let start = |_| {
        // SAFETY: `fork` has no precondition, and the child never returns to the test harness.
        match unsafe { libc::fork() } {
            0 => std::process::exit((crate::base::thread::catch_panic(&work) != Ok(true)).into()),
            child => child,
        }
    };
    let succeeded = |child: &i32| {
        let mut status = 0;
        // SAFETY: `status` is valid for the call.
        unsafe { libc::waitpid(*child, &mut status, 0) == *child && status == 0 }
    };
    (0..children).map(start).collect::<Vec<_>>().into_iter().filter(succeeded).count() as u64
}

/// Killed when it is dropped.
struct Process(Child, Lines<BufReader<ChildStdout>>);

impl Process {
    fn start(place: &str, peers: &str, interval_ms: u64) -> Self {
        let mut child = Command::new(std::env::current_exe().unwrap())
            .args(["store::gossip::tests::processes::node", "--exact", "--ignored", "--nocapture"])
            .env(SETTINGS, format!("{place} {peers} {interval_ms}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    fn ask(&mut self, command: &str) -> u64 {
        writeln!(self.0.stdin.as_ref().unwrap(), "{command}").unwrap();
        let answer = self.1.find_map(|line| line.unwrap().strip_prefix("= ")?.parse().ok());
        answer.expect("the node answers")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[track_caller]
fn wait_for_all(nodes: &mut [Process], command: &str, answer: u64) {
    let what = format!("every node answers {answer} to `{command}`");
    wait_until(&what, || nodes.iter_mut().all(|node| node.ask(command) == answer));
}

fn fleet(ports: &Ports, relay: &Relay, size: usize, interval_ms: u64) -> Vec<Process> {
    let start = |number| Process::start(&ports.port(number), &relay.address(0), interval_ms);
    let mut nodes: Vec<_> = (0..size).map(start).collect();
    wait_for_all(&mut nodes, "nodes", size as u64);
    nodes
}

#[test]
fn five_nodes_converge_on_the_exact_total_when_a_fifth_of_the_packets_is_lost() {
    let ports = Ports::reserve();
    let relay = Relay::start(&ports, 5, 20);
    let mut nodes = fleet(&ports, &relay, 5, 5);
    let lost_before = relay.switches.lost.load(Relaxed);
    for round in 0..40 {
        for (hits, node) in (1..).zip(&mut nodes) {
            assert_eq!(node.ask(&format!("hit key{} {hits}", round % 10)), hits);
        }
        assert_eq!(nodes[round % 5].ask("flush"), 1);
    }
    (0..10).for_each(|key| wait_for_all(&mut nodes, &format!("used key{key}"), 4 * 15));
    assert!(relay.switches.lost.load(Relaxed) > lost_before + 20);
}

#[test]
fn both_sides_of_a_partition_keep_limiting_and_converge_after_it_heals() {
    let ports = Ports::reserve();
    let relay = Relay::start(&ports, 5, 0);
    let mut nodes = fleet(&ports, &relay, 5, 100);
    relay.switches.partitioned.store(true, Relaxed);
    nodes.iter_mut().for_each(|node| assert_eq!(node.ask("hit k 10"), 10));
    assert_eq!(nodes[0].ask(&format!("check full {LIMIT}")), 1);
    let (two, three) = nodes.split_at_mut(2);
    for (side, size) in [(two, 2), (three, 3)] {
        wait_for_all(side, "nodes", size);
        wait_for_all(side, "used k", 10 * size);
        assert_eq!(side[1].ask("hit k 1"), 1);
    }
    wait_for_all(&mut nodes[..2], "used full", LIMIT);
    assert_eq!((nodes[1].ask("hit full 1"), nodes[2].ask("hit full 1")), (0, 1));
    relay.switches.partitioned.store(false, Relaxed);
    wait_for_all(&mut nodes, "nodes", 5);
    wait_for_all(&mut nodes, "used k", 52);
    wait_for_all(&mut nodes, "used full", LIMIT);
}

#[test]
fn a_restarted_node_doubles_nothing_and_loses_only_what_it_had_not_sent() {
    let ports = Ports::reserve();
    let relay = Relay::start(&ports, 3, 0);
    let mut nodes = fleet(&ports, &relay, 3, 3_600_000);
    assert_eq!((nodes[2].ask("hit k 7"), nodes[2].ask("flush")), (7, 1));
    assert_eq!((nodes[2].ask("hit k 3"), nodes[2].ask("used k")), (3, 10));
    nodes.pop();
    nodes.push(Process::start(&ports.port(2), &relay.address(0), 3_600_000));
    wait_for_all(&mut nodes, "used k", 7);
    wait_for_all(&mut nodes, "nodes", 3);
    assert_eq!((nodes[2].ask("hit k 2"), nodes[2].ask("flush")), (2, 1));
    wait_for_all(&mut nodes, "used k", 9);
}

#[test]
fn forked_children_take_ports_of_the_range_and_send_only_their_own_counts() {
    let ports = Ports::reserve();
    let mut parent =
        [Process::start(&format!("{}-{}", ports.port(0), ports.port(7)), "", 3_600_000)];
    assert_eq!((parent[0].ask("hit k 3"), parent[0].ask("fork 4")), (3, 4));
    assert_eq!(parent[0].ask("used k"), 7);
    wait_for_all(&mut parent, "nodes", 1);
}

#[test]
fn children_share_the_limit_though_the_range_has_no_port_for_them() {
    let ports = Ports::reserve();
    let mut parent = Process::start(&ports.port(0), "", 3_600_000);
    assert_eq!((parent.ask("hit k 3"), parent.ask("fork 4")), (3, 4));
    assert_eq!(parent.ask("used k"), 7);
}

#[test]
fn a_child_takes_over_the_port_of_a_parent_that_exits() {
    let ports = Ports::reserve();
    let mut nodes =
        [0, 1].map(|number| Process::start(&ports.port(number), &ports.address(0), 100));
    wait_for_all(&mut nodes, "nodes", 2);
    assert_eq!((nodes[1].ask("hit k 3"), nodes[1].ask("daemonize")), (3, 1));
    wait_for_all(&mut nodes, "used k", 4);
    let [seed, daemon] = nodes;
    drop(seed);
    let mut nodes = [daemon, Process::start(&ports.port(2), &ports.address(1), 100)];
    wait_for_all(&mut nodes, "used k", 4);
}
