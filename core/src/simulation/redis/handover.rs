//! Processes that share one host's tables, and are killed and stopped while they sync them.
//!
//! The process registry is left out: a test says who takes over, and when each notices what. A
//! process stops only between two inputs to its node. `models::handing_over` covers the
//! instructions in between.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use super::host::Host;
use super::{Address, Cut, CutKind, Event, Process, RedisFleet, Weather};
use crate::api::limiter::Limiter;
use crate::base::clock::{Clock, MILLISECOND, Micros, SECOND};
use crate::base::region::{Placed, Region};
use crate::limit::options::Algorithm::{self, FixedWindow, SlidingWindow, TokenBucket};
use crate::local::journal::CellView;
use crate::simulation::fleet::{Fleet, key_of};
use crate::simulation::tests::seeds;
use crate::simulation::timeline::{EPOCH, NodeClock};
use crate::store::redis::host::HostTables;
use crate::store::redis::protocol::{HostState, LedTables, MemberId, Node, SEQUENCE_MEMORY};

const HOUR: Micros = 3600 * SECOND;
const LATENCY: Micros = 5 * MILLISECOND;
const CLIENTS: usize = 6;

/// One simulated host, whose processes are the fleet's nodes.
struct Machine {
    fleet: RedisFleet,
    region: Arc<Region>,
    /// When its monotonic clock read zero.
    booted: Micros,
    host_state: Option<Arc<Placed<HostState>>>,
    term: u64,
    /// The processes that think that they lead.
    leading: BTreeMap<usize, MemberId>,
    /// The processes that are stopped, with the events that have come for each meanwhile.
    stopped: BTreeMap<usize, Vec<Event>>,
    /// By client, less what was refunded.
    admitted: [i64; CLIENTS],
}

impl Machine {
    fn new(algorithm: Algorithm, primaries: usize, booted: Micros, seed: u64) -> Self {
        let limiter = Limiter::builder("1000/hour").algorithm(algorithm).max_keys(64);
        let settings = limiter.check().unwrap().1;
        Self {
            fleet: RedisFleet::new(&settings, primaries, LATENCY, booted, seed),
            region: Region::private(HostTables::bytes(settings.max_keys)),
            booted,
            host_state: None,
            term: 0,
            leading: BTreeMap::new(),
            stopped: BTreeMap::new(),
            admitted: [0; CLIENTS],
        }
    }

    /// Two processes, of which the first leads and has caught up.
    fn with_two(algorithm: Algorithm) -> Self {
        let mut machine = Self::new(algorithm, 1, EPOCH, 1);
        let [first, _] = [machine.start(), machine.start()];
        machine.take_over(first);
        // Between two probes.
        machine.wait(SECOND + SECOND / 4);
        machine
    }

    fn start(&mut self) -> usize {
        let (fleet, now) = (&mut self.fleet, self.booted);
        let (id, clock) = (fleet.rng.u64(..), NodeClock::new(now, 0));
        let table_clock = Clock::new(Some(clock.manual.clone()));
        let tables = HostTables::within(&self.region.attach(), &fleet.settings, table_clock, 1);
        let HostTables { own, host_state, .. } = tables.unwrap().unwrap();
        self.host_state = Some(host_state.clone());
        let is_sharded = fleet.primaries.len() > 1 && !fleet.hides_shards;
        let mut node = Node::new(is_sharded, 0, now, id);
        let participant = node.add_participant("0".into(), &own, fleet.config, host_state);
        let host = Rc::new(Host::of(id, node, vec![participant], clock, now));
        fleet.processes.push(Some(Process { host, tasks: Vec::new(), wakes_at: Micros::MAX }));
        fleet.processes.len() - 1
    }

    fn host_state(&self) -> &HostState {
        self.host_state.as_ref().unwrap()
    }

    fn running(&self) -> Vec<usize> {
        let live = (0..self.fleet.processes.len()).filter(|it| self.fleet.processes[*it].is_some());
        live.filter(|it| !self.stopped.contains_key(it)).collect()
    }

    fn input(&mut self, process: usize, input: impl FnOnce(&mut Node, &Host, Micros)) {
        self.fleet.with_host(process, |host| host.input(|node, now| input(node, host, now)));
    }

