//! A pacer on Redis: a log of entries for each key, and a count of the pacer's processes.
//!
//! A turn is one call, which appends an entry and returns those that the process has not read. So
//! turns never conflict, however many processes there are and however far away Redis is.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime};

use redis::Value;

use super::turn::{LogCursor, Replica, SNAPSHOT_EVERY, Turn};
use crate::base::digest::Digest;
use crate::base::error::Error;
use crate::base::future::{Pending, block_on, sleep};
use crate::base::process::{PerProcess, random};
use crate::base::thread::lock;
use crate::limit::schedule::Schedule;
use crate::limit::schedule::entry::{Admission, ScheduleEntry};
use crate::store::redis::client::{
    Address, Args, Client, Fault, FaultKind, Reply, Request, Script, hash_slot,
};
use crate::store::settings::Settings;
use crate::store::task;

const LOG: &str = concat!(include_str!("clock.lua"), include_str!("log.lua"));
const ROLL: &str = concat!(include_str!("clock.lua"), include_str!("roll.lua"));

const HEARTBEAT: Duration = Duration::from_secs(1);

pub(crate) struct RedisLog {
    client: Client,
    name: String,
    timeout: Duration,
    log: Script,
    roll: Script,
    processes: AtomicU64,
    member: PerProcess<PacerProcess>,
}

struct PacerProcess {
    id: u64,
    /// When the last heartbeat that Redis answered was sent.
    answered: Mutex<Option<Instant>>,
}

impl RedisLog {
    pub(super) fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        let log = Arc::new(Self {
            client: Client::new(Address::parse(settings.store_url())?),
            name: settings.name.clone().unwrap_or_default(),
            timeout: settings.timeout,
            log: Script::new(LOG.into()),
            roll: Script::new(ROLL.into()),
            processes: AtomicU64::new(0),
            member: PerProcess::new(),
        });
        log.member.get_or_init(PacerProcess::new);
        match block_on(log.heartbeat()) {
            Err(Fault { kind: FaultKind::Credentials, message }) => Err(Error::Store(message)),
            _ => {
                log.start_heartbeats(HEARTBEAT);
                Ok(log)
            }
        }
    }

    pub(super) fn join(self: &Arc<Self>) {
        let mut is_child = false;
        self.member.get_or_init(|| {
            is_child = true;
            PacerProcess::new()
        });
        if is_child {
            self.processes.fetch_add(1, Relaxed);
            self.start_heartbeats(Duration::ZERO);
        }
    }

    pub(super) fn processes(&self) -> u64 {
        self.processes.load(Relaxed).max(1)
    }

    pub(super) fn has_answered(&self, since: Instant) -> bool {
        self.member.get().is_some_and(|member| *lock(&member.answered) > Some(since))
    }

    fn start_heartbeats(self: &Arc<Self>, first_pause: Duration) {
        let this: Weak<Self> = Arc::downgrade(self);
        let heartbeats = async move {
            sleep(first_pause).await;
            while let Some(log) = this.upgrade() {
                let _ = log.heartbeat().await;
                drop(log);
                sleep(HEARTBEAT).await;
            }
        };
        drop(task::start(heartbeats, || ()));
    }

    async fn heartbeat(&self) -> Result<(), Fault> {
        let (member, sent) = (self.member.get_or_init(PacerProcess::new), Instant::now());
        let (digest, deadline) = (Digest::of(self.name.as_bytes()), sent + self.timeout);
        let id = |args: &mut Args| _ = args.int(member.id as i64);
        if let Value::Int(count) = self.call(&self.roll, digest, "pacers", deadline, id).await? {
            // The count falls by one at most, since after an outage the others need time to return.
            self.processes.store((count as u64).max(self.processes() - 1), Relaxed);
            *lock(&member.answered) = Some(sent);
        }
        Ok(())
    }

    fn call(
        &self,
        script: &Script,
        digest: Digest,
        kind: &str,
        deadline: Instant,
        add_arguments: impl FnOnce(&mut Args),
    ) -> Pending<Reply> {
        let mut keys = Args::default();
        let mut args = Args::default();
        let tag = format!("{:032x}", digest.0);
        keys.bytes(format!("tidegate:1:{{{tag}}}:!{kind}-1:{}", self.name).as_bytes());
        args.int(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as i64);
        add_arguments(&mut args);
        self.client.send(hash_slot(tag.as_bytes()), Request::script(script, &keys, &args), deadline)
    }

    pub(super) async fn take_turn(
        &self,
        replica: &mut Replica,
        turn: Turn<'_>,
    ) -> Result<Vec<(u64, Admission)>, String> {
        let cursor = replica.cursor;
        let entry = postcard::to_allocvec(turn.entry).map_err(|cause| cause.to_string())?;
        let snapshot = match cursor.since_snapshot() {
            ..SNAPSHOT_EVERY => Vec::new(),
            _ => postcard::to_allocvec(&replica.schedule).map_err(|cause| cause.to_string())?,
        };
        let reply = self.call(&self.log, turn.key, "pacer", turn.deadline, |args| {
            args.int(cursor.last).bytes(&cursor.time.to_le_bytes()).bytes(&entry);
            args.int((turn.keep_for / 1000.0) as i64).bytes(&snapshot);
        });
        let reply = reply.await.map_err(|fault| fault.message)?;
        replay(replica, &reply, turn.entry.process)
            .ok_or_else(|| "Redis gave an unexpected reply to a pacer".into())
    }
}

impl PacerProcess {
    fn new() -> Self {
        Self { id: random().unwrap_or(std::process::id().into()), answered: Mutex::default() }
    }
}

/// Applies a reply of `log.lua`, whose last entry is this process's. Every process skips the same
/// damaged entries, and starts clean from a damaged snapshot.
fn replay(replica: &mut Replica, reply: &Value, process: u64) -> Option<Vec<(u64, Admission)>> {
    let [Value::Int(base), Value::Int(last), snapshot, entries @ ..] = reply.as_sequence()? else {
        return None;
    };
    if let Value::BulkString(bytes) = snapshot {
        replica.schedule = postcard::from_bytes::<Schedule>(bytes).unwrap_or_default();
    }
    let (mut admissions, mut own_entries) = (Vec::new(), 0);
    for entry in entries {
        let Value::BulkString(bytes) = entry else { continue };
        let Ok((time, entry)) = postcard::from_bytes::<(f64, ScheduleEntry)>(bytes) else {
            continue;
        };
        admissions = replica.schedule.apply(&entry, time);
        replica.cursor = LogCursor { last: *last, time, snapshot: *base };
        own_entries += usize::from(entry.process == process);
    }
    replica.has_duplicate_id = own_entries > 1 && *snapshot == Value::Nil;
    Some(admissions)
}
