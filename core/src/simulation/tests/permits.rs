//! Seeded runs of nodes that hold permits. They run the shipped protocol, and the shipped script on
//! a real Redis whose keys expire in simulated time. Only the network and the callers are models.

use std::time::{Duration, Instant};

use fastrand::Rng;
use tidegate_testkit::{PATIENCE, Redis};

use super::seeds;
use crate::base::clock::{MILLISECOND, Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::options::OnOutage;
use crate::simulation::timeline::Timeline;
use crate::store::permits::{Claim, PermitResult};
use crate::store::redis::client::{Address, Client, Request, Script};
use crate::store::redis::driver::permits::{PermitWire, SCRIPT};
use crate::store::redis::protocol::permits::{
    PermitAsk, PermitReply, PermitStep, Permits, Statement, StoreView, UPDATE_TIMEOUT,
};

const TIMEOUT: Micros = 250 * MILLISECOND;

/// The first two have one tag, and so share their updates.
const KEYS: [Digest; 3] = [Digest(1), Digest(65), Digest(2)];

/// Stands in for the script's three commands. The last argument is the time.
const ON_SIMULATED_TIME: &str = "
local real, time = redis.call, tonumber(ARGV[#ARGV])
local redis = { call = function(verb, key, value, option, life)
  local ends = tonumber(real('HGET', key, 'ends')) or 0
  if verb == 'GET' then return ends > time and real('HGET', key, 'value') end
  if verb == 'PTTL' then return ends - time end
  real('HSET', key, 'value', value, 'ends', option == 'PX' and time + life or ends)
end }
";

#[derive(Clone)]
enum Call {
    Ask(PermitAsk, Claim<'static>, Micros),
    Update(usize, Vec<Statement>),
}

enum Event {
    Arrive,
    Release(usize, usize),
    Tick(usize),
    /// With when its caller gives up, unless it has been told of a fault already.
    Reach(usize, Call, Option<Micros>),
    Return(usize, Call, Option<PermitReply>),
    Cancel(usize, PermitAsk),
}

struct Node {
    permits: Permits,
    wire: PermitWire,
    held: [u32; KEYS.len()],
    is_dead: bool,
    is_cut_off: bool,
}

struct Fleet<'r> {
    redis: &'r Redis,
    client: Client,
    script: Script,
    nodes: Vec<Node>,
    events: Timeline<Event>,
    rng: Rng,
    limit: u32,
    /// Of each 100 calls, how many meet each kind of fault, and how late a late one may be.
    faults: u32,
    longest_delay: Micros,
    arrivals_end: Micros,
    is_exact: bool,
    /// How often a grant filled its key.
    filled: usize,
}

impl<'r> Fleet<'r> {
    fn new(redis: &'r Redis, seed: u64, (nodes, limit): (usize, u32), policy: OnOutage) -> Self {
        redis.query::<()>(&["FLUSHALL"]);
        let node = |_| Node {
            permits: Permits::new(policy),
            wire: PermitWire::new("streams".into()).unwrap(),
            held: [0; KEYS.len()],
            is_dead: false,
            is_cut_off: false,
        };
        let mut events = Timeline::new(SECOND);
        (0..nodes).for_each(|node| events.add(0, Event::Tick(node)));
        Self {
            redis,
            client: Client::new(Address::parse(&redis.url()).unwrap()),
            script: Script::new([ON_SIMULATED_TIME, SCRIPT].concat()),
            nodes: (0..nodes).map(node).collect(),
            events,
            rng: Rng::with_seed(seed),
            limit,
            faults: 0,
            longest_delay: 0,
            arrivals_end: 0,
            is_exact: policy == OnOutage::Deny,
            filled: 0,
        }
    }

    fn now(&self) -> Micros {
        self.events.now()
    }

    fn held(&self, key: usize) -> u32 {
        self.nodes.iter().filter(|node| !node.is_dead).map(|node| node.held[key]).sum()
    }

    fn store_view(&self, node: usize) -> StoreView {
        let is_down = self.nodes[node].is_cut_off;
        StoreView { is_down, nodes: self.nodes.len() as u32, now: self.now() }
    }

    fn claim(&self, waited: Option<Duration>) -> Claim<'static> {
        Claim { key: b"", fingerprint: 0, limit: self.limit, ahead: 0, waited }
    }

    fn apply(&self, node: usize, statements: &[Statement]) -> PermitReply {
        let (keys, mut args) = self.nodes[node].wire.arguments(statements);
        args.int((self.now() / MILLISECOND) as i64);
        let request = Request::script(&self.script, &keys, &args);
        PermitWire::ruling(self.client.call(0, request, Instant::now() + PATIENCE).unwrap())
            .unwrap()
    }

    /// An ask that the network answers at once.
    fn ask(&mut self, node: usize, key: usize, waited: Option<Duration>) -> PermitResult {
        let (claim, at) = (self.claim(waited), self.store_view(node));
        let mut step = self.nodes[node].permits.begin(KEYS[key], claim, at);
        if let PermitStep::Send(ask) = step {
            let ruling = Some(self.apply(node, &[ask.statement]));
            step = self.nodes[node].permits.settle(ask, claim, ruling, at, at.now);
        }
        let PermitStep::Decided(verdict) = step else { panic!("it was answered") };
        self.nodes[node].held[key] += u32::from(verdict.is_ok());
        verdict
    }

    fn take_all(&mut self, node: usize, key: usize) -> u32 {
        (0..).take_while(|_| self.ask(node, key, None).is_ok()).count() as u32
    }

    fn release(&mut self, node: usize, key: usize) {
        self.nodes[node].held[key] -= 1;
        let now = self.now();
        self.nodes[node].permits.release(KEYS[key], now);
        self.send_updates(node);
    }

    fn strikes(&mut self) -> bool {
        self.rng.u32(..100) < self.faults
    }

    fn latency(&mut self) -> Micros {
        let most = if self.strikes() { self.longest_delay } else { 5 * MILLISECOND };
        self.rng.u64(..=most)
    }

    fn send(&mut self, node: usize, call: Call, deadline: Micros) {
        let arrives = self.now() + self.latency();
        let is_lost = self.strikes() || self.nodes[node].is_cut_off;
        let is_cut = self.strikes();
        let is_awaited = !is_lost && !is_cut && arrives < deadline;
        if !is_lost {
            self.events
                .add(arrives, Event::Reach(node, call.clone(), is_awaited.then_some(deadline)));
        }
        if !is_awaited {
            let ends = if is_cut { self.now() + MILLISECOND } else { deadline };
            self.events.add(
                ends,
                match call {
                    Call::Ask(ask, ..) if self.rng.bool() => Event::Cancel(node, ask),
                    call => Event::Return(node, call, None),
                },
            );
        }
    }

    fn send_updates(&mut self, node: usize) {
        let now = self.now();
        for (tag, statements) in self.nodes[node].permits.poll(now) {
            self.send(node, Call::Update(tag, statements), now + UPDATE_TIMEOUT);
        }
    }

    fn follow(
        &mut self,
        node: usize,
        digest: Digest,
        step: PermitStep,
        (claim, by): (Claim<'static>, Micros),
    ) {
        let key = KEYS.iter().position(|it| *it == digest).unwrap();
        match step {
            PermitStep::Send(ask) => self.send(node, Call::Ask(ask, claim, by), by),
            PermitStep::Decided(Err(_)) => {}
            PermitStep::Decided(Ok(_)) => {
                self.nodes[node].held[key] += 1;
                assert!(!self.is_exact || self.held(key) <= self.limit, "over the limit");
                self.filled += usize::from(self.held(key) == self.limit);
                let longest = if self.rng.u32(..60) == 0 { 60 * SECOND } else { 60 * MILLISECOND };
                self.events.add(self.now() + self.rng.u64(..longest), Event::Release(node, key));
            }
        }
    }

    fn run_for(&mut self, time: Micros) {
        let end = self.now() + time;
        while let Some(event) = self.events.next_until(end) {
            let now = self.now();
            let node = match &event {
                Event::Arrive if now >= self.arrivals_end => continue,
                Event::Arrive => {
                    // In bursts, so that a node's asks overlap.
                    let gap = if self.rng.u32(..8) == 0 { 400 * MILLISECOND } else { MILLISECOND };
                    self.events.add(now + self.rng.u64(..gap), Event::Arrive);
                    self.rng.usize(1..self.nodes.len())
                }
                Event::Release(node, _)
                | Event::Tick(node)
                | Event::Reach(node, ..)
                | Event::Return(node, ..)
                | Event::Cancel(node, _) => *node,
            };
            if !self.nodes[node].is_dead || matches!(event, Event::Reach(..)) {
                self.handle(node, event, now);
            }
            if !self.nodes[node].is_dead {
                self.send_updates(node);
            }
        }
    }

    fn handle(&mut self, node: usize, event: Event, now: Micros) {
        let at = self.store_view(node);
        match event {
            Event::Arrive => {
                let (digest, claim) = (KEYS[self.rng.usize(..KEYS.len())], self.claim(None));
                let step = self.nodes[node].permits.begin(digest, claim, at);
                self.follow(node, digest, step, (claim, now + TIMEOUT));
            }
            Event::Release(_, key) => self.release(node, key),
            Event::Tick(_) => self.events.add(now + 100 * MILLISECOND, Event::Tick(node)),
            Event::Reach(_, call, deadline) => {
                let ruling = match &call {
                    Call::Ask(ask, ..) => self.apply(node, &[ask.statement]),
                    Call::Update(_, statements) => self.apply(node, statements),
                };
                let returns = now + self.latency();
                if let Some(deadline) = deadline {
                    let ruling = Some(ruling).filter(|_| returns < deadline);
                    self.events.add(returns.min(deadline), Event::Return(node, call, ruling));
                }
            }
            Event::Return(_, Call::Ask(ask, claim, by), ruling) => {
                let step = self.nodes[node].permits.settle(ask, claim, ruling, at, by);
                self.follow(node, ask.statement.digest, step, (claim, by));
            }
            Event::Return(_, Call::Update(tag, _), ruling) => {
                self.nodes[node].permits.confirm(tag, ruling.is_some(), now);
            }
            Event::Cancel(_, ask) => self.nodes[node].permits.abandon(ask, now),
        }
    }
}

/// Node 0 takes no part until the end, when it takes all that is left.
#[test]
fn every_seed_keeps_to_the_limit_and_loses_no_permit() {
    let (redis, mut filled) = (Redis::start(), 0);
    // In that one, an abandoned ask lands late beside others.
    for seed in seeds(40).chain([157]) {
        println!("TIDEGATE_SEEDS={seed}");
        let mut rng = Rng::with_seed(seed);
        let size = (rng.usize(2..=9), rng.u32(1..=6));
        let mut fleet = Fleet::new(&redis, seed, size, OnOutage::Deny);
        let is_harsh = rng.bool();
        fleet.faults = rng.u32(..8);
        fleet.longest_delay = if is_harsh { 3 * SECOND } else { 600 * MILLISECOND };
        fleet.arrivals_end = fleet.now() + 12 * SECOND;
        fleet.events.add(0, Event::Arrive);
        for _ in 0..4 {
            let victim = rng.usize(1..size.0);
            fleet.nodes[victim].is_cut_off = rng.bool();
            fleet.run_for(SECOND);
            fleet.nodes[victim].is_cut_off = false;
            fleet.nodes[victim].is_dead |= is_harsh && rng.u32(..3) == 0;
            fleet.run_for(2 * SECOND);
        }
        fleet.faults = 0;
        // Only a death, or a call that is later than an empty entry lasts, leaves anything to
        // lapse.
        fleet.run_for(if is_harsh { 11 * SECOND } else { 2 * SECOND });
        for key in 0..KEYS.len() {
            let before = fleet.held(key);
            fleet.run_for(20 * MILLISECOND);
            fleet.take_all(0, key);
            let just_released = before.saturating_sub(fleet.held(key) - fleet.nodes[0].held[key]);
            assert!((size.1 - just_released..=size.1).contains(&fleet.held(key)), "key {key}");
        }
        filled += fleet.filled;
    }
    assert!(filled > 10 * seeds(40).count(), "the limit was reached only {filled} times");
}

#[test]
fn a_permit_lasts_while_its_node_lives_and_under_ten_seconds_after() {
    let redis = Redis::start();
    let mut fleet = Fleet::new(&redis, 1, (2, 1), OnOutage::Deny);
    assert_eq!(fleet.take_all(1, 0), 1);
    for _ in 0..100 {
        fleet.run_for(7 * SECOND);
        assert_eq!(fleet.take_all(0, 0), 0);
    }
    fleet.nodes[1].is_dead = true;
    // A rival that keeps asking keeps the key itself alive.
    let is_free = |_: &u32| {
        fleet.run_for(100 * MILLISECOND);
        fleet.take_all(0, 0) == 1
    };
    assert!((1..=85).find(is_free).is_some_and(|tenths| tenths >= 45));
}

#[test]
fn permits_from_an_outage_and_from_before_a_loss_of_data_are_counted_again() {
    let redis = Redis::start();
    for (policy, during) in [(OnOutage::Local, 5), (OnOutage::Divide, 1), (OnOutage::Deny, 0)] {
        let mut fleet = Fleet::new(&redis, 1, (3, 6), policy);
        assert!(fleet.ask(1, 0, None).is_ok());
        fleet.nodes[1].is_cut_off = true;
        assert_eq!(fleet.take_all(1, 0), during);
        fleet.run_for(60 * SECOND);
        fleet.nodes[1].is_cut_off = false;
        fleet.run_for(1500 * MILLISECOND);
        assert_eq!(fleet.take_all(2, 0), 5 - during);
        fleet.redis.query::<()>(&["FLUSHALL"]);
        fleet.run_for(3200 * MILLISECOND);
        assert_eq!(fleet.take_all(0, 0), 0);
    }
}

#[test]
fn nodes_that_wait_are_served_in_order_and_one_that_leaves_or_dies_holds_nobody_up() {
    let (redis, waited) = (Redis::start(), |ms| Some(Duration::from_millis(ms)));
    let mut fleet = Fleet::new(&redis, 1, (4, 1), OnOutage::Deny);
    assert_eq!(fleet.take_all(0, 0), 1);
    for (node, ms) in [(1, 900), (2, 600), (3, 300)] {
        assert_eq!(fleet.ask(node, 0, waited(ms)).unwrap_err().nodes_ahead, node as u32 - 1);
    }
    fleet.release(0, 0);
    let now = fleet.now();
    fleet.nodes[1].permits.withdraw(KEYS[0], now);
    fleet.run_for(200 * MILLISECOND);
    assert_eq!(fleet.ask(0, 0, None).unwrap_err().nodes_ahead, 2);
    assert_eq!(fleet.ask(3, 0, waited(500)).unwrap_err().nodes_ahead, 1);
    fleet.nodes[2].is_dead = true;
    fleet.run_for(300 * MILLISECOND);
    assert!(fleet.ask(0, 0, waited(0)).is_err() && fleet.ask(3, 0, waited(800)).is_ok());
}
