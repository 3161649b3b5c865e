//! A limiter's options.

use std::ffi::c_char;
use std::mem::offset_of;
use std::time::Duration;

use tidegate::pacer::PacerBuilder;
use tidegate::{Algorithm, Builder, InFlightBuilder, Mode, NodeScope, OnOutage};

use crate::arguments::{list, read_sized, text};
use crate::clock::tidegate_clock;
use crate::error::Failure;

/// How use is counted: one of TIDEGATE_ALGORITHM_*.
pub type tidegate_algorithm = u32;
/// A bucket for a window of up to a minute or with a burst, and otherwise a fixed window.
pub const TIDEGATE_ALGORITHM_DEFAULT: tidegate_algorithm = 0;
/// Use drains steadily, and up to the burst is admitted at once.
pub const TIDEGATE_ALGORITHM_TOKEN_BUCKET: tidegate_algorithm = 1;
/// The count starts again at each multiple of the window since the Unix epoch, or by the
/// calendar for a month or with a time zone.
pub const TIDEGATE_ALGORITHM_FIXED_WINDOW: tidegate_algorithm = 2;
/// A fixed window that also counts a shrinking part of the one before.
pub const TIDEGATE_ALGORITHM_SLIDING_WINDOW: tidegate_algorithm = 3;

/// What a check waits for: one of TIDEGATE_MODE_*.
pub type tidegate_mode = u32;
/// Eventual.
pub const TIDEGATE_MODE_DEFAULT: tidegate_mode = 0;
/// Never waits for the store. The fleet can overshoot a little.
pub const TIDEGATE_MODE_EVENTUAL: tidegate_mode = 1;
/// Spends credit granted in advance, and waits only when it has none. Never overshoots.
pub const TIDEGATE_MODE_LEASED: tidegate_mode = 2;
/// Asks the store on every check. Exact.
pub const TIDEGATE_MODE_STRICT: tidegate_mode = 3;

/// What checks do while the store is unreachable: one of TIDEGATE_ON_OUTAGE_*.
pub type tidegate_on_outage = u32;
/// Local in eventual mode, and deny in the others.
pub const TIDEGATE_ON_OUTAGE_DEFAULT: tidegate_on_outage = 0;
/// Go on from what this node knew.
pub const TIDEGATE_ON_OUTAGE_LOCAL: tidegate_on_outage = 1;
/// Allow this node's equal part of every limit.
pub const TIDEGATE_ON_OUTAGE_DIVIDE: tidegate_on_outage = 2;
/// Refuse.
pub const TIDEGATE_ON_OUTAGE_DENY: tidegate_on_outage = 3;

/// What counts as one node on Redis: one of TIDEGATE_NODE_*.
pub type tidegate_node_scope = u64;
/// What the environment variable TIDEGATE_NODE names, and otherwise the host.
pub const TIDEGATE_NODE_DEFAULT: tidegate_node_scope = 0;
/// All of a host's processes, which share one table and are exact among themselves.
pub const TIDEGATE_NODE_HOST: tidegate_node_scope = 1;
/// Each process, with a table of its own.
pub const TIDEGATE_NODE_PROCESS: tidegate_node_scope = 2;

/// A limiter's options. Start from TIDEGATE_OPTIONS_INIT; a field left at 0 or NULL has its
/// default. Later versions only add fields at the end.
#[repr(C)]
pub struct tidegate_options {
    /// sizeof(tidegate_options), which tells the library the fields that the caller knows.
    pub size: usize,
    /// Limiters share counts when their names match. Required with any store but memory://.
    pub name: *const c_char,
    /// The store's URL. The default is memory://, this process alone.
    pub store: *const c_char,
    /// A manual clock to run on, in place of the system's and the store's.
    pub clock: *const tidegate_clock,
    /// How often changed keys are sent to the store. The default is 100 ms.
    pub sync_interval_us: u64,
    /// The longest of any wait on the store. The default is 250 ms.
    pub timeout_us: u64,
    /// How many live keys are kept before some are forgotten. The default is 1,000,000.
    pub max_keys: u64,
    pub algorithm: tidegate_algorithm,
    pub mode: tidegate_mode,
    pub on_outage: tidegate_on_outage,
    /// If not 0, admits everything and reports what it would have refused.
    pub dry_run: u32,
    /// An IANA name such as "Europe/Berlin". A window of days, weeks or a month then starts at
    /// midnight there, and a week on Monday. Without it a month is in UTC.
    pub time_zone: *const c_char,
    /// If not 0, a key that is refused for being over its limit is blocked for this long.
    pub ban_us: u64,
    /// If not 0, the store holds the text of the most refused keys, for tidegate_admin_top.
    pub reveal_keys: u64,
    /// In place of ban_us, the lengths of a key's first ban, its second and so on, up to 32. The last
    /// repeats, and they start again a day after a ban has ended.
    pub bans_us: *const u64,
    pub ban_count: usize,
    pub node: tidegate_node_scope,
}

