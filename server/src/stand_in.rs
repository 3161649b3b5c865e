//! A limiter in memory that answers while a rule's own is joining a slow or absent Redis.

use std::sync::{Mutex, OnceLock, PoisonError};

use ahash::HashMap;
use tidegate::{Builder, Error, Limiter};

/// Clients choose the keys. Any beyond these limits are counted here, and not handed over.
const MAX_KEYS: usize = 100_000;
const MAX_KEY_LENGTH: usize = 1024;

pub struct StandIn {
    pub limiter: Limiter,
    /// Each key that it has been asked for, and how much of its cost has been handed over.
    handed_over: Mutex<HashMap<String, u64>>,
    successor: OnceLock<Limiter>,
}

impl StandIn {
    pub fn new(builder: Builder) -> Result<Self, Error> {
        let limiter = builder.max_keys(MAX_KEYS).build()?;
        Ok(Self { limiter, handed_over: Mutex::default(), successor: OnceLock::new() })
    }

    pub fn note(&self, key: &str) {
        let mut keys = self.handed_over.lock().unwrap_or_else(PoisonError::into_inner);
        if keys.len() < MAX_KEYS && key.len() <= MAX_KEY_LENGTH {
            keys.entry(key.into()).or_default();
        }
    }

    /// Charges the successor what has been used here. Calls that are still open are added when the
    /// last of them drops the stand-in.
    pub fn hand_over(&self, successor: &Limiter) {
        let successor = self.successor.get_or_init(|| successor.clone());
        let mut keys = self.handed_over.lock().unwrap_or_else(PoisonError::into_inner);
        for (key, handed_over) in keys.iter_mut() {
            let statuses = self.limiter.usage(key.as_str()).unwrap_or_default();
            let used = statuses.iter().map(|status| status.used).max().unwrap_or(0);
            if used > *handed_over && successor.charge(key.as_str(), used - *handed_over).is_ok() {
                *handed_over = used;
            }
        }
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        if let Some(successor) = self.successor.get() {
            self.hand_over(successor);
        }
    }
}
