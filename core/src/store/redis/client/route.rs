//! Routes a call to the owner of its slot, and retries it elsewhere while it is known not to have
//! run.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::address::{Address, Layout};
use super::connection::{CallResult, ServerCall};
use super::dial::{Dialer, Role};
use super::fault::{Fault, FaultKind, Remedy, Reply, ServerFault};
use super::pool::Pool;
use super::reactor::{Reactor, wait_for};
use super::request::Request;
use super::topology::Topology;

/// How long a call keeps trying a slot in migration.
const MIGRATION_TIMEOUT: Duration = Duration::from_millis(250);
/// Between looks at a slot that is in migration, or whose primary is not known.
const PAUSE: Duration = Duration::from_millis(5);
/// Nodes that disagree about a slot could otherwise pass a call around until its deadline.
const MAX_REDIRECTS: u32 = 4;

pub(super) struct Router {
    reactor: Arc<Reactor>,
    servers: Servers,
}

enum Servers {
    Fixed(Arc<Pool>),
    Discovered(Arc<Topology>),
}

impl Router {
    pub fn new(address: &Address) -> Arc<Self> {
        let reactor = Arc::<Reactor>::default();
        let servers =
            match &address.layout {
                Layout::Single(server) => {
                    let dialer = Arc::new(Dialer::new(address, Role::Standalone));
                    Servers::Fixed(Pool::new(server.clone(), dialer))
                }
                Layout::Sentinel { sentinels, service, .. } => Servers::Discovered(
                    Topology::sentinel(reactor.clone(), address, sentinels, service),
                ),
                Layout::Cluster(seeds) => {
                    Servers::Discovered(Topology::cluster(reactor.clone(), address, seeds))
                }
            };
        Arc::new(Self { reactor, servers })
    }

    pub fn submit(
        self: &Arc<Self>,
        slot: u16,
        request: Request,
        deadline: Instant,
        done: impl FnOnce(Reply) + Send + 'static,
    ) {
        RoutedCall::new(self, slot, deadline, done).start(request, Instant::now());
    }

    /// Makes the first attempt on this thread if it can. Any other is the I/O thread's.
    pub fn call(self: &Arc<Self>, slot: u16, request: Request, deadline: Instant) -> Reply {
        let now = Instant::now();
        let attempt = match self.owner(slot, now, deadline)? {
            Poll::Ready(pool) => {
                self.reactor.try_call(&pool, &request, now, deadline).zip(Some(pool))
            }
            Poll::Pending => None,
        };
        if let Some((Ok(value), _)) = attempt {
            return Ok(value);
        }
        wait_for(deadline, |promise| {
            let route = RoutedCall::new(self, slot, deadline, |reply| promise.complete(reply));
            match attempt {
                Some((outcome, pool)) => route.settle(pool, request, outcome),
                None => route.start(request, now),
            }
        })
    }

    pub fn endpoint(&self, slot: u16) -> u64 {
        match &self.servers {
            Servers::Fixed(_) => 0,
            Servers::Discovered(topology) => topology.endpoint(slot),
        }
    }

    pub fn close(&self) {
        match &self.servers {
            Servers::Fixed(pool) => pool.close(),
            Servers::Discovered(topology) => topology.close(),
        }
        self.reactor.close();
    }

    fn owner(
        &self,
        slot: u16,
        began: Instant,
        deadline: Instant,
    ) -> Poll<Result<Arc<Pool>, Fault>> {
        match &self.servers {
            Servers::Fixed(pool) => Poll::Ready(Ok(Arc::clone(pool))),
            Servers::Discovered(topology) => topology.owner(slot, began, deadline),
        }
    }
}

/// One call, through its redirects and retries. Each step consumes it, so `done` runs once.
struct RoutedCall<F> {
    router: Arc<Router>,
    slot: u16,
    deadline: Instant,
    redirects: u32,
    /// When it stops waiting for a migration.
    give_up: Option<Instant>,
    done: F,
}

