//! Where windows start and end: at multiples of a length since the Unix epoch, or by a calendar.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::options::Algorithm;
use super::rate::{DAY, MONTH, WEEK};
use crate::base::clock::{Micros, SECOND};
use crate::base::error::Error;
use crate::base::text::quoted;

const EPOCH: Date = Date::constant(1970, 1, 1);
const MONDAY_BEFORE_EPOCH: Date = Date::constant(1969, 12, 29);

/// Later than any clock, and well inside the calendar: the year 9000.
const LATEST: Micros = 7030 * 365 * DAY;

/// The Unix second of the year 2100. A zone's yearly changes go on for ever.
const LAST_CHANGE: i64 = 4_102_444_800;

/// Five minutes. Every zone's midnight has fallen on a multiple of this since 1972.
const TICK: Micros = 300 * SECOND;

/// An IANA time zone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Zone(TimeZone);

impl Zone {
    pub(crate) fn named(name: &str) -> Result<Self, Error> {
        let zone = TimeZone::get(name).ok().filter(|zone| zone.iana_name().is_some());
        zone.map(Self).ok_or_else(|| {
            let name = quoted(name);
            let advice = if jiff::tz::db().is_definitively_empty() {
                "this system has no zone database, so turn on the cargo feature `tzdb`"
            } else {
                "use an IANA name like Europe/Berlin"
            };
            Error::Invalid(format!("unknown time_zone {name}; {advice}"))
        })
    }

    /// The zone's name, as the database spells it.
    pub(crate) fn name(&self) -> &str {
        self.0.iana_name().unwrap_or("UTC")
    }

    fn is_utc(&self) -> bool {
        matches!(self.name(), "UTC" | "Etc/UTC")
    }

    /// The dates that the zone skipped when it moved across the date line, in order.
    fn skipped_dates(&self) -> impl Iterator<Item = Date> {
        let date_at =
            |second| Some(self.0.to_datetime(Timestamp::from_second(second).ok()?).date());
        let changes = self.0.following(Timestamp::UNIX_EPOCH).map(|it| it.timestamp().as_second());
        changes.take_while(|second| *second < LAST_CHANGE).filter_map(move |second| {
            let next = date_at(second - 1)?.tomorrow().ok()?;
            (date_at(second)? > next).then_some(next)
        })
    }
}

/// One window. Consecutive windows have consecutive numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub number: u64,
    pub start: Micros,
    pub end: Micros,
}

impl Span {
    /// From the top: the start in ticks (26 bits), the length in ticks (17), the number (21).
    fn pack(self) -> u64 {
        (self.start / TICK) << 38 | ((self.end - self.start) / TICK) << 21 | self.number
    }

    #[inline(always)]
    fn unpack(word: u64) -> Self {
        let (start, length) = ((word >> 38) * TICK, (word >> 21 & 0x1_ffff) * TICK);
        Self { number: word & 0x1f_ffff, start, end: start + length }
    }
}

#[derive(Debug)]
struct Calendar {
    zone: Zone,
    /// For a window of one day, the dates that the zone skipped, as days since window 0. They get
    /// no window number, so no window is empty and a sliding window always finds the day before.
    skipped: Vec<u64>,
    /// For each billing day, the window last looked up, packed. It spares checks the date
    /// arithmetic.
    latest: [AtomicU64; 32],
}

/// The windows of one rate. Clones share a cache.
#[derive(Clone, Debug)]
pub(crate) struct Period {
    /// The rate's nominal window. A calendar's windows may be longer or shorter.
    pub length: Micros,
    calendar: Option<Arc<Calendar>>,
}

impl PartialEq for Period {
    fn eq(&self, other: &Self) -> bool {
        (self.length, self.zone()) == (other.length, other.zone())
    }
}

impl Eq for Period {}

impl Period {
    /// A time zone applies only to windows of whole days or a month, and never to a bucket.
    pub(crate) fn new(length: Micros, algorithm: Algorithm, zone: Option<&Zone>) -> Self {
        let has_midnights = length.is_multiple_of(DAY) && algorithm != Algorithm::TokenBucket;
        let zone = match zone {
            None if length == MONTH => Some(Zone(TimeZone::UTC)),
            Some(zone) if length == MONTH || (has_midnights && length.is_multiple_of(WEEK)) => {
                Some(if zone.is_utc() { Zone(TimeZone::UTC) } else { zone.clone() })
            }
            Some(zone) if has_midnights && !zone.is_utc() => Some(zone.clone()),
            _ => None,
        };
        let calendar = zone.map(|zone| {
            let mut skipped = Vec::new();
            if length == DAY {
                skipped.extend(zone.skipped_dates().map(|date| windows_before(date, length)));
            }
            Arc::new(Calendar { zone, skipped, latest: Default::default() })
        });
        Self { length, calendar }
    }

