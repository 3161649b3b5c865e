//! Which server is the primary of each slot, as learned from sentinels or Cluster nodes.
//!
//! Calls start rounds of queries to the *sources*: the sentinels, or the Cluster's nodes. Each
//! source is queried on a short-lived thread of its own, one query at a time, so a frozen source
//! delays neither the others nor any call.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::address::Address;
use super::cluster::{self, ClusterShard, SLOTS};
use super::dial::{Dialer, Role};
use super::fault::{Fault, FaultKind};
use super::pool::Pool;
use super::reactor::Reactor;
use super::sentinel::{self, PrimaryReport};
use super::server::Server;
use crate::base::thread::{lock, spawn};

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);
const ROUND_SPACING: Duration = Duration::from_millis(50);
/// How long a refused call waits to hear of a new primary.
const ROUND_TIMEOUT: Duration = Duration::from_millis(100);
/// A replaced primary may go on taking writes, so sentinels are asked even when all seems well.
const SENTINEL_INTERVAL: Duration = Duration::from_secs(1);
const CLUSTER_NODES_PER_ROUND: usize = 2;

pub(super) struct Topology {
    /// The Sentinel service, or `None` on Cluster.
    service: Option<String>,
    seeds: Vec<Server>,
    dialer: Arc<Dialer>,
    state: Mutex<TopologyState>,
    reactor: Arc<Reactor>,
}

struct TopologyState {
    /// By slot on Cluster; one entry under Sentinel.
    owners: Vec<Option<Arc<Pool>>>,
    /// The sentinels, or every known Cluster node.
    sources: HashMap<Server, Source>,
    last_round: Option<Instant>,
    /// The round whose slot map is in `owners`.
    map_round: Option<Instant>,
    /// The epoch of the sentinel whose primary is in `owners`.
    epoch: u64,
    closed: bool,
}

struct Source {
    pool: Arc<Pool>,
    /// The round in which it was last asked.
    asked: Option<Instant>,
    is_busy: bool,
    /// When its last query ended. `fault` is set if that failed.
    ended: Option<Instant>,
    fault: Option<Fault>,
    report: Option<PrimaryReport>,
}

enum Discovery {
    Primary(PrimaryReport),
    Slots(Vec<ClusterShard>),
}

impl Topology {
    pub fn sentinel(
        reactor: Arc<Reactor>,
        address: &Address,
        sentinels: &[Server],
        service: &str,
    ) -> Arc<Self> {
        let [seed_dialer, dialer] =
            [Role::Sentinel, Role::Primary].map(|role| Arc::new(Dialer::new(address, role)));
        Self::new(reactor, Some(service.to_owned()), sentinels, 1, seed_dialer, dialer)
    }

    pub fn cluster(reactor: Arc<Reactor>, address: &Address, seeds: &[Server]) -> Arc<Self> {
        let dialer = Arc::new(Dialer::new(address, Role::ClusterNode));
        Self::new(reactor, None, seeds, SLOTS.into(), Arc::clone(&dialer), dialer)
    }

    fn new(
        reactor: Arc<Reactor>,
        service: Option<String>,
        seeds: &[Server],
        slots: usize,
        seed_dialer: Arc<Dialer>,
        dialer: Arc<Dialer>,
    ) -> Arc<Self> {
        let mut state = TopologyState {
            owners: vec![None; slots],
            sources: HashMap::new(),
            last_round: None,
            map_round: None,
            epoch: 0,
            closed: false,
        };
        for seed in seeds {
            state.pool(seed.clone(), &seed_dialer);
        }
        Arc::new(Self { service, seeds: seeds.to_vec(), dialer, state: Mutex::new(state), reactor })
    }

