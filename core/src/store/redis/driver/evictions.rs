//! Noticing that Redis evicts keys, after which a counter starts again from zero with no error.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::names;
use crate::base::digest::TAGS;
use crate::base::thread::lock;
use crate::store::redis::client::{Client, FaultKind, Request, info_field};
use crate::store::task;

const LOOK_EVERY: Duration = Duration::from_secs(2);
/// A large fleet looks less often, so that each primary is asked 50 times a second at most.
const PAUSE_PER_NODE: Duration = Duration::from_millis(20);
/// The pause after INFO was refused, as some users and services do not have it.
const REFUSED_PAUSE: Duration = Duration::from_secs(3600);
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Evictions(Mutex<EvictionState>);

#[derive(Default)]
struct EvictionState {
    next_round: Option<Instant>,
    by_endpoint: HashMap<u64, Primary>,
}

#[derive(Default)]
struct Primary {
    /// The server's `evicted_keys` when it was last read.
    evicted: u64,
    /// Set while an INFO call is in flight, and after one was refused.
    not_before: Option<Instant>,
}

impl Evictions {
    /// Sends INFO to each primary that is due for it and is not `down`. It never blocks.
    pub(super) fn poll(
        self: &Arc<Self>,
        client: &Arc<Client>,
        nodes: u32,
        down: u64,
        warn: impl Fn(&str) + Clone + Send + 'static,
    ) {
        let (mut state, now) = (lock(&self.0), Instant::now());
        if state.next_round > Some(now) {
            return;
        }
        state.next_round = Some(now + LOOK_EVERY.max(PAUSE_PER_NODE * nodes));
        let slots = (0..TAGS).filter(|tag| down >> tag & 1 == 0).map(names::slot);
        let mut due: Vec<_> = slots.map(|slot| (client.endpoint(slot), slot)).collect();
        due.retain(|(endpoint, _)| {
            let not_before = &mut state.by_endpoint.entry(*endpoint).or_default().not_before;
            let is_due = *not_before <= Some(now);
            if is_due {
                *not_before = Some(now + REFUSED_PAUSE);
            }
            is_due
        });
        drop(state);
        for (endpoint, slot) in due {
            let (this, client, warn) = (self.clone(), client.clone(), warn.clone());
            let look = async move {
                if let Some(warning) = this.look(&client, endpoint, slot).await {
                    warn(&warning);
                }
            };
            drop(task::start(look, || ()));
        }
    }

    /// Returns the warning, if there is cause for one.
    async fn look(&self, client: &Client, endpoint: u64, slot: u16) -> Option<String> {
        let info = async |section: &str| {
            let request = Request::command(redis::cmd("INFO").arg(section));
            let reply = client.send(slot, request, Instant::now() + TIMEOUT).await;
            reply.map(|reply| redis::from_redis_value::<String>(reply).unwrap_or_default())
        };
        let evicted = match info("stats").await {
            Ok(stats) => info_field(&stats, "evicted_keys").and_then(|count| count.parse().ok()),
            Err(fault) if fault.kind == FaultKind::Credentials => return None,
            Err(fault) if fault.message.contains("unknown command") => return None,
            Err(_) => None,
        };
        let before = {
            let mut state = lock(&self.0);
            let primary = state.by_endpoint.entry(endpoint).or_default();
            let evicted = evicted.unwrap_or(primary.evicted);
            std::mem::replace(primary, Primary { evicted, not_before: None }).evicted
        };
        let evicted = evicted.filter(|evicted| *evicted > before)?;
        let memory = info("memory").await.unwrap_or_default();
        let policy = info_field(&memory, "maxmemory_policy").unwrap_or("unknown");
        // The count runs from Redis's start, so it may be from under an earlier setting.
        (policy != "noeviction" && info_field(&memory, "maxmemory") != Some("0")).then(|| {
            format!(
                "Redis has evicted {evicted} keys under maxmemory-policy {policy}, and an evicted \
                 counter starts again from zero; give it more memory, and use noeviction"
            )
        })
    }
}
