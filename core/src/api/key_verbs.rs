//! The verbs by which an application manages its keys: `usage`, `block` and `reset_all`.

use std::time::{Duration, Instant};

use super::async_verbs::unconfirmed;
use super::limiter::Limiter;
use crate::base::error::Error;
use crate::base::future::{Pending, block_on};
use crate::base::key::Key;
use crate::limit::control::check_length;
use crate::store::inspect::Status;
use crate::store::task;

impl Limiter {
    /// What a key has used of each rate. On Redis it asks the store in every mode, and fails if that
    /// does not answer within the timeout. Under `per_route`, each status is that of the route with
    /// the least left.
    ///
    /// ```
    /// let api = tidegate::Limiter::new("1000/day")?;
    /// assert!(api.check("acme", 600).allowed);
    /// assert_eq!(api.usage("acme")?[0].remaining, 400);
    /// # Ok::<(), tidegate::Error>(())
    /// ```
    pub fn usage(&self, key: impl Key) -> Result<Vec<Status>, Error> {
        key.with_bytes(|key| block_on(self.usage_by(key, self.deadline())))
    }

    /// [`usage`](Self::usage) for any executor.
    pub fn usage_async(&self, key: impl Key) -> Pending<Result<Vec<Status>, Error>> {
        let (limiter, deadline) = (self.clone(), self.deadline());
        let key = key.with_bytes(<[u8]>::to_vec);
        task::start(async move { limiter.usage_by(&key, deadline).await }, unconfirmed)
    }

    /// Refuses a key on every node for this long, from 1 ms to 366 days. A second block keeps the
    /// later end, and [`reset`](Self::reset) lifts it.
    ///
    /// It holds here at once, and waits up to the timeout for the store. If that fails, the block is
    /// still sent when the store is back.
    pub fn block(&self, key: impl Key, length: Duration) -> Result<(), Error> {
        key.with_bytes(|key| block_on(self.block_by(key, length, self.deadline())))
    }

    /// [`block`](Self::block) for any executor. It starts at once.
    pub fn block_async(&self, key: impl Key, length: Duration) -> Pending<Result<(), Error>> {
        let (limiter, deadline) = (self.clone(), self.deadline());
        let key = key.with_bytes(<[u8]>::to_vec);
        task::start(async move { limiter.block_by(&key, length, deadline).await }, unconfirmed)
    }

    async fn block_by(&self, key: &[u8], length: Duration, deadline: Instant) -> Result<(), Error> {
        self.shared().store.require_lowering("block")?;
        self.shared().store.block(key, check_length("a block", length)?, deadline).await
    }

    /// Forgets every key's use and lifts every block, for tests. It works on `memory://` and `shm://`.
    pub fn reset_all(&self) -> Result<(), Error> {
        if self.is_remote() {
            return Err(Error::Invalid(
                "reset_all works only on memory:// and shm://; on this store, give each test's \
                 limiter its own name"
                    .into(),
            ));
        }
        self.tables().iter().for_each(|table| table.reset_all());
        self.shared().controls.lift_blocks();
        Ok(())
    }
}