    fn take_over(&mut self, process: usize) {
        self.resign(process);
        self.term += 1;
        let (term, mut id) = (self.term, 0);
        self.input(process, |node, host, now| {
            let participant = &host.limiters[0];
            let tables = LedTables { rate_set: participant.rate_set.clone(), in_use: 1, places: 1 };
            id = node.lead(participant, &tables, term, true, now).id
        });
        self.leading.insert(process, id);
    }

    fn resign(&mut self, process: usize) {
        if let Some(id) = self.leading.remove(&process) {
            self.input(process, |node, _, _| node.remove(id));
            self.host_state().scans.make();
        }
    }

    /// What a process's host thread does at each tick.
    fn poll_participant(&mut self, process: usize) {
        let (host, id) = (self.fleet.host(process).unwrap(), self.leading.get(&process).copied());
        match id.filter(|id| host.node.borrow().still_leads(*id)) {
            Some(id) => self.input(process, |node, _, now| node.serve_followers(id, true, now)),
            None => {
                self.host_state().mirror(&host.limiters[0].rate_set);
                self.resign(process);
            }
        }
    }

    fn kill(&mut self, process: usize) {
        self.fleet.crash(process);
        self.leading.remove(&process);
        self.stopped.remove(&process);
        self.host_state().scans.make();
    }

    fn stop(&mut self, process: usize) {
        self.stopped.insert(process, Vec::new());
        self.host_state().scans.make();
    }

    fn resume(&mut self, process: usize) {
        let now = self.fleet.now();
        for event in self.stopped.remove(&process).unwrap() {
            if let Event::Wake(at) = event {
                self.fleet.process(at).unwrap().wakes_at = now;
            }
            self.fleet.timeline.add(now, event);
        }
    }

    fn wait(&mut self, time: Micros) {
        let end = self.fleet.now() + time;
        while let Some(event) = self.fleet.timeline.next_until(end) {
            let to = match &event {
                Event::Wake(Address { node, .. }) => Some(*node),
                Event::Return(trip, _) => Some(trip.from.node),
                _ => None,
            };
            match to.and_then(|process| self.stopped.get_mut(&process)) {
                Some(held) => held.push(event),
                None => self.fleet.handle(event),
            }
        }
    }

    /// Lets time pass with every running process being polled.
    fn settle(&mut self, seconds: u64) {
        for _ in 0..seconds * 5 {
            self.running().into_iter().for_each(|process| self.poll_participant(process));
            self.wait(SECOND / 5);
        }
    }

    fn check(&mut self, process: usize, client: usize) {
        self.fleet.check(process, client, 1);
        assert!(self.fleet.take_verdicts().pop().unwrap().decision.allowed);
        self.admitted[client] += 1;
    }

    fn refund(&mut self, process: usize, client: usize) {
        let key = key_of(client);
        self.fleet.with_host(process, |host| host.verbs(0).refund(&key, 1, None).unwrap());
        self.admitted[client] -= 1;
    }

    fn cut_off(&mut self, process: usize, kind: CutKind, time: Micros) {
        let (nodes, during) = (process..process + 1, self.fleet.now()..self.fleet.now() + time);
        let primaries = 0..self.fleet.primaries.len();
        self.fleet.network.cuts.push(Cut { nodes, primaries, during, kind });
    }

    fn stored(&mut self) -> [i64; CLIENTS] {
        std::array::from_fn(|client| {
            let (counters, digest) = self.fleet.counters(client);
            counters.charged.get(&(digest, HOUR)).copied().unwrap_or(0)
        })
    }

    fn cells(&self) -> Vec<CellView> {
        let host = self.fleet.host(self.running()[0]).unwrap();
        host.limiters[0].rate_set.tables[0].journal().unwrap().all()
    }

    #[track_caller]
    fn assert_exact(&mut self) {
        assert_eq!((self.stored(), self.cells().len()), (self.admitted, 0));
    }
}