impl<F: FnOnce(Reply) + Send + 'static> RoutedCall<F> {
    fn new(router: &Arc<Router>, slot: u16, deadline: Instant, done: F) -> Self {
        Self { router: Arc::clone(router), slot, deadline, redirects: 0, give_up: None, done }
    }

    fn start(self, request: Request, began: Instant) {
        match self.router.owner(self.slot, began, self.deadline) {
            Poll::Ready(Ok(pool)) => self.send(pool, request),
            Poll::Ready(Err(fault)) => self.fail(fault),
            Poll::Pending => self.pause(move |route| route.start(request, began)),
        }
    }

    fn send(self, pool: Arc<Pool>, request: Request) {
        let (reactor, tried) = (Arc::clone(&self.router.reactor), Arc::clone(&pool));
        let deadline = self.deadline;
        let done = Box::new(move |request, outcome| self.settle(tried, request, outcome));
        reactor.submit(pool, ServerCall { request, deadline, done });
    }

    fn settle(mut self, tried: Arc<Pool>, mut request: Request, outcome: CallResult) {
        let ServerFault { fault, remedy } = match outcome {
            Ok(value) => return (self.done)(Ok(value)),
            Err(failure) => failure,
        };
        if matches!(remedy, Remedy::SendSource) && !request.with_source {
            request.with_source = true;
            return self.send(tried, request);
        }
        let Servers::Discovered(topology) = &self.router.servers else {
            return self.fail(fault);
        };
        let topology = Arc::clone(topology);
        request.asking = false;
        self.redirects += 1;
        let may_redirect = self.redirects <= MAX_REDIRECTS;
        match remedy {
            Remedy::None | Remedy::SendSource => self.fail(fault),
            Remedy::Moved(server) if may_redirect => {
                let owner = topology.moved(self.slot, server);
                self.send(owner, request);
            }
            Remedy::Ask(server) if may_redirect => {
                request.asking = true;
                self.send(topology.pool(server), request);
            }
            Remedy::TryAgain | Remedy::Moved(_) | Remedy::Ask(_) => {
                self.await_migration(request, fault);
            }
            Remedy::Relocate => {
                let round = topology.refresh();
                if fault.kind != FaultKind::NotApplied || !may_redirect {
                    return self.fail(fault);
                }
                self.await_successor(topology, round, tried, request, fault);
            }
        }
    }

    /// Neither end of a migration runs a script unless it holds every key, so a script that names
    /// a new key must wait for the slot to arrive.
    fn await_migration(mut self, request: Request, fault: Fault) {
        let now = Instant::now();
        let give_up = *self.give_up.get_or_insert(self.deadline.min(now + MIGRATION_TIMEOUT));
        // A last try with no time for its reply would turn `NotApplied` into `MaybeApplied`.
        if now + 4 * PAUSE >= give_up || !request.waits_for_migration() {
            return self.fail(fault);
        }
        self.redirects = 0;
        self.pause(move |route| route.start(request, now));
    }

    fn await_successor(
        self,
        topology: Arc<Topology>,
        round: Instant,
        failed: Arc<Pool>,
        request: Request,
        fault: Fault,
    ) {
        match topology.successor(self.slot, &failed, round) {
            _ if Instant::now() >= self.deadline => self.fail(fault),
            Poll::Ready(Some(pool)) => self.send(pool, request),
            Poll::Ready(None) => self.fail(fault),
            Poll::Pending => self
                .pause(move |route| route.await_successor(topology, round, failed, request, fault)),
        }
    }

    fn pause(self, resume: impl FnOnce(Self) + Send + 'static) {
        let until = self.deadline.min(Instant::now() + PAUSE);
        let reactor = Arc::clone(&self.router.reactor);
        let alarm = move |waited| match waited {
            Ok(()) => resume(self),
            Err(fault) => self.fail(fault),
        };
        reactor.set_alarm(until, Box::new(alarm));
    }

    fn fail(self, fault: Fault) {
        (self.done)(Err(fault));
    }
}
