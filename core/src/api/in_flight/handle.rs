//! The public handle and its verbs.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::permit::Permit;
use super::process::{ParentOnly, PermitCounts, PermitHandles, WaitOptions, is_worth_waiting};
use crate::api::limiter::{FOR_EVER, intern};
use crate::base::clock::Clock;
use crate::base::error::Error;
use crate::base::fingerprint::Hasher;
use crate::base::future::{Pending, block_on};
use crate::base::key::Key;
use crate::base::log::warn;
use crate::base::process::Retried;
use crate::base::url::StoreKind;
use crate::limit::decision::Reason;
use crate::limit::options::OnOutage;
use crate::local::holders::Holders;
use crate::store::permits::{Claim, PermitResult, PermitStore};
use crate::store::settings::Settings;

const MAX_LIMIT: u32 = 1_000_000_000;

/// A limit on how many holders each key has at once: streams, jobs or connections. Clones share
/// their counts, and any thread may call it.
///
/// ```
/// use std::time::Duration;
///
/// let streams = tidegate::InFlight::new(1)?;
/// let permit = streams.acquire("acme", Duration::ZERO);
/// assert!(permit.is_granted() && !streams.acquire("acme", Duration::ZERO).is_granted());
/// drop(permit);
/// assert!(streams.acquire("acme", Duration::ZERO).is_granted());
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone)]
pub struct InFlight {
    shared: Arc<InFlightInner>,
    limit: u32,
}

struct InFlightInner {
    hasher: Hasher,
    handles: Retried<PermitHandles>,
    /// `None` for `memory://`.
    store: Option<Arc<dyn PermitStore>>,
    kind: StoreKind,
    name: Option<&'static str>,
    settings: Settings,
}

pub(super) fn check_limit(limit: u64) -> Result<u32, Error> {
    u32::try_from(limit).ok().filter(|limit| *limit <= MAX_LIMIT).ok_or_else(|| {
        Error::Invalid(format!("an in-flight limit must be from 0 to {MAX_LIMIT}, not {limit}"))
    })
}

impl InFlightInner {
    fn join(&self) -> Result<PermitHandles, Error> {
        Ok(PermitHandles::new(match &self.store {
            None => {
                PermitCounts::Private(Holders::private(self.settings.max_keys, Clock::new(None))?)
            }
            Some(store) => PermitCounts::Shared(store.clone().join()?),
        }))
    }

    fn handles(&self) -> Option<&PermitHandles> {
        let join = |is_first_try| {
            let joined = self.join();
            if is_first_try && let Err(cause) = &joined {
                warn(&format!("this forked process gets no permits yet: {cause}"));
            }
            joined
        };
        self.handles.get_or_try(join).ok()
    }
}

impl InFlight {
    pub(super) fn over(
        store: Option<Arc<dyn PermitStore>>,
        seed: u64,
        kind: StoreKind,
        settings: Settings,
        limit: u32,
    ) -> Result<Self, Error> {
        let (hasher, handles) = (Hasher::new(seed), Retried::new());
        let name = settings.name.as_deref().map(intern);
        let shared = Arc::new(InFlightInner { hasher, handles, store, kind, name, settings });
        shared.handles.get_or_try(|_| shared.join())?;
        Ok(Self { shared, limit })
    }

    /// An `InFlight` that shares this one's holders and options, with another limit. It does no I/O
    /// and no allocation, so it can be made on each request.
    pub fn with_limit(&self, limit: u64) -> Result<Self, Error> {
        Ok(Self { limit: check_limit(limit)?, shared: self.shared.clone() })
    }

    /// Takes one of the key's permits, waiting up to `timeout` for one to be free. Waiters are
    /// served in order of arrival.
    #[inline]
    pub fn acquire(&self, key: impl Key, timeout: Duration) -> Permit {
        self.with_claim(
            key,
            #[inline(always)]
            |claim| self.take_in_memory(claim).unwrap_or_else(|| self.block(claim, timeout)),
        )
    }

    /// [`acquire`](Self::acquire) for any executor. It joins the waiters when it is first polled,
    /// and dropping it leaves nothing taken. One that needs no wait is ready, and allocates nothing.
    pub fn acquire_async(&self, key: impl Key, timeout: Duration) -> Pending<Permit> {
        self.with_claim(key, |claim| {
            if let Some(permit) =
                self.take_in_memory(claim).or_else(|| self.at_once(claim, timeout))
            {
                return Pending::ready(permit);
            }
            let (this, key, fingerprint) = (self.clone(), claim.key.to_vec(), claim.fingerprint);
            let options = self.options(timeout, false);
            let wait = async move { this.wait(this.claim(&key, fingerprint), options).await };
            let (wait, if_forked) = (ParentOnly::new(wait), self.unreachable());
            Pending::from_future(async move { wait.await.unwrap_or(if_forked) })
        })
    }

