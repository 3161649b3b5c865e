//! Time, in microseconds.
//!
//! A limiter runs on a monotonic clock that goes on while the machine sleeps. An offset turns that
//! into Unix time, to place windows. It is read from the wall clock once, and afterwards only the
//! store's clock moves it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, SystemTime};

use crossbeam_utils::CachePadded;
use rustix::time::{ClockId, clock_gettime};

use super::platform::is_linux;

pub(crate) type Micros = u64;

pub(crate) const MILLISECOND: Micros = 1_000;
pub(crate) const SECOND: Micros = 1_000_000;

/// How far the coarse clock is assumed to trail: a 10 ms kernel tick, missed twice.
pub(crate) const COARSE_LAG: Micros = 32 * MILLISECOND;

/// On Linux the first stops while the machine sleeps, and no coarse clock does otherwise.
#[cfg(target_os = "linux")]
const CLOCKS: [ClockId; 2] = [ClockId::MonotonicCoarse, ClockId::Boottime];
#[cfg(not(target_os = "linux"))]
const CLOCKS: [ClockId; 2] = [ClockId::Monotonic; 2];
const COARSE: ClockId = CLOCKS[0];
const FINE: ClockId = CLOCKS[1];

#[inline(always)]
fn read(id: ClockId) -> Micros {
    let time = clock_gettime(id);
    time.tv_sec as u64 * SECOND + u64::from(time.tv_nsec as u32 / 1_000)
}

/// The host's monotonic clock, which all its processes share.
#[inline]
pub(crate) fn monotonic() -> Micros {
    read(if is_linux() { FINE } else { ClockId::Monotonic })
}

/// What this process last worked out about the coarse clock, once for each of its ticks.
struct Tick {
    /// The kernel's reading: the seconds above the nanoseconds.
    kernel: AtomicU64,
    /// That, or a later one, in microseconds and with the time that the machine has slept.
    reading: AtomicU64,
}

static TICK: CachePadded<Tick> =
    CachePadded::new(Tick { kernel: AtomicU64::new(0), reading: AtomicU64::new(0) });

/// [`monotonic`] at a fraction of the cost, and up to [`COARSE_LAG`] behind it.
#[inline(always)]
pub(crate) fn coarse_monotonic() -> Micros {
    if !is_linux() {
        return monotonic();
    }
    let time = clock_gettime(COARSE);
    let kernel = (time.tv_sec as u64) << 32 | time.tv_nsec as u64;
    // Acquire: pairs with `note_tick`, so that the reading is this tick's or a later one's.
    if TICK.kernel.load(Acquire) != kernel {
        note_tick(kernel);
    }
    TICK.reading.load(Relaxed)
}

#[cold]
fn note_tick(kernel: u64) {
    static SLEPT: AtomicU64 = AtomicU64::new(0);
    // In this order, a delay between the two can only make the sleep seem shorter.
    let seen = read(FINE).saturating_sub(read(ClockId::Monotonic));
    let slept = SLEPT.fetch_max(seen, Relaxed).max(seen);
    let awake = (kernel >> 32) * SECOND + u64::from(kernel as u32 / 1_000);
    // Less than a millisecond is rounding, and processes that share a table must agree.
    TICK.reading.fetch_max(awake + slept / MILLISECOND * MILLISECOND, Relaxed);
    TICK.kernel.store(kernel, Release);
}

