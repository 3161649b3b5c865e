//! What a node and the store say to each other.

use std::ops::Range;
use std::sync::Arc;

use crate::base::clock::{Micros, SECOND};
use crate::base::digest::Digest;
use crate::limit::control::{Control, Order};
use crate::limit::options::Algorithm;
use crate::limit::period::{Period, Span};
use crate::limit::quota::Quota;
use crate::limit::rate::{DAY, MONTH, Rate};
use crate::limit::state::Usage;
pub(crate) use crate::local::journal::Label;
use crate::local::rate_table::RateTable;
use crate::local::tally::Count;

/// How long the store remembers a node's last sequence number.
pub(crate) const SEQUENCE_MEMORY: Micros = 600 * SECOND;

/// How long the store remembers that a series was fenced. The series' sender may have been stopped
/// just as it was about to write a batch, and will write it whenever it resumes.
pub(crate) const FENCE_MEMORY: Micros = 30 * DAY;

/// A smaller change of the store's clock is drift, and not a step. `clock.lua` has the same figure.
pub(crate) const LEAST_STEP: Micros = SECOND / 5;

/// A read of notices waits this long for one. Its end is the only sign that the connection works.
pub(crate) const LONGEST_READ: Micros = SECOND;
pub(crate) const POSTS_PER_READ: usize = 64;
pub(crate) const NOTICE_BYTES: usize = 57;

/// The fleet's bulk work takes one part in so many of the store's time.
pub(crate) const BULK_PARTS: u64 = 5;

/// A limiter, within its node.
pub(crate) type MemberId = u32;

/// One table of a limiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LedgerId {
    pub member: MemberId,
    pub table: u8,
}

/// The counters of one limiter's rate, on every node.
pub(crate) type CounterId = u64;

/// A limiter's rate, with all else that says how the store treats its counters.
///
/// Wherever it appears, `own` is a key's quota from `with_rate`, and `None` means this rate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CounterSpec {
    pub rate: Rate,
    pub algorithm: Algorithm,
    pub period: Period,
}

impl CounterSpec {
    pub(crate) fn of(table: &RateTable) -> Self {
        Self { rate: table.rate(), algorithm: table.algorithm, period: table.period.clone() }
    }

    /// `name` is the limiter's.
    pub(crate) fn counter(&self, name: &str) -> CounterId {
        let parts = [name.as_bytes(), &[self.algorithm as u8], &self.period.id().to_le_bytes()];
        rapidhash::v3::rapidhash_v3(&parts.concat())
    }

    pub(crate) fn is_month(&self) -> bool {
        self.rate.window == MONTH
    }

    pub(crate) fn rate_under(&self, own: Option<Quota>) -> Rate {
        own.map_or(self.rate, |quota| quota.rate(self.rate.window, self.algorithm))
    }

    /// The window that holds this Unix time. A bucket has one, which never ends.
    pub(crate) fn span(&self, own: Option<Quota>, at: Micros) -> Span {
        match self.algorithm {
            Algorithm::TokenBucket => Span { number: 0, start: 0, end: 1 << 62 },
            _ => self.period.span(at, self.rate_under(own).billing_day),
        }
    }

    /// How long a counter outlives its use. A calendar's next window can be longer than its last.
    pub(crate) fn slack(&self, least: Micros) -> Micros {
        self.rate.window.max(least) + self.period.zone().map_or(0, |_| DAY)
    }
}

/// A change to one counter. Each is answered with the counter's usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Read,
    /// A read for a check that was refused, which still puts the counter under the entry's rate.
    Switch,
    /// Cost admitted within `age` of the entry's time. A bucket lets it drain over as much of
    /// that time as it was idle, but to no less than `undrained`, the node's own view of it.
    Add {
        cost: u64,
        age: Micros,
        undrained: Usage,
    },
    /// Cost that waited, or that an outage held up. A bucket takes only what is left of `undrained`
    /// by its own time, and at most one burst of debt.
    AddLate {
        cost: u64,
        undrained: Usage,
    },
    /// If the counter has less than the refund, the rest is kept for a few seconds as *unpaid*.
    Refund(u64),
    /// A refund of what is unpaid, up to this much: the cost that this node held when it was made.
    Offset(u64),
    /// Takes back a charge that left a bucket at `level`, as far as that has not drained. Taking
    /// more would erase what others were charged since.
    Undo {
        cost: u64,
        level: Usage,
    },
    Reset,
    /// Raises the counter to at least this, after the store lost it, unless it was reset since.
    Restore(Usage),
}

