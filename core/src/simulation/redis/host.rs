//! One simulated process: the real tables, node and verbs, with a queue where it would have
//! sockets.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use crate::base::clock::Micros;
use crate::base::error::Error;
use crate::base::future::{Promise, promise};
use crate::local::signals::Signals;
use crate::simulation::fleet::rate_set;
use crate::simulation::timeline::NodeClock;
use crate::store::redis::client::{Fault, FaultKind};
use crate::store::redis::protocol::{
    Ask, AskAttempt, AskReply, Caller, Config, Driver, Handle, Node, Output, Verbs,
};
use crate::store::settings::Settings;

/// An attempt on its way.
pub(super) struct Asking {
    pub limiter: Arc<str>,
    pub ask: Ask,
    pub caller: Caller,
    pub is_retry: bool,
    answer: Cell<Option<Promise<Result<AskReply, Fault>>>>,
}

impl Asking {
    pub(super) fn end(&self, answer: Result<AskReply, Fault>) {
        if let Some(promise) = self.answer.take() {
            promise.complete(answer);
        }
    }
}

pub(crate) struct Host {
    pub id: u64,
    pub limiters: Vec<Handle>,
    pub node: RefCell<Node>,
    pub(super) outputs: RefCell<Vec<Output>>,
    /// Each with its deadline on the host's clock.
    pub(super) asks: RefCell<Vec<(Asking, Micros)>>,
    clock: NodeClock,
    started: Micros,
    now: Cell<Micros>,
}

pub(super) fn fault(kind: FaultKind) -> Fault {
    Fault { kind, message: "the simulated connection failed".into() }
}

impl Host {
    /// Its limiters are alike but for their names. Its wall clock is `skew` ahead.
    pub(super) fn new(
        id: u64,
        settings: &Settings,
        config: Config,
        limiters: usize,
        is_sharded: bool,
        now: Micros,
        skew: i64,
    ) -> Result<Self, Error> {
        let clock = NodeClock::new(now, skew);
        let mut node = Node::new(is_sharded, 0, now.wrapping_add_signed(skew), id);
        let add = |number: usize| {
            Ok(node.add(
                number.to_string().into(),
                &rate_set(settings, &clock, true, id)?,
                config,
                0,
            ))
        };
        let limiters = (0..limiters).map(add).collect::<Result<_, Error>>()?;
        Ok(Self::of(id, node, limiters, clock, now))
    }

    /// `clock` reads zero, and `started` is the true time at which it does.
    pub(super) fn of(
        id: u64,
        node: Node,
        limiters: Vec<Handle>,
        clock: NodeClock,
        started: Micros,
    ) -> Self {
        let (outputs, asks) = Default::default();
        Self { id, limiters, node: node.into(), outputs, asks, clock, started, now: started.into() }
    }

    pub(crate) fn verbs(self: &Rc<Self>, limiter: usize) -> Verbs<Runner> {
        Verbs(Runner(self.clone(), limiter))
    }

    pub(crate) fn signals(&self, limiter: usize) -> &Signals {
        self.limiters[limiter].rate_set.tables[0].signals()
    }

    pub(crate) fn move_to(&self, now: Micros) {
        if self.now.replace(now) != now {
            self.clock.move_to(now);
        }
    }

    pub(super) fn now(&self) -> Micros {
        self.now.get()
    }

    /// The host's own monotonic clock, which its node and its tables read.
    pub(crate) fn uptime(&self) -> Micros {
        self.now() - self.started
    }

    pub(super) fn true_time(&self, uptime: Micros) -> Micros {
        uptime.saturating_add(self.started)
    }

    pub(crate) fn input<T>(&self, input: impl FnOnce(&mut Node, Micros) -> T) -> T {
        let (node, now) = (&mut *self.node.borrow_mut(), self.uptime());
        let value = input(node, now);
        self.outputs.borrow_mut().extend(node.poll(now));
        assert!(node.wake_at() > now, "the node asked to be woken at once, which is a busy loop");
        value
    }
}

/// A host, and one of its limiters.
pub(crate) struct Runner(Rc<Host>, usize);

impl Driver for Runner {
    fn handle(&self) -> &Handle {
        &self.0.limiters[self.1]
    }

    fn now(&self) -> Micros {
        self.0.uptime()
    }

    fn input<T>(&self, input: impl FnOnce(&mut Node, Micros) -> T) -> Option<T> {
        Some(self.0.input(input))
    }

    fn inspect<T>(&self, look: impl FnOnce(&mut Node) -> T) -> T {
        look(&mut self.0.node.borrow_mut())
    }

    async fn send(
        &self,
        AskAttempt { ask, caller, is_retry }: AskAttempt<'_>,
        deadline: Micros,
    ) -> Result<AskReply, Fault> {
        let (promise, answer) = promise(|| Err(fault(FaultKind::MaybeApplied)));
        let (limiter, ask) = (self.handle().name.clone(), ask.clone());
        let asking = Asking { limiter, ask, caller, is_retry, answer: Some(promise).into() };
        self.0.asks.borrow_mut().push((asking, deadline));
        answer.await
    }
}
