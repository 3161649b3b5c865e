//! A client's I/O thread, which starts when first needed and ends when the client closes.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::connection::{CallResult, Connection, ServerCall};
use super::fault::{Fault, Reply};
use super::pipeline::Pipeline;
use super::pool::Pool;
use super::request::Request;
use super::socket::poll;
use crate::base::future::{Promise, block_until, promise};
use crate::base::thread::{catch_panic, lock, spawn};

/// A blocking caller waits this long past its deadline for an I/O thread that is held up.
pub(super) const GRACE: Duration = Duration::from_millis(500);

/// A timer's callback. It gets a fault if the client closes first, or has no thread.
type Alarm = Box<dyn FnOnce(Result<(), Fault>) + Send>;

enum IoTask {
    Send(Arc<Pool>, ServerCall),
    /// Read the reply that a blocking caller has given up on.
    Adopt(Arc<Pool>, Box<Connection>),
    SetAlarm(Instant, Alarm),
}

#[derive(Default)]
pub(super) struct Reactor {
    inbox: Mutex<Inbox>,
    /// Wakes the thread. Both ends stay open, so a write never raises SIGPIPE.
    pipe: OnceLock<(PipeReader, PipeWriter)>,
}

#[derive(Default)]
struct Inbox {
    tasks: Vec<IoTask>,
    has_thread: bool,
    /// Only a sleeping thread is written to, so a busy one costs its callers no system call.
    is_asleep: bool,
    is_woken: bool,
    closed: bool,
}

impl Reactor {
    pub fn submit(self: &Arc<Self>, pool: Arc<Pool>, call: ServerCall) {
        self.post(IoTask::Send(pool, call));
    }

    pub fn set_alarm(self: &Arc<Self>, time: Instant, alarm: Alarm) {
        self.post(IoTask::SetAlarm(time, alarm));
    }

    /// Makes the call on this thread, if the pool has a connection to lend.
    pub fn try_call(
        self: &Arc<Self>,
        pool: &Arc<Pool>,
        request: &Request,
        now: Instant,
        deadline: Instant,
    ) -> Option<CallResult> {
        if deadline <= pool.earliest_reply(now) {
            return Some(Err(pool.too_late()));
        }
        let mut connection = pool.lend(now, request.blocks)?;
        let outcome = connection.exchange(&pool.server, request, now, deadline);
        pool.end_loan(request.blocks);
        if connection.is_idle() {
            connection.active_at = Instant::now();
            if !request.blocks && !connection.is_retired {
                pool.measure(now, connection.active_at);
            }
            pool.put(connection);
        } else {
            self.post(IoTask::Adopt(Arc::clone(pool), connection));
        }
        Some(outcome)
    }

    /// Asks one server, and waits.
    pub fn query(
        self: &Arc<Self>,
        pool: &Arc<Pool>,
        query: &redis::Cmd,
        deadline: Instant,
    ) -> Reply {
        wait_for(deadline, |promise| {
            let done =
                Box::new(|_, outcome: CallResult| promise.complete(outcome.map_err(Fault::from)));
            self.submit(
                Arc::clone(pool),
                ServerCall { request: Request::command(query), deadline, done },
            );
        })
    }

    pub fn close(&self) {
        let mut inbox = lock(&self.inbox);
        inbox.closed = true;
        self.notify(inbox);
    }

    fn post(self: &Arc<Self>, task: IoTask) {
        let mut inbox = lock(&self.inbox);
        if let Err(fault) = self.ensure_thread(&mut inbox) {
            drop(inbox);
            return task.refuse(fault);
        }
        inbox.tasks.push(task);
        self.notify(inbox);
    }

    fn ensure_thread(self: &Arc<Self>, inbox: &mut Inbox) -> Result<(), Fault> {
        if inbox.closed {
            return Err(Fault::closed());
        }
        if !inbox.has_thread {
            let (pipe, reactor) = (io::pipe().map_err(Fault::no_thread)?, Arc::clone(self));
            self.pipe.get_or_init(|| pipe);
            // After a panic, the calls in progress fail as they are dropped, and the loop starts
            // again.
            let run = move || while catch_panic(|| IoLoop::default().run(&reactor)).is_err() {};
            spawn("tidegate-io", run).map_err(Fault::no_thread)?;
            inbox.has_thread = true;
        }
        Ok(())
    }

    fn notify(&self, mut inbox: MutexGuard<'_, Inbox>) {
        inbox.is_woken = true;
        let was_asleep = std::mem::take(&mut inbox.is_asleep);
        drop(inbox);
        if was_asleep && let Some((_, writer)) = self.pipe.get() {
            let _ = (&*writer).write_all(&[0]);
        }
    }
}

impl Wake for Reactor {
    fn wake(self: Arc<Self>) {
        self.notify(lock(&self.inbox));
    }
}