    /// The zone whose calendar places the windows, if one does.
    pub(crate) fn zone(&self) -> Option<&Zone> {
        self.calendar.as_ref().map(|calendar| &calendar.zone)
    }

    /// A number that identifies the period. Without a calendar it is the length.
    pub(crate) fn id(&self) -> u64 {
        let hash =
            |zone: &Zone| rapidhash::v3::rapidhash_v3(zone.name().as_bytes()) << 46 | 1 << 45;
        self.length | self.zone().map_or(0, hash)
    }

    /// The window that holds this Unix time. `billing_day` matters only to a month.
    #[inline(always)]
    pub(crate) fn span(&self, unix: Micros, billing_day: u8) -> Span {
        let Some(calendar) = &self.calendar else {
            let (number, start) = (unix / self.length, unix - unix % self.length);
            return Span { number, start, end: start + self.length };
        };
        let latest = Span::unpack(calendar.latest[usize::from(billing_day % 32)].load(Relaxed));
        if (latest.start..latest.end).contains(&unix) {
            return latest;
        }
        self.look_up(calendar, unix, billing_day % 32)
    }

    #[cold]
    fn look_up(&self, calendar: &Calendar, unix: Micros, billing_day: u8) -> Span {
        let unix = unix.min(LATEST);
        let moment = Timestamp::from_microsecond(unix as i64).unwrap_or_default();
        let date = calendar.zone.0.to_datetime(moment).date();
        let guess = match self.length {
            MONTH => date.year() as u64 * 12 + date.month() as u64 - 1,
            length => {
                let windows = windows_before(date, length);
                windows - calendar.skipped.partition_point(|day| *day < windows) as u64
            }
        };
        let start_of = |number| self.start_of(number, billing_day);
        // The billing day may be still to come, or clocks may have gone back across midnight.
        let later = [guess + 1, guess].into_iter().find(|number| start_of(*number) <= unix);
        let number = later.unwrap_or(guess.saturating_sub(1));
        let span = Span { number, start: start_of(number), end: start_of(number + 1) };
        if Span::unpack(span.pack()) == span {
            calendar.latest[usize::from(billing_day)].store(span.pack(), Relaxed);
        }
        span
    }

    /// The Unix time at which the window of this number starts, or 0 if that is before 1970.
    pub(crate) fn start_of(&self, number: u64, billing_day: u8) -> Micros {
        let Some(calendar) = &self.calendar else { return number.saturating_mul(self.length) };
        let date = || match self.length {
            MONTH => {
                let month = Date::new((number / 12) as i16, (number % 12) as i8 + 1, 1)?;
                month.with().day((billing_day as i8).clamp(1, month.days_in_month())).build()
            }
            length => {
                let past =
                    |windows: u64, day: &u64| windows.saturating_add((*day <= windows).into());
                let windows = calendar.skipped.iter().fold(number, past);
                let days = windows.saturating_mul(length / DAY) as i64;
                first_day(length).checked_add(jiff::Span::new().try_days(days)?)
            }
        };
        // A midnight that daylight time skips becomes the moment after the gap.
        let midnight = date().and_then(|date| calendar.zone.0.to_timestamp(date.into()));
        midnight.map_or(Micros::MAX / 2, |midnight| midnight.as_microsecond().max(0) as Micros)
    }
}

/// The day on which window 0 starts. It is early enough for every zone's Unix epoch.
fn first_day(length: Micros) -> Date {
    if length.is_multiple_of(WEEK) {
        MONDAY_BEFORE_EPOCH
    } else {
        EPOCH.saturating_sub(((length / DAY) as i64).days())
    }
}

/// How many windows of whole days fit between the first day and this date.
fn windows_before(date: Date, length: Micros) -> u64 {
    date.duration_since(first_day(length)).as_secs().max(0) as u64 * SECOND / length
}