const FIRST_SIZE: usize = offset_of!(tidegate_options, dry_run) + size_of::<u32>();
// A later field placed in padding would be read from an older caller's unset bytes.
const _: () = assert!(size_of::<tidegate_options>() == FIRST_SIZE + 6 * size_of::<u64>());

/// The values of one option, each with its number in the header.
pub(crate) struct Choices<T>(&'static str, [(u32, T); 3]);

pub(crate) const ALGORITHMS: Choices<Algorithm> = Choices(
    "algorithm",
    [
        (TIDEGATE_ALGORITHM_TOKEN_BUCKET, Algorithm::TokenBucket),
        (TIDEGATE_ALGORITHM_FIXED_WINDOW, Algorithm::FixedWindow),
        (TIDEGATE_ALGORITHM_SLIDING_WINDOW, Algorithm::SlidingWindow),
    ],
);

pub(crate) const MODES: Choices<Mode> = Choices(
    "mode",
    [
        (TIDEGATE_MODE_EVENTUAL, Mode::Eventual),
        (TIDEGATE_MODE_LEASED, Mode::Leased),
        (TIDEGATE_MODE_STRICT, Mode::Strict),
    ],
);

pub(crate) const OUTAGE_POLICIES: Choices<OnOutage> = Choices(
    "on_outage",
    [
        (TIDEGATE_ON_OUTAGE_LOCAL, OnOutage::Local),
        (TIDEGATE_ON_OUTAGE_DIVIDE, OnOutage::Divide),
        (TIDEGATE_ON_OUTAGE_DENY, OnOutage::Deny),
    ],
);

impl<T: Copy + PartialEq> Choices<T> {
    fn value(&self, number: u32) -> Result<T, Failure> {
        let Self(option, choices) = self;
        let found = choices.iter().find(|(known, _)| *known == number);
        found.map(|(_, value)| *value).ok_or_else(|| {
            let prefix = option.to_uppercase();
            Failure::invalid(format!("unknown {option} {number}; use a TIDEGATE_{prefix}_*"))
        })
    }

    pub(crate) fn number(&self, value: T) -> u32 {
        self.1.iter().find(|(_, known)| *known == value).map_or(0, |(number, _)| *number)
    }
}

/// # Safety
/// `options` is null or as the header describes it.
pub(crate) unsafe fn apply(
    mut builder: Builder,
    options: *const tidegate_options,
) -> Result<Builder, Failure> {
    // SAFETY: the struct is all integers and pointers, and the caller vouches for the pointers.
    let (name, store, time_zone, clock, options) = unsafe {
        let options = read_sized("options", options, FIRST_SIZE)?;
        let (name, store) = (text("name", options.name)?, text("store", options.store)?);
        (name, store, text("time_zone", options.time_zone)?, options.clock.as_ref(), options)
    };
    if let Some(name) = name {
        builder = builder.name(name);
    }
    if let Some(store) = store {
        builder = builder.store(store);
    }
    if let Some(time_zone) = time_zone {
        builder = builder.time_zone(time_zone);
    }
    if let Some(clock) = clock {
        builder = builder.clock(&clock.0);
    }
    if options.sync_interval_us != 0 {
        builder = builder.sync_interval(Duration::from_micros(options.sync_interval_us));
    }
    if options.timeout_us != 0 {
        builder = builder.timeout(Duration::from_micros(options.timeout_us));
    }
    if options.max_keys != 0 {
        builder = builder.max_keys(options.max_keys.try_into().unwrap_or(usize::MAX));
    }
    if options.algorithm != TIDEGATE_ALGORITHM_DEFAULT {
        builder = builder.algorithm(ALGORITHMS.value(options.algorithm)?);
    }
    if options.mode != TIDEGATE_MODE_DEFAULT {
        builder = builder.mode(MODES.value(options.mode)?);
    }
    if options.on_outage != TIDEGATE_ON_OUTAGE_DEFAULT {
        builder = builder.on_outage(OUTAGE_POLICIES.value(options.on_outage)?);
    }
    builder = match options.node {
        TIDEGATE_NODE_DEFAULT => builder,
        TIDEGATE_NODE_HOST => builder.node(NodeScope::Host),
        TIDEGATE_NODE_PROCESS => builder.node(NodeScope::Process),
        other => Err(Failure::invalid(format!("unknown node {other}; use a TIDEGATE_NODE_*")))?,
    };
    if options.ban_us != 0 {
        builder = builder.ban(Duration::from_micros(options.ban_us));
    }
    if options.ban_count != 0 {
        if options.ban_us != 0 {
            return Err(Failure::invalid("give ban_us or bans_us, not both"));
        }
        // SAFETY: the caller passes so many lengths.
        let lengths = unsafe { list("bans_us", options.bans_us, options.ban_count) }?;
        builder = builder.bans(lengths.iter().copied().map(Duration::from_micros));
    }
    Ok(builder.dry_run(options.dry_run != 0).reveal_keys(options.reveal_keys != 0))
}

/// The name, the store and the rest of the options, for an owner that takes none of a limiter's own.
///
/// # Safety
/// As for [`apply`], and the strings outlive `'a`.
unsafe fn read_common<'a>(
    owner: &str,
    options: *const tidegate_options,
) -> Result<(Option<&'a str>, Option<&'a str>, tidegate_options), Failure> {
    // SAFETY: as in `apply`.
    let (name, store, options) = unsafe {
        let options = read_sized("options", options, FIRST_SIZE)?;
        (text("name", options.name)?, text("store", options.store)?, options)
    };
    let others = [
        ("clock", !options.clock.is_null()),
        ("sync_interval_us", options.sync_interval_us != 0),
        ("algorithm", options.algorithm != 0),
        ("mode", options.mode != 0),
        ("dry_run", options.dry_run != 0),
        ("time_zone", !options.time_zone.is_null()),
        ("ban_us", options.ban_us != 0),
        ("bans_us", options.ban_count != 0),
        ("reveal_keys", options.reveal_keys != 0),
        ("node", options.node != 0),
    ];
    if let Some((option, _)) = others.iter().find(|(_, is_set)| *is_set) {
        return Err(Failure::invalid(format!("{owner} has no option {option}")));
    }
    Ok((name, store, options))
}