fn run(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let algorithm = rng.choice([FixedWindow, SlidingWindow, TokenBucket]).unwrap();
    // A take has two updates if the window has turned.
    let booted = EPOCH - if algorithm == SlidingWindow { 3 * SECOND } else { 0 };
    let mut machine = Machine::new(algorithm, rng.usize(1..=2), booted, seed);
    machine.fleet.hides_shards = rng.bool();
    let first = machine.start();
    machine.take_over(first);
    machine.settle(1);
    let chance = rng.choice([0, 30, 150]).unwrap();
    machine.fleet.network.weather = Weather {
        loss: chance,
        resets: chance,
        repeats: chance,
        delays: chance,
        longest_delay: SECOND,
    };
    for _ in 0..600 {
        while machine.running().len() < 3 {
            machine.start();
        }
        let (process, client) = (rng.choice(machine.running()).unwrap(), rng.usize(..CLIENTS));
        let stopped = rng.choice(machine.stopped.keys().copied());
        let leader = rng.choice(machine.leading.keys().copied());
        let leader = leader.filter(|it| !machine.stopped.contains_key(it));
        match (rng.u32(..100), leader, stopped) {
            (0..2, Some(leader), _) => machine.kill(leader),
            (2..5, Some(leader), _) => machine.stop(leader),
            (5..8, _, Some(stopped)) => machine.resume(stopped),
            (8, _, Some(stopped)) => machine.kill(stopped),
            (9..14, ..) => machine.take_over(process),
            (14..35, ..) => machine.poll_participant(process),
            (35..42, ..) if algorithm == FixedWindow && machine.admitted[client] > 0 => {
                machine.refund(process, client)
            }
            _ => machine.check(process, client),
        }
        machine.wait(rng.u64(..4 * LATENCY));
    }
    machine.fleet.network.weather = Weather::default();
    // The last to take over may be alive, and must then notice by itself what the others left.
    let newest = machine.start();
    let leads = |(process, id): (&usize, &MemberId)| {
        machine.fleet.host(*process).unwrap().node.borrow().still_leads(*id)
    };
    if !machine.leading.iter().any(leads) {
        machine.take_over(newest);
    }
    for process in machine.stopped.keys().copied().collect::<Vec<_>>() {
        machine.resume(process);
    }
    machine.settle(10);
    machine.assert_exact();
}

#[test]
fn the_store_ends_with_what_a_host_admitted() {
    let fails = |seed: &u64| std::panic::catch_unwind(|| run(*seed)).is_err();
    let failed: Vec<_> = seeds(40).filter(fails).take(20).collect();
    assert!(failed.is_empty(), "replay one of {failed:?} with TIDEGATE_SEEDS");
}

#[test]
fn a_cell_that_a_deposed_leader_claims_first_is_seen_through() {
    let mut machine = Machine::with_two(FixedWindow);
    machine.check(0, 0);
    machine.settle(1);
    // The new leader has the refund, and cannot send it before it has heard the store's time.
    machine.refund(1, 0);
    machine.cut_off(1, CutKind::Frozen, SECOND / 2);
    machine.take_over(1);
    // The old leader has yet to notice. Its scan finds the refund, and that call is lost.
    machine.cut_off(0, CutKind::Silent, HOUR);
    let deposed = machine.leading[&0];
    machine.host_state().scans.make();
    machine.input(0, |node, _, now| node.serve_followers(deposed, true, now));
    machine.wait(SECOND / 4);
    assert!(machine.cells()[0].label.is_some());
    machine.kill(0);
    machine.settle(5);
    machine.assert_exact();
}

#[test]
fn a_leader_that_was_stopped_for_long_sends_nothing_again() {
    let mut machine = Machine::with_two(FixedWindow);
    machine.cut_off(0, CutKind::Refusing, SECOND);
    machine.check(0, 0);
    machine.poll_participant(0);
    machine.wait(SECOND / 2);
    assert_eq!((machine.stored()[0], machine.cells().len()), (0, 1));
    machine.stop(0);
    machine.take_over(1);
    machine.settle(1);
    machine.assert_exact();
    machine.wait(SEQUENCE_MEMORY + SECOND);
    machine.resume(0);
    machine.wait(SECOND);
    machine.assert_exact();
}

#[test]
fn a_take_that_its_leader_had_only_begun_holds_up_no_reset() {
    let mut machine = Machine::with_two(FixedWindow);
    machine.check(0, 0);
    let table = machine.fleet.host(0).unwrap().limiters[0].rate_set.tables[0].clone();
    assert!(table.begin_take(table.find(&key_of(0)).unwrap().slot()).unwrap().1.is_some());
    machine.kill(0);
    machine.take_over(1);
    machine.settle(1);
    machine.assert_exact();
    machine.fleet.run(1, async |host| {
        host.verbs(0).reset(&key_of(0), host.uptime() + SECOND).await.unwrap()
    });
    machine.settle(2);
    assert_eq!((machine.stored()[0], machine.fleet.waiting_checks()), (0, 0));
}