impl Change {
    /// Whether applying it twice would differ from applying it once.
    pub(crate) fn changes_count(&self) -> bool {
        !matches!(self, Self::Read | Self::Switch)
    }

    /// The admitted cost that this carries.
    pub(crate) fn cost(&self) -> u64 {
        match self {
            Self::Add { cost, .. } | Self::AddLate { cost, .. } => *cost,
            _ => 0,
        }
    }
}

/// One change to one key's counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchEntry {
    pub digest: Digest,
    /// A Unix time: the moment for a bucket, and any time in the window for the others.
    pub at: Micros,
    pub own: Option<Quota>,
    pub change: Change,
}

impl BatchEntry {
    /// With `is_late_bucket`, turns an `Add` into an `AddLate`.
    pub(super) fn late(self, is_late_bucket: bool) -> Self {
        match self.change {
            Change::Add { cost, undrained, .. } if is_late_bucket => {
                Self { change: Change::AddLate { cost, undrained }, ..self }
            }
            _ => self,
        }
    }
}

/// The store applies a sequence number once, and answers a repeat as if every change were a read.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    /// No other node has its series, which has a sequence of its own for each shard.
    pub label: Label,
    /// Whether its times are on the store's clock.
    pub follows_store: bool,
    pub sections: Vec<Section>,
}

/// A batch's changes to one limiter's rate.
#[derive(Clone, Debug)]
pub(crate) struct Section {
    pub name: Arc<str>,
    pub spec: CounterSpec,
    /// The Unix time of sending, from which expiries count.
    pub now: Micros,
    /// See [`Clock::stepped_back`](crate::base::clock::Clock::stepped_back).
    pub stepped_back: Micros,
    pub entries: Vec<BatchEntry>,
}

/// The store's answer to one [`BatchEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    pub usage: Usage,
    /// The counter's running sum of admitted cost, which a bucket's drain does not lower.
    pub total: u64,
    /// Whether the change took the key past a mark, so that every node should hear of it.
    pub is_news: bool,
    /// Whether it was a refund, and part of that is unpaid.
    pub is_short: bool,
}

/// A limiter as a node announces it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct RateListing {
    pub name: Arc<str>,
    pub spec: Vec<CounterSpec>,
}

impl RateListing {
    /// How long the listing outlives its nodes: as long as any of its counters can matter.
    pub(crate) fn retention(&self) -> Micros {
        let drained = |CounterSpec { rate, .. }: &CounterSpec| {
            rate.window.saturating_mul(rate.burst().div_ceil(rate.limit().max(1)).max(1))
        };
        2 * self.spec.iter().map(drained).max().unwrap_or(0).clamp(30 * SECOND, 1 << 47)
    }
}

/// A node's heartbeat. The store ignores one that a later heartbeat has overtaken.
#[derive(Clone, Debug)]
pub(crate) struct Beat {
    pub number: u64,
    /// On the store's clock.
    pub now: Micros,
    pub lifetime: Micros,
    /// The longest retention among the node's listings.
    pub retention: Micros,
    pub leaving: bool,
    /// Nodes that are known to have died or stopped.
    pub dead_nodes: Vec<u64>,
    /// Changes to the node's registrations, by index. `None` removes one.
    pub registrations: Vec<(usize, Option<RateListing>)>,
    /// The limiters whose nodes to count.
    pub counts: Vec<RateListing>,
}

/// The nodes that have a limiter's name, and those of them that have its rates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeCount {
    pub nodes: u32,
    pub agreeing: u32,
}

/// The store's answer to a heartbeat.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MembershipReport {
    /// Changes whenever the store adds this node to its list of live nodes.
    pub since: u64,
    /// The version of the node counts, before this node's own changes and after them.
    pub versions: [u64; 2],
    /// All the nodes on the store.
    pub nodes: u32,
    pub last_post: PostId,
    pub node_counts: Vec<NodeCount>,
}

/// What a notice says. When two notices are merged, the later in this list wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum News {
    /// The key has used at least this much.
    Raised,
    /// Cost or credit was given back.
    Lowered,
    Reset,
    /// A node has joined, and the usage's count is how many there now are. It names no key.
    Joined,
    /// The controls of the limiter with this [`name_id`] have changed. It names no key or counter.
    Controls,
    /// The key's counter had less than a refund, so nodes that hold its cost must offset that.
    Unpaid,
}

pub(crate) fn name_id(name: &str) -> CounterId {
    rapidhash::v3::rapidhash_v3(name.as_bytes())
}