    /// [`acquire`](Self::acquire) if that needs no wait, for a permit or for the store. `None` means
    /// that nothing was taken.
    #[inline]
    pub fn acquire_at_once(&self, key: impl Key, timeout: Duration) -> Option<Permit> {
        self.with_claim(key, |claim| {
            self.take_in_memory(claim).or_else(|| self.at_once(claim, timeout))
        })
    }

    #[inline(always)]
    fn with_claim<R>(&self, key: impl Key, with: impl FnOnce(Claim) -> R) -> R {
        let hasher = &self.shared.hasher;
        key.with_bytes(
            #[inline(always)]
            |key| with(self.claim(key, hasher.fingerprint(key))),
        )
    }

    #[inline(always)]
    fn claim<'k>(&self, key: &'k [u8], fingerprint: u64) -> Claim<'k> {
        Claim { key, fingerprint, limit: self.limit, ahead: 0, waited: None }
    }

    /// Grants a permit on `memory://` if one is free and nobody waits.
    #[inline(always)]
    fn take_in_memory(&self, Claim { fingerprint, limit, .. }: Claim) -> Option<Permit> {
        let handles = self.shared.handles.get()?;
        let PermitCounts::Private(holders) = &handles.permits.counts else { return None };
        if handles.permits.waiters.may_have_waiters(fingerprint) {
            return None;
        }
        Some(Permit::granted(handles, holders.take(fingerprint, limit)?.into(), fingerprint, limit))
    }

    #[inline(never)]
    fn at_once(&self, claim: Claim, timeout: Duration) -> Option<Permit> {
        let Some(handles) = self.shared.handles() else { return Some(self.unreachable()) };
        let ahead = handles.permits.waiters.len(claim.fingerprint);
        let result = handles.permits.try_take(Claim { ahead, ..claim })?;
        if !timeout.is_zero() && is_worth_waiting(&result) {
            return None;
        }
        Some(self.permit(handles, result, claim))
    }

    #[inline(never)]
    fn block(&self, claim: Claim, timeout: Duration) -> Permit {
        self.at_once(claim, timeout)
            .unwrap_or_else(|| block_on(self.wait(claim, self.options(timeout, true))))
    }

    fn options(&self, timeout: Duration, may_block: bool) -> WaitOptions {
        let timeout = timeout.min(FOR_EVER);
        WaitOptions { arrived: Instant::now(), timeout, store_timeout: self.timeout(), may_block }
    }

    async fn wait(&self, claim: Claim<'_>, options: WaitOptions) -> Permit {
        let Some(handles) = self.shared.handles() else { return self.unreachable() };
        self.permit(handles, handles.permits.acquire(claim, options).await, claim)
    }

    fn permit(&self, handles: &PermitHandles, result: PermitResult, claim: Claim) -> Permit {
        match result {
            Ok(grant) => Permit::granted(handles, grant, claim.fingerprint, self.limit),
            Err(refusal) => Permit::refused(refusal.reason, self.limit),
        }
    }

    fn unreachable(&self) -> Permit {
        Permit::refused(Reason::StoreUnreachable, self.limit)
    }

    /// Returns when the store knows of every permit released so far, or fails with the cause. Only
    /// a process that is about to be frozen, or to end by `_exit`, needs it.
    pub fn flush(&self, timeout: Duration) -> Result<(), Error> {
        match self.shared.handles.get().map(|it| &it.permits.counts) {
            Some(PermitCounts::Shared(holder)) => {
                holder.flush(Instant::now() + timeout.min(FOR_EVER))
            }
            _ => Ok(()),
        }
    }

    /// How many holders a key may have.
    pub fn limit(&self) -> u64 {
        self.limit.into()
    }

    /// The name, if one was given.
    pub fn name(&self) -> Option<&'static str> {
        self.shared.name
    }

    /// The store's URL with any secret hidden, or `None` if no store was chosen.
    pub fn store(&self) -> Option<String> {
        self.shared.settings.redacted_url()
    }

    /// What `acquire` does during an outage.
    pub fn on_outage(&self) -> OnOutage {
        self.shared.settings.on_outage
    }

    /// The longest of any one wait on the store.
    pub fn timeout(&self) -> Duration {
        self.shared.settings.timeout
    }

    /// Whether `acquire` can wait for the store even with no timeout of its own.
    pub fn may_wait(&self) -> bool {
        self.shared.kind == StoreKind::Redis
    }
}

impl fmt::Debug for InFlight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("InFlight")
            .field("limit", &self.limit)
            .field("name", &self.name())
            .field("store", &self.store())
            .finish_non_exhaustive()
    }
}
