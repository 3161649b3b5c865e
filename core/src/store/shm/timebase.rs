//! Which clock a table's times were read from.
//!
//! States hold readings of the monotonic clock. Those mean something else after a reboot, and in
//! a time namespace with an offset.

use std::fs;

use crate::base::clock::{Clock, Micros, SECOND};
use crate::base::digest::Digest;
use crate::base::platform::is_linux;

/// Without a boot id, the wall clock may have moved this far against the monotonic one. A reboot
/// moves it by the whole of the last uptime.
const SAME_BOOT_DRIFT: Micros = 5 * SECOND;

#[derive(Clone, Copy, Debug)]
pub(super) struct Timebase {
    /// Zero where the system does not tell.
    pub boot: u64,
    /// The seconds and nanoseconds by which a time namespace shifts the monotonic clock.
    pub shift: [u64; 2],
    /// The Unix time at which the clock read zero. All processes place windows by this one.
    pub origin: Micros,
    /// A past reading. The same clock never reads less.
    pub reading: Micros,
}

impl Timebase {
    pub(super) fn of(clock: &Clock) -> Self {
        let boot = if is_linux() { fs::read("/proc/sys/kernel/random/boot_id").ok() } else { None };
        let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let shift = offsets.split_whitespace().skip_while(|word| *word != "boottime").skip(1);
        let mut shift = shift.map(|number| number.parse::<i64>().unwrap_or(0) as u64);
        Self {
            boot: boot.map_or(0, |id| Digest::of(&id).0 as u64 | 1),
            shift: [shift.next().unwrap_or(0), shift.next().unwrap_or(0)],
            origin: clock.unix(0),
            reading: clock.now(),
        }
    }

    pub(super) fn drift(&self, other: &Self) -> Micros {
        (self.origin.wrapping_sub(other.origin) as i64).unsigned_abs()
    }

    /// Why a table made on this clock cannot be read on the clock `here`.
    pub(super) fn conflict(&self, here: &Self, in_use: bool) -> Option<&'static str> {
        let other_boot = match (self.boot, here.boot) {
            (0, _) | (_, 0) => !in_use && self.drift(here) > SAME_BOOT_DRIFT,
            (then, now) => then != now,
        };
        if other_boot {
            Some(if in_use { "was made on another host" } else { "is from before a reboot" })
        } else if self.shift != here.shift || self.reading > here.reading {
            Some("was made on another monotonic clock, as in another time namespace")
        } else {
            None
        }
    }
}