/// # Safety
/// As for [`apply`].
pub(crate) unsafe fn apply_to_in_flight(
    mut builder: InFlightBuilder,
    options: *const tidegate_options,
) -> Result<InFlightBuilder, Failure> {
    // SAFETY: by the caller's promise.
    let (name, store, options) = unsafe { read_common("an in-flight limit", options) }?;
    if let Some(name) = name {
        builder = builder.name(name);
    }
    if let Some(store) = store {
        builder = builder.store(store);
    }
    if let micros @ 1.. = options.timeout_us {
        builder = builder.timeout(Duration::from_micros(micros));
    }
    if let most @ 1.. = options.max_keys {
        builder = builder.max_keys(most.try_into().unwrap_or(usize::MAX));
    }
    Ok(match options.on_outage {
        TIDEGATE_ON_OUTAGE_DEFAULT => builder,
        policy => builder.on_outage(OUTAGE_POLICIES.value(policy)?),
    })
}

/// # Safety
/// As for [`apply`].
pub(crate) unsafe fn apply_to_pacer(
    mut builder: PacerBuilder,
    options: *const tidegate_options,
) -> Result<PacerBuilder, Failure> {
    // SAFETY: by the caller's promise.
    let (name, store, options) = unsafe { read_common("a pacer", options) }?;
    if options.max_keys != 0 {
        return Err(Failure::invalid("a pacer has no option max_keys"));
    }
    if let Some(name) = name {
        builder = builder.name(name);
    }
    if let Some(store) = store {
        builder = builder.store(store);
    }
    if let micros @ 1.. = options.timeout_us {
        builder = builder.timeout(Duration::from_micros(micros));
    }
    Ok(match options.on_outage {
        TIDEGATE_ON_OUTAGE_DEFAULT => builder,
        policy => builder.on_outage(OUTAGE_POLICIES.value(policy)?),
    })
}