    /// The primary of `slot`, for a call that has sought it since `began`.
    pub fn owner(
        self: &Arc<Self>,
        slot: u16,
        began: Instant,
        deadline: Instant,
    ) -> Poll<Result<Arc<Pool>, Fault>> {
        let mut state = lock(&self.state);
        if state.closed {
            return Poll::Ready(Err(Fault::closed()));
        }
        if self.service.is_some() {
            self.start_round(&mut state, began, SENTINEL_INTERVAL);
        }
        if let Some(owner) = state.owner(slot) {
            return Poll::Ready(Ok(Arc::clone(owner)));
        }
        let now = Instant::now();
        if now >= deadline || state.sources.values().all(|source| source.ended > Some(began)) {
            return Poll::Ready(Err(self.explain_no_owner(&state, slot)));
        }
        self.start_round(&mut state, now, ROUND_SPACING);
        Poll::Pending
    }

    /// The new primary of `slot`, if `round` shows that it is no longer `failed`.
    pub fn successor(
        &self,
        slot: u16,
        failed: &Arc<Pool>,
        round: Instant,
    ) -> Poll<Option<Arc<Pool>>> {
        let state = lock(&self.state);
        let successor = state.owner(slot).filter(|owner| !Arc::ptr_eq(owner, failed));
        let is_open = Instant::now() < round + ROUND_TIMEOUT
            && state.sources.values().any(|source| source.is_busy && source.asked == Some(round));
        if successor.is_none() && is_open { Poll::Pending } else { Poll::Ready(successor.cloned()) }
    }

    pub fn endpoint(&self, slot: u16) -> u64 {
        if self.service.is_some() {
            return 0;
        }
        let name = |owner: &Arc<Pool>| {
            BuildHasherDefault::<DefaultHasher>::default().hash_one(&owner.server) | 1
        };
        lock(&self.state).owner(slot).map_or(0, name)
    }

    /// Asks again, in the background. Returns the round that is now the latest.
    pub fn refresh(self: &Arc<Self>) -> Instant {
        let (mut state, now) = (lock(&self.state), Instant::now());
        self.start_round(&mut state, now, ROUND_SPACING);
        state.last_round.unwrap_or(now)
    }

    /// Records a MOVED. Other slots have probably moved too.
    pub fn moved(self: &Arc<Self>, slot: u16, server: Server) -> Arc<Pool> {
        let pool = self.pool(server);
        if self.service.is_none() {
            lock(&self.state).owners[usize::from(slot % SLOTS)] = Some(Arc::clone(&pool));
        }
        self.refresh();
        pool
    }

    /// The connections to a Cluster node.
    pub fn pool(&self, server: Server) -> Arc<Pool> {
        lock(&self.state).pool(server, &self.dialer)
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        state.sources.values().for_each(|source| source.pool.close());
        if self.service.is_some()
            && let Some(primary) = state.owner(0)
        {
            primary.close();
        }
    }

    fn start_round(self: &Arc<Self>, state: &mut TopologyState, now: Instant, spacing: Duration) {
        if state.closed || state.last_round.is_some_and(|last| now < last + spacing) {
            return;
        }
        state.last_round = Some(now);
        let mut free: Vec<_> =
            state.sources.values_mut().filter(|source| !source.is_busy).collect();
        if self.service.is_none() {
            free.sort_by_key(|source| source.asked);
            free.truncate(CLUSTER_NODES_PER_ROUND);
        }
        for source in free {
            let (topology, pool) = (Arc::clone(self), Arc::clone(&source.pool));
            source.asked = Some(now);
            match spawn("tidegate-lookup", move || topology.ask(&pool, now)) {
                Ok(_) => source.is_busy = true,
                Err(error) => source.fault = Some(Fault::no_thread(error)),
            }
        }
    }

    fn ask(&self, pool: &Arc<Pool>, round: Instant) {
        let deadline = Instant::now() + QUERY_TIMEOUT;
        let answer = match &self.service {
            Some(service) => {
                sentinel::ask(&self.reactor, pool, service, deadline).map(Discovery::Primary)
            }
            None => cluster::ask(&self.reactor, pool, deadline).map(Discovery::Slots),
        };
        let mut state = lock(&self.state);
        if state.closed {
            return;
        }
        let Some(source) = state.sources.get_mut(&pool.server) else {
            return;
        };
        source.is_busy = false;
        source.ended = Some(Instant::now());
        source.fault = None;
        source.report = None;
        match answer {
            Ok(Discovery::Primary(report)) => {
                source.report = Some(report);
                self.elect_primary(&mut state);
            }
            Ok(Discovery::Slots(shards)) => self.adopt_slots(&mut state, shards, round),
            Err(fault) => source.fault = Some(fault),
        }
    }

