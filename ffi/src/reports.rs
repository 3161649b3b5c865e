//! What a limiter and the library tell about themselves.

use std::ffi::{CString, c_char};
use std::mem::offset_of;

use tidegate::{Algorithm, Rate, Reason};

use crate::arguments::{inline_text, micros, required, write_sized};
use crate::decision::reason_number;
use crate::error::{status, tidegate_status};
use crate::http::tidegate_bytes;
use crate::limiter::{core, tidegate_limiter};
use crate::options::{
    ALGORITHMS, MODES, OUTAGE_POLICIES, tidegate_algorithm, tidegate_mode, tidegate_on_outage,
};

/// A snapshot of one limiter on this node. Refusals are this process's own. Later versions only
/// add fields at the end.
#[repr(C)]
pub struct tidegate_limiter_stats {
    /// Keys in the table, including lapsed ones whose room has not been needed yet.
    pub keys: u64,
    /// Live keys forgotten to make room at max_keys.
    pub evictions: u64,
    /// Whether the store is answering. Always true for a store on this host.
    pub connected: bool,
    /// The time since the store last answered, or UINT64_MAX if it never has.
    pub last_sync_age_us: u64,
    /// Cost admitted here that the store has not yet confirmed.
    pub unsent: u64,
    /// Cost admitted here that will never reach the store.
    pub dropped: u64,
    /// Live nodes with this limiter's name, this one included.
    pub nodes: u64,
    /// Those of them whose rates or algorithms differ from this node's.
    pub disagreeing_nodes: u64,
    /// Cost admitted here that the store then showed to be over the limit.
    pub overshoot: u64,
    /// Requests that a dry run admitted and would otherwise have refused.
    pub would_refuse: u64,
    /// The latest failure of the store or the sync thread, or "". It stays after recovery.
    pub last_error: [c_char; 512],
    /// Requests that were refused, by any call.
    pub refused: u64,
    /// The same, indexed by TIDEGATE_REASON_*.
    pub refused_by_reason: [u64; 8],
    /// The live processes that are this node, this one included.
    pub processes: u64,
    /// On Redis, why this process is a node by itself and does not share its host's, or "".
    pub alone_because: [c_char; 256],
    /// Whether Redis is answering, and yet updates have been due for over a second.
    pub behind: bool,
}

/// Reads the limiter's health. `size` is sizeof *stats. It never waits for the store.
///
/// Ownership: borrows its arguments. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_stats(
    limiter: Option<&tidegate_limiter>,
    stats: *mut tidegate_limiter_stats,
    size: usize,
) -> tidegate_status {
    const FIRST_SIZE: usize = offset_of!(tidegate_limiter_stats, last_error) + 512;
    status(|| {
        let now = core(limiter)?.stats();
        let mut refused_by_reason = [0; 8];
        for reason in Reason::ALL {
            refused_by_reason[reason_number(Some(reason)) as usize] = now.refused_for(reason);
        }
        let snapshot = tidegate_limiter_stats {
            keys: now.keys,
            evictions: now.evictions,
            connected: now.connected,
            last_sync_age_us: now.last_sync_age.map_or(u64::MAX, micros),
            unsent: now.unsent,
            dropped: now.dropped,
            nodes: now.nodes,
            disagreeing_nodes: now.disagreeing_nodes,
            overshoot: now.overshoot,
            would_refuse: now.would_refuse,
            last_error: inline_text(now.last_error.as_deref().unwrap_or_default()),
            refused: now.refused,
            refused_by_reason,
            processes: now.processes,
            alone_because: inline_text(now.alone_because.as_deref().unwrap_or_default()),
            behind: now.behind,
        };
        // SAFETY: the caller passes `size` writable bytes.
        unsafe { write_sized("stats", snapshot, stats, size, FIRST_SIZE) }
    })
}