/// News of one key or limiter, which a node posts for the whole fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Notice {
    pub news: News,
    pub counter: CounterId,
    pub digest: Digest,
    pub usage: Usage,
    pub own: Option<Quota>,
}

/// A post's place in the stream. Ids grow, but a stream that is made afresh starts from the store's
/// clock, which may be behind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PostId {
    pub millisecond: u64,
    pub number: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Post {
    pub id: PostId,
    /// The post before it, which tells a reader whether it has missed any.
    pub follows: PostId,
    /// Empty if the reader sent the post itself.
    pub notices: Vec<Notice>,
}

/// The pages of records that are left to read under some tags: first each tag's page of used-up
/// keys, and then each one's page of the other keys near their limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Pages {
    pub tags: Range<usize>,
    /// How many have been read whole, and the store's cursor in the next.
    pub read: usize,
    pub cursor: u64,
}

impl Pages {
    pub(crate) fn of(tags: Range<usize>) -> Self {
        Self { tags, read: 0, cursor: 0 }
    }

    /// Each as its tag, and whether it is the page of used-up keys.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (usize, bool)> {
        let of_kind = |is_used_up| self.tags.clone().map(move |tag| (tag, is_used_up));
        of_kind(true).chain(of_kind(false)).skip(self.read)
    }

    /// How many records a call may stop after. On a Cluster many first calls are out at once.
    pub(crate) fn records_per_call(&self) -> usize {
        if self.tags.len() == 1 && !self.has_begun() { 64 } else { 512 }
    }

    pub(super) fn has_begun(&self) -> bool {
        self.read > 0 || self.cursor != 0
    }

    pub(super) fn has_read_used_up_keys(&self) -> bool {
        self.read >= self.tags.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.read >= 2 * self.tags.len()
    }
}

/// How far a limiter's numbered records of controls have been read. The era is zero while the store
/// has none, and differs after it has lost them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    pub era: u64,
    pub number: u64,
}

/// Orders for one limiter's controls, and a read of what has changed. Times are Unix times.
#[derive(Clone, Debug)]
pub(crate) struct ControlCall {
    pub name: Arc<str>,
    pub now: Micros,
    pub orders: Vec<Order>,
    /// `None` reads nothing.
    pub after: Option<Cursor>,
    /// A tally's id, and the counts that replace its last report of the same minutes.
    pub tallied: Option<(u64, Vec<Count>)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ControlReport {
    /// For each order, the control that now stands or why it was not stored.
    pub outcomes: Vec<Result<Control, String>>,
    /// The records after the cursor, each as it now stands, or how it is damaged.
    pub changes: Vec<Result<Control, String>>,
    pub cursor: Cursor,
    pub has_more: bool,
}

impl ControlCall {
    /// What the store posts if the call changes anything.
    pub(crate) fn notice(&self) -> Notice {
        let (counter, usage) = (name_id(&self.name), Usage::default());
        Notice { news: News::Controls, counter, digest: Digest(0), usage, own: None }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Call {
    /// Reads the clock of the server that holds this tag.
    Time {
        tag: usize,
    },
    Beat(Beat),
    Batch(Batch),
    /// Ends the series of this batch, which another process sent.
    Fence(Label),
    /// Appends to the stream, for every node to hear.
    Post(Vec<Notice>),
    Read {
        after: PostId,
    },
    /// Reads some of the records of the keys near their limit.
    Records {
        name: Arc<str>,
        spec: CounterSpec,
        pages: Pages,
    },
    /// Books the store's time that bulk work has used.
    Turn {
        used: Micros,
    },
    Controls(ControlCall),
}

#[derive(Clone, Debug)]
pub(crate) enum Reply {
    Time(Micros),
    Beat(MembershipReport),
    /// `epoch` changes when the shard has lost its data. An entry fails alone, with its cause.
    Batch {
        epoch: u64,
        reports: Vec<Result<Report, String>>,
    },
    /// A series has been ended, and this is the last number that was applied. It is the answer to a
    /// fence, and to a later batch of that series.
    Fenced(u64),
    Posted,
    Posts(Vec<Post>),
    Records {
        notices: Vec<Notice>,
        rest: Pages,
    },
    /// The time until the node's next turn.
    Turn(Micros),
    Controls(ControlReport),
}

/// Which part of the node made a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Time,
    Beat,
    Post,
    Read,
    Records,
    Turn,
    Controls,
    Batch { syncer: u32, shard: usize, lane: usize },
}

/// Identifies a call. The driver passes it back with the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallId {
    pub(super) purpose: Purpose,
    pub(super) attempt: u64,
}