    /// Believes the highest epoch that any sentinel has given, and keeps the present primary on
    /// a tie.
    fn elect_primary(&self, state: &mut TopologyState) {
        let is_current = |report: &PrimaryReport| {
            state.owner(0).is_some_and(|owner| owner.server == report.primary)
        };
        let reports = state.sources.values().filter_map(|source| source.report.as_ref());
        let best = reports.max_by_key(|report| (report.epoch, is_current(report)));
        let Some(report) = best.filter(|report| report.epoch >= state.epoch || state.is_rebuilt())
        else {
            return;
        };
        let successor = (!is_current(report)).then(|| report.primary.clone());
        state.epoch = report.epoch;
        if let Some(server) = successor {
            let primary = Pool::new(server, Arc::clone(&self.dialer));
            // Whatever the old primary takes from now on will be thrown away.
            if let Some(old) = state.owners[0].replace(primary) {
                old.close();
            }
        }
    }

    fn adopt_slots(&self, state: &mut TopologyState, shards: Vec<ClusterShard>, round: Instant) {
        if state.map_round > Some(round) {
            return;
        }
        state.map_round = Some(round);
        state.owners.fill(None);
        let mut members: HashSet<_> = self.seeds.iter().cloned().collect();
        for ClusterShard { slots, primary, replicas } in shards {
            let pool = state.pool(primary.clone(), &self.dialer);
            if let Some(owners) = state.owners.get_mut(slots) {
                owners.fill(Some(pool));
            }
            members.insert(primary);
            for replica in replicas {
                state.pool(replica.clone(), &self.dialer);
                members.insert(replica);
            }
        }
        // A node that is still in use stays, so that `close` can reach its connections.
        state.sources.retain(|server, source| {
            members.contains(server) || Arc::strong_count(&source.pool) > 1
        });
    }

    fn explain_no_owner(&self, state: &TopologyState, slot: u16) -> Fault {
        let faults = state.sources.values().filter_map(|source| source.fault.as_ref());
        let most_relevant = faults.max_by_key(|fault| fault.kind == FaultKind::Credentials);
        let seeds = self.seeds.iter().map(Server::to_string).collect::<Vec<_>>().join(", ");
        let message = match most_relevant {
            _ if state.map_round.is_some() => {
                format!("Redis Cluster at {seeds}: no node serves slot {slot}")
            }
            Some(fault) if fault.kind == FaultKind::Credentials => return fault.clone(),
            Some(fault) => format!("cannot find the primary: {fault}"),
            None => format!("cannot find the primary: timed out asking {seeds}"),
        };
        Fault { kind: FaultKind::NotApplied, message }
    }
}

impl TopologyState {
    /// Whether the sentinels seem to have been set up again, and so count epochs from zero. The
    /// sign is that the primary is unreachable while every sentinel answers with a lower epoch.
    fn is_rebuilt(&self) -> bool {
        self.sources.values().all(|source| source.report.is_some())
            && self.owner(0).is_some_and(|primary| primary.is_unreachable())
    }

    fn owner(&self, slot: u16) -> Option<&Arc<Pool>> {
        self.owners[usize::from(slot) % self.owners.len()].as_ref()
    }

    fn pool(&mut self, server: Server, dialer: &Arc<Dialer>) -> Arc<Pool> {
        let source = self.sources.entry(server).or_insert_with_key(|server| Source {
            pool: Pool::new(server.clone(), Arc::clone(dialer)),
            asked: None,
            is_busy: false,
            ended: None,
            fault: None,
            report: None,
        });
        if self.closed {
            source.pool.close();
        }
        Arc::clone(&source.pool)
    }
}