/// The Unix time by this machine's wall clock, which can step.
pub(crate) fn wall() -> Micros {
    micros(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

/// Rounds down, and stops at a length that can be added to any reading.
pub(crate) fn micros(duration: Duration) -> Micros {
    duration.as_micros().min(1 << 56) as Micros
}

/// A clock that moves only when told to, so that tests need not sleep. Clones share one time.
///
/// ```
/// use std::time::Duration;
/// use tidegate::{Limiter, ManualClock};
///
/// let clock = ManualClock::new();
/// let limiter = Limiter::builder("1/minute").clock(&clock).build()?;
/// assert!(limiter.allow("k") && !limiter.allow("k"));
/// clock.advance(Duration::from_secs(60));
/// assert!(limiter.allow("k"));
/// # Ok::<(), tidegate::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock {
    start: Micros,
    elapsed_nanos: Arc<AtomicU64>,
}

impl ManualClock {
    /// A clock at the Unix epoch, where every window starts.
    pub fn new() -> Self {
        Self::default()
    }

    /// A clock at this time since the Unix epoch.
    pub fn at(unix_time: Duration) -> Self {
        Self { start: micros(unix_time), ..Self::default() }
    }

    /// Moves the clock forward. It stops 60 years after its start, which is as long as a bucket
    /// counts.
    pub fn advance(&self, by: Duration) {
        const LIFE_NANOS: u64 = 60 * 365 * 86_400 * 1_000_000_000;
        let nanos = u64::try_from(by.as_nanos()).unwrap_or(u64::MAX);
        let add = |elapsed: u64| Some(elapsed.saturating_add(nanos).min(LIFE_NANOS));
        let _ = self.elapsed_nanos.fetch_update(Relaxed, Relaxed, add);
    }

    /// Only for a clock whose limiters are then emptied.
    pub(crate) fn rewind(&self) {
        self.elapsed_nanos.store(0, Relaxed);
    }

    /// The time since the Unix epoch.
    pub fn now(&self) -> Duration {
        Duration::from_micros(self.start) + Duration::from_nanos(self.elapsed_nanos.load(Relaxed))
    }

    #[inline(always)]
    fn elapsed(&self) -> Micros {
        self.elapsed_nanos.load(Relaxed) / 1_000
    }
}

/// A limiter's own clock. Clones share one offset.
#[derive(Clone)]
pub(crate) struct Clock {
    manual: Option<ManualClock>,
    unix_offset: Arc<AtomicU64>,
    stepped_back: Arc<AtomicU64>,
}

impl Clock {
    pub(crate) fn new(manual: Option<ManualClock>) -> Self {
        let unix_offset = match &manual {
            Some(manual) => manual.start,
            None => wall().wrapping_sub(monotonic()),
        };
        Self {
            manual,
            unix_offset: Arc::new(AtomicU64::new(unix_offset)),
            stepped_back: Arc::default(),
        }
    }

    pub(crate) fn manual(&self) -> Option<&ManualClock> {
        self.manual.as_ref()
    }

    #[inline]
    pub(crate) fn now(&self) -> Micros {
        self.manual.as_ref().map_or_else(monotonic, ManualClock::elapsed)
    }

    #[inline(always)]
    pub(crate) fn coarse(&self) -> Micros {
        match &self.manual {
            None => coarse_monotonic(),
            Some(manual) => manual.elapsed(),
        }
    }

    /// A coarse reading, given one of the system's clock.
    #[inline(always)]
    pub(crate) fn coarse_given(&self, system: Micros) -> Micros {
        self.manual.as_ref().map_or(system, ManualClock::elapsed)
    }

    /// The Unix time of a reading of this clock.
    #[inline(always)]
    pub(crate) fn unix(&self, reading: Micros) -> Micros {
        reading.wrapping_add(self.unix_offset.load(Relaxed))
    }

    /// Declares that `reading` was taken at Unix time `unix`.
    pub(crate) fn align(&self, reading: Micros, unix: Micros) {
        self.unix_offset.store(unix.wrapping_sub(reading), Relaxed);
    }

    /// How far the store's clock has stepped back, until it has made that time up. Otherwise zero.
    pub(crate) fn stepped_back(&self) -> Micros {
        self.stepped_back.load(Relaxed)
    }

    pub(crate) fn set_stepped_back(&self, by: Micros) {
        self.stepped_back.store(by, Relaxed);
    }
}