/// Blocks until the call that `start` makes has its reply.
pub(super) fn wait_for(deadline: Instant, start: impl FnOnce(Promise<Reply>)) -> Reply {
    let (promise, reply) = promise(|| Err(Fault::lost()));
    start(promise);
    block_until(deadline + GRACE, reply).unwrap_or_else(|| Err(Fault::lost()))
}

impl IoTask {
    fn refuse(self, fault: Fault) {
        match self {
            Self::Send(_, call) => call.finish(Err(fault.into())),
            Self::Adopt(..) => {}
            Self::SetAlarm(_, alarm) => _ = catch_panic(|| alarm(Err(fault))),
        }
    }
}

/// The state that only the I/O thread touches.
#[derive(Default)]
struct IoLoop {
    pipelines: Vec<Pipeline>,
    alarms: Vec<(Instant, Alarm)>,
    /// No call has an earlier deadline. The calls are searched for timeouts only at this time.
    next_expiry: Option<Instant>,
}

impl IoLoop {
    fn run(&mut self, reactor: &Arc<Reactor>) {
        let (waker, mut tasks) = (Waker::from(Arc::clone(reactor)), Vec::new());
        loop {
            let mut inbox = lock(&reactor.inbox);
            (inbox.is_asleep, inbox.is_woken) = (false, false);
            std::mem::swap(&mut inbox.tasks, &mut tasks);
            let closed = inbox.closed;
            drop(inbox);
            tasks.drain(..).for_each(|task| self.accept(task));
            if closed {
                return;
            }
            let now = Instant::now();
            if self.next_expiry.is_some_and(|expiry| expiry <= now) {
                self.next_expiry = self.pipelines.iter_mut().filter_map(|it| it.expire(now)).min();
            }
            for (_, alarm) in self.alarms.extract_if(.., |(time, _)| *time <= now) {
                let _ = catch_panic(|| alarm(Ok(())));
            }
            self.pipelines.iter_mut().for_each(|pipeline| pipeline.send(Instant::now(), &waker));
            self.pipelines.retain(|pipeline| pipeline.poll_interval().is_some());
            for (pipeline, connection) in self.wait(reactor) {
                self.pipelines[pipeline].receive(connection);
            }
            self.pipelines.iter_mut().for_each(Pipeline::deliver);
        }
    }

    fn accept(&mut self, task: IoTask) {
        match task {
            IoTask::Send(pool, call) => {
                self.next_expiry = self.next_expiry.into_iter().chain([call.deadline]).min();
                self.pipeline(pool).push(call);
            }
            IoTask::Adopt(pool, connection) => self.pipeline(pool).busy.push(connection),
            IoTask::SetAlarm(time, alarm) => self.alarms.push((time, alarm)),
        }
    }

    fn pipeline(&mut self, pool: Arc<Pool>) -> &mut Pipeline {
        let known = self.pipelines.iter().position(|pipeline| Arc::ptr_eq(&pipeline.pool, &pool));
        let index = known.unwrap_or_else(|| {
            self.pipelines.push(Pipeline::new(pool));
            self.pipelines.len() - 1
        });
        &mut self.pipelines[index]
    }

    /// Sleeps until there is something to do. Returns the connections that can be read.
    fn wait(&self, reactor: &Reactor) -> Vec<(usize, usize)> {
        let (pipe, _) = reactor.pipe.get().expect("the pipe is made before the thread");
        let (mut watched, mut places) = (vec![PollFd::new(pipe, PollFlags::IN)], Vec::new());
        for (index, pipeline) in self.pipelines.iter().enumerate() {
            for (inner, connection) in pipeline.busy.iter().enumerate() {
                let mut events = PollFlags::IN;
                events.set(PollFlags::OUT, connection.wants_write());
                watched.push(PollFd::new(&connection.stream.socket, events));
                places.push((index, inner));
            }
        }
        let now = Instant::now();
        let times = self.alarms.iter().map(|(time, _)| *time).chain(self.next_expiry);
        let poll_interval = self.pipelines.iter().filter_map(Pipeline::poll_interval);
        let timeout =
            times.map(|time| time - now).chain(poll_interval).min().unwrap_or(Duration::MAX);

        let mut inbox = lock(&reactor.inbox);
        inbox.is_asleep = !inbox.is_woken;
        let timeout = if inbox.is_asleep { timeout } else { Duration::ZERO };
        drop(inbox);
        if poll(&mut watched, timeout).is_err() {
            // Out of memory, say. Trying every connection keeps calls moving meanwhile.
            std::thread::sleep(Duration::from_millis(1));
            return places;
        }
        lock(&reactor.inbox).is_asleep = false;
        let mut readable = watched.iter().map(|it| !(it.revents() - PollFlags::OUT).is_empty());
        if readable.next() == Some(true) {
            let _ = (&*pipe).read(&mut [0; 64]);
        }
        places.retain(|_| readable.next() == Some(true));
        places
    }
}

impl Drop for IoLoop {
    fn drop(&mut self) {
        for (time, alarm) in self.alarms.drain(..) {
            IoTask::SetAlarm(time, alarm).refuse(Fault::closed());
        }
    }
}