/// One limit over one window.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct tidegate_rate {
    /// The cost admitted per window.
    pub limit: u64,
    /// The length of the window. For a calendar month, the average.
    pub window_us: u64,
    /// The most that is admitted at once.
    pub burst: u64,
    pub algorithm: tidegate_algorithm,
    /// For a calendar month, the day on which it starts. Otherwise 0.
    pub billing_day: u32,
}

// Callers index arrays of these, so the size can never change.
const _: () = assert!(size_of::<tidegate_rate>() == 32);

impl From<(Rate, Algorithm)> for tidegate_rate {
    fn from((rate, algorithm): (Rate, Algorithm)) -> Self {
        Self {
            limit: rate.limit(),
            window_us: micros(rate.window()),
            burst: rate.burst(),
            algorithm: ALGORITHMS.number(algorithm),
            billing_day: rate.billing_day().map_or(0, u32::from),
        }
    }
}

/// A limiter's settings, with the defaults filled in. Later versions only add fields at the end.
#[repr(C)]
pub struct tidegate_limiter_settings {
    /// The name, or NULL if none was given.
    pub name: *const c_char,
    /// The store's URL with any secret hidden, or NULL if none was given.
    pub store: *const c_char,
    pub timeout_us: u64,
    pub mode: tidegate_mode,
    pub on_outage: tidegate_on_outage,
    pub dry_run: bool,
    /// Whether a check can ever wait for the store.
    pub may_wait: bool,
    /// How many of `rates` are set.
    pub rate_count: usize,
    /// The current rates, shortest window first.
    pub rates: [tidegate_rate; 8],
    /// The same as text, such as "60/minute; 1000/day".
    pub rate: [c_char; 512],
    /// The time zone as its database spells it, or NULL if none was given.
    pub time_zone: *const c_char,
}

/// Reads the limiter's current settings. `size` is sizeof *settings.
///
/// Ownership: `name`, `store` and `time_zone` are the limiter's, and last until it is freed.
/// Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tidegate_settings(
    limiter: Option<&tidegate_limiter>,
    settings: *mut tidegate_limiter_settings,
    size: usize,
) -> tidegate_status {
    const FIRST_SIZE: usize = offset_of!(tidegate_limiter_settings, rate) + 512;
    status(|| {
        let tidegate_limiter { core, texts } = required("limiter", limiter)?;
        let pointer =
            |text: &Option<CString>| text.as_ref().map_or(std::ptr::null(), |t| t.as_ptr());
        let (current, mut rates) = (core.rates(), [tidegate_rate::default(); 8]);
        for (place, rate) in rates.iter_mut().zip(&current) {
            *place = (*rate).into();
        }
        let snapshot = tidegate_limiter_settings {
            name: pointer(&texts.name),
            store: pointer(&texts.store),
            timeout_us: micros(core.timeout()),
            mode: MODES.number(core.mode()),
            on_outage: OUTAGE_POLICIES.number(core.on_outage()),
            dry_run: core.is_dry_run(),
            may_wait: core.may_wait(),
            rate_count: current.len().min(rates.len()),
            rates,
            rate: inline_text(&core.rate()),
            time_zone: pointer(&texts.time_zone),
        };
        // SAFETY: the caller passes `size` writable bytes.
        unsafe { write_sized("settings", snapshot, settings, size, FIRST_SIZE) }
    })
}

/// With a NULL `data` for none.
pub(crate) fn name_of(name: Option<&'static str>) -> tidegate_bytes {
    let data = name.map_or(std::ptr::null(), |name| name.as_ptr().cast());
    tidegate_bytes { data, len: name.map_or(0, str::len) }
}

/// The name of the limiter, and so of its decisions. `data` is NULL if it has none or is NULL.
///
/// Ownership: the bytes are static. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_name(limiter: Option<&tidegate_limiter>) -> tidegate_bytes {
    name_of(limiter.and_then(|limiter| limiter.core.name()))
}

/// The library's version, such as "0.1.0".
///
/// Ownership: the text is static. Thread safety: any threads at once.
#[unsafe(no_mangle)]
pub extern "C" fn tidegate_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
