//! The thread that reads every member's notices, with one blocking `XREAD`.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use super::link::{Link, no_thread};
use super::member::Member;
use super::names::{self, CONTROL};
use super::packing::unpack_notices;
use super::wire::parse;
use crate::Error;
use crate::client::{Fault, FaultKind};
use crate::clock::SECOND;
use crate::process::{contain, lock, random, spawn};
use crate::sync::listening_pause;

/// Short, because its end is the only sign that the connection still works.
const BLOCK: Duration = Duration::from_secs(1);
const PAGE: usize = 256;

type Post = (String, Vec<Vec<u8>>);
type Stream = (Vec<u8>, Vec<Post>);

pub(super) struct Listener {
    /// A stream that only this listener reads, to end a read that lacks a new member's stream.
    doorbell: String,
    is_reading: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Listener {
    pub(super) fn new() -> Result<Self, Error> {
        let doorbell = names::store_key(&format!("doorbell:{:016x}", random()?));
        Ok(Self { doorbell, is_reading: AtomicBool::new(false), thread: OnceLock::new() })
    }

    pub(super) fn start(link: Arc<Link>) -> Result<(), Error> {
        spawn("tidegate-listen", move || link.listener.listen(&link)).map_err(no_thread)
    }

    pub(super) fn wake(&self) {
        self.thread.get().inspect(|thread| thread.unpark());
    }

    /// Has the listener take in a member that has just become able to place notices in time.
    pub(super) fn include(&self, member: &Member) {
        let is_reading = self.is_reading.load(SeqCst);
        self.wake();
        if is_reading {
            // On another thread, as this one may be a check's. If it fails, the read ends by
            // itself within `BLOCK`.
            let (server, doorbell) = (member.link.server.clone(), self.doorbell.clone());
            let deadline = Instant::now() + member.timeout;
            let ring =
                move || server.append(doorbell.as_bytes(), "new", b"", 10 * SECOND, deadline);
            let _ = spawn("tidegate-ring", move || drop(ring()));
        }
    }

    fn listen(&self, link: &Link) {
        self.thread.get_or_init(std::thread::current);
        let (mut rung_up_to, mut failures) = ((0, 0), 0);
        let mut dice = fastrand::Rng::with_seed(random().unwrap_or(0));
        while !link.is_closed() {
            // Set before the members are read, so that a new one is either seen or rings.
            self.is_reading.store(true, SeqCst);
            let mut members = link.members();
            members.retain(|member| member.is_listening());
            if members.is_empty() {
                self.is_reading.store(false, SeqCst);
                std::thread::park_timeout(BLOCK);
                continue;
            }
            let read =
                contain(|| self.read(link, &members, &mut rung_up_to)).unwrap_or_else(|cause| {
                    Err(Fault {
                        kind: FaultKind::NotApplied,
                        message: format!("reading notices failed: {cause}"),
                    })
                });
            let pause = match read {
                Ok(pause) => {
                    failures = 0;
                    pause
                }
                Err(_) if link.is_closed() => return,
                Err(fault) => {
                    for member in &members {
                        member.drive(|node, _| node.handle_outside_fault(None, fault.clone()));
                    }
                    failures += 1;
                    let longest = (10 << failures.min(7)).min(1000);
                    Duration::from_millis(dice.u64(longest / 2..=longest))
                }
            };
            drop(members);
            if !pause.is_zero() {
                std::thread::park_timeout(pause);
            }
        }
    }

    /// Returns how long to pause before the next read.
    fn read(
        &self,
        link: &Link,
        members: &[Arc<Member>],
        rung_up_to: &mut (u64, u64),
    ) -> Result<Duration, Fault> {
        // Members with one name share a stream; it is read from the one furthest behind.
        let mut streams = vec![(self.doorbell.clone().into_bytes(), *rung_up_to)];
        for member in members {
            let (stream, from) = (member.wire.names.notices(), lock(&member.state).heard_up_to);
            match streams.iter_mut().find(|(known, _)| *known == stream) {
                Some((_, earliest)) => *earliest = from.min(*earliest),
                None => streams.push((stream, from)),
            }
        }
        let mut command = redis::cmd("XREAD");
        command.arg("COUNT").arg(PAGE);
        // A member that is catching up must be told when there is nothing more.
        if members.iter().all(|member| lock(&member.state).has_caught_up) {
            command.arg("BLOCK").arg(BLOCK.as_millis() as u64);
        }
        command.arg("STREAMS");
        streams.iter().for_each(|(stream, _)| _ = command.arg(stream));
        streams.iter().for_each(|(_, (time, number))| _ = command.arg(format!("{time}-{number}")));
        let timeout = members.iter().map(|member| member.timeout).max().unwrap_or_default();
        let reply = link.server.client.command(
            names::slot(CONTROL),
            &command,
            Instant::now() + BLOCK + timeout,
        )?;
        let read = posts_by_stream(reply)?;

        let posts_in = |stream: &[u8]| {
            read.iter().find(|(name, _)| name == stream).map_or(&[][..], |(_, posts)| posts)
        };
        if let Some((id, _)) = posts_in(self.doorbell.as_bytes()).last() {
            *rung_up_to = position(id);
        }
        let mut pause = 0;
        for member in members {
            let posts = posts_in(&member.wire.names.notices());
            deliver(member, posts);
            if (1..PAGE).contains(&posts.len()) {
                pause = pause.max(listening_pause(member.signals.nodes()));
            }
        }
        Ok(Duration::from_micros(pause))
    }
}

fn deliver(member: &Arc<Member>, posts: &[Post]) {
    let heard_up_to = lock(&member.state).heard_up_to;
    let is_news = |(id, _): &&Post| position(id) > heard_up_to;
    let bodies = posts.iter().filter(is_news).filter_map(|(_, fields)| match &fields[..] {
        [sender, body] if sender != member.wire.id.as_bytes() => Some(body),
        _ => None,
    });
    let notices: Vec<_> = bodies.flat_map(|body| unpack_notices(body)).collect();
    if !notices.is_empty() {
        member.drive(|node, now| node.handle_notices(now, notices));
    }
    let mut state = lock(&member.state);
    state.heard_up_to = posts.last().map_or(heard_up_to, |(id, _)| position(id).max(heard_up_to));
    if posts.len() < PAGE && !std::mem::replace(&mut state.has_caught_up, true) {
        member.progressed.notify_all();
    }
}

fn posts_by_stream(reply: redis::Value) -> Result<Vec<Stream>, Fault> {
    // A list of tuples would be read as one flat list, so each level is taken apart by itself.
    let items = |value| parse::<Vec<redis::Value>>(value, "XREAD");
    let stream = |stream| {
        let (name, posts) = parse(stream, "XREAD")?;
        Ok((
            name,
            items(posts)?.into_iter().map(|post| parse(post, "XREAD")).collect::<Result<_, _>>()?,
        ))
    };
    items(reply)?.into_iter().map(stream).collect()
}

/// A stream id, in a form that sorts.
fn position(id: &str) -> (u64, u64) {
    let (time, number) = id.split_once('-').unwrap_or((id, "0"));
    (time.parse().unwrap_or(0), number.parse().unwrap_or(0))
}
