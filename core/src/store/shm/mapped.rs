//! One table's file in memory: making it, and deciding whether one that exists can be trusted.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering::{Acquire, Release};

use memmap2::MmapOptions;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::folder::failed;
use super::header::{Header, Subject, hash_mark, layout_mark};
use super::timebase::Timebase;
use crate::Error;
use crate::admin::Node;
use crate::algorithm::{Bucket, Drain, Rule, Window};
use crate::clock::Clock;
use crate::options::Algorithm;
use crate::primitives::AtomicU64;
use crate::rate::Rate;
use crate::table::{Layout, Memory, Table, Zeroed};

const ANNOUNCED_OFFSET: usize = 2048;
pub(super) const TABLE_OFFSET: usize = 4096;

/// Far past the most debt that a key can run up.
const IMPOSSIBLE_USE: u64 = 1 << 40;

pub(super) enum Unfit {
    /// The contents are of no use. It completes the sentence "The file ...".
    Contents(String),
    /// The contents may be sound.
    System(Error),
}

impl From<&str> for Unfit {
    fn from(why: &str) -> Self {
        Self::Contents(why.into())
    }
}

pub(super) struct Mapped {
    pub header: Header,
    pub table: Table,
    /// Aligned to the table's origin.
    pub clock: Clock,
    memory: Memory,
    /// The limit and capacity that a process set last, for those who have no rate of their own.
    announced: Zeroed<AtomicU64>,
}

impl Mapped {
    /// Makes an empty file an empty table.
    pub(super) fn create(
        file: &File,
        path: &Path,
        subject: Subject,
        max_keys: usize,
        seed: u64,
        clock: Clock,
    ) -> Result<Self, Error> {
        let (layout, timebase) = (layout_mark(&Layout::new(max_keys)), Timebase::of(&clock));
        let header = Header { subject, max_keys, seed, layout, hash: 0, timebase };
        let mut mapped = Self::map(file, path, header, clock)?;
        mapped.header.hash = hash_mark(&mapped.table);
        mapped.header.write(file).map_err(|cause| failed("write", path, cause))?;
        Ok(mapped)
    }

    /// Checks all but the table's own words, which are for [`Self::audit`].
    pub(super) fn open(file: &File, path: &Path, clock: Clock, alone: bool) -> Result<Self, Unfit> {
        let header = Header::read(file).map_err(Unfit::Contents)?;
        let (layout, here) = (Layout::new(header.max_keys), Timebase::of(&clock));
        let found =
            file.metadata().map_err(|cause| Unfit::System(failed("examine", path, cause)))?;
        if path.file_name() != Some(header.subject.file_name().as_ref()) {
            return Err("holds the counts of another limiter".into());
        }
        if header.layout != layout_mark(&layout) {
            return Err("was laid out by a different build".into());
        }
        if found.len() < file_bytes(&layout) as u64 {
            return Err("is cut short".into());
        }
        if !header.subject.name.manual_clock {
            header.timebase.conflict(&here, !alone).map_or(Ok(()), Err)?;
        } else if alone || header.timebase.origin != here.origin {
            return Err("was made on another manual clock".into());
        }
        let mapped = Self::map(file, path, header, clock).map_err(Unfit::System)?;
        if mapped.header.hash != hash_mark(&mapped.table) {
            return Err("was made by a build that hashes keys differently".into());
        }
        Ok(mapped)
    }

    fn map(file: &File, path: &Path, header: Header, clock: Clock) -> Result<Self, Error> {
        let layout = Layout::new(header.max_keys);
        let bytes = file_bytes(&layout);
        reserve(file, bytes as u64).map_err(|cause| {
            Error::Store(format!(
                "cannot reserve {:.1} MB for a table of {} keys in {:?}: {}; lower max_keys, or \
                 give shm:// a tmpfs with more space (in Docker, --shm-size)",
                bytes as f64 / 1e6,
                header.max_keys,
                path.parent().unwrap_or(path),
                std::io::Error::from(cause),
            ))
        })?;
        let mapping = MmapOptions::new().len(bytes).map_raw(file);
        let memory = Memory::from(mapping.map_err(|cause| failed("map", path, cause))?);
        clock.align(0, header.timebase.origin);
        Ok(Self {
            table: Table::over(&memory, TABLE_OFFSET, layout, header.seed),
            announced: memory.array(ANNOUNCED_OFFSET, 1),
            header,
            clock,
            memory,
        })
    }

    /// Another handle to the same table.
    pub(super) fn share_table(&self) -> Table {
        Table::over(&self.memory, TABLE_OFFSET, Layout::new(self.header.max_keys), self.header.seed)
    }

    pub(super) fn audit(&self, alone: bool) -> Result<(), Unfit> {
        let sound = if self.has_possible_drain() {
            self.table.audit(alone, |state| {
                let rule = self.rule(self.announced());
                rule.unsent(state) == 0 && rule.used(state) < IMPOSSIBLE_USE
            })
        } else {
            Err("its rate of refill is impossible")
        };
        sound.map_err(|why| Unfit::Contents(format!("is damaged: {why}")))
    }

    fn has_possible_drain(&self) -> bool {
        // The drain is set before a limit is announced, so it is read after.
        match (self.announced().limit, self.drain()) {
            (limit, Drain(0)) => limit == 0,
            // Manual clocks in two processes need not show the same time.
            _ if self.header.subject.name.manual_clock => true,
            (_, drain) => drain.is_possible(self.clock.now()),
        }
    }

    pub(super) fn drain(&self) -> Drain {
        Drain(self.table.shared_word().load())
    }

    pub(super) fn announce(&self, rate: Rate) {
        self.announced[0].store(u64::from(rate.capacity()) << 32 | rate.limit(), Release);
    }

    pub(super) fn announced(&self) -> Rate {
        let word = self.announced[0].load(Acquire);
        Rate::with_capacity(word as u32, self.header.subject.window, (word >> 32) as u32)
    }

    /// A table has one rate, the last that was set. If no live node has that rate any more, it
    /// goes back to that of one who is still here.
    pub(super) fn restore_rate(&self, nodes: &[Node]) {
        let Subject { window, algorithm, .. } = self.header.subject;
        let rates = nodes.iter().flat_map(|node| &node.rates);
        let mut rates = rates.filter(|(rate, by)| (rate.window, *by) == (window, algorithm));
        let (announced, drain) = (self.announced(), self.drain());
        if let Some(&(heir, _)) = rates.clone().next()
            && !rates.any(|(rate, _)| *rate == announced && rate.limit == drain.limit())
        {
            let restored = drain.bend(self.clock.now(), heir.limit);
            if self.table.shared_word().compare_exchange(drain.0, restored.0).is_ok() {
                self.announce(heir);
            }
        }
    }

    /// The rate at this moment. Unlike making a lane, it changes nothing for other processes.
    pub(super) fn rule(&self, rate: Rate) -> Rule {
        let (drain, now) = (self.drain(), self.clock.now());
        match self.header.subject.algorithm {
            Algorithm::TokenBucket => {
                Rule::Bucket(Bucket::new(drain, rate.capacity(), rate.window, now, false))
            }
            algorithm => {
                let (sliding, unix) = (algorithm == Algorithm::SlidingWindow, self.clock.unix(now));
                Rule::Window(Window::new(rate.limit, rate.window, sliding, unix, false))
            }
        }
    }

    /// The fingerprints and states of the keys that have something in use.
    pub(super) fn live_keys(&self) -> impl Iterator<Item = (u64, u128)> {
        self.table.keys().filter(|(_, state)| self.rule(self.announced()).used(*state) > 0)
    }
}

fn file_bytes(layout: &Layout) -> usize {
    TABLE_OFFSET + layout.bytes()
}

fn free_space(beside: &File) -> Result<u64, Errno> {
    let space = rustix::fs::fstatvfs(beside)?;
    // A file system with no limit reports no blocks.
    Ok(if space.f_blocks == 0 { u64::MAX } else { space.f_bavail.saturating_mul(space.f_frsize) })
}

/// Whether a table of this size has room only once that file is gone.
pub(super) fn fits_only_instead_of(file: &File, max_keys: usize) -> bool {
    let (Ok(free), Ok(found)) = (free_space(file), file.metadata()) else { return false };
    let bytes = file_bytes(&Layout::new(max_keys)) as u64;
    free < bytes && bytes <= free + found.len()
}

/// Gives every page its space now, since a write to a page that has none is a SIGBUS.
fn reserve(file: &File, bytes: u64) -> Result<(), Errno> {
    let held = file.metadata().map_or(0, |found| found.blocks() * 512);
    if held >= bytes && file.metadata().is_ok_and(|found| found.len() >= bytes) {
        return Ok(());
    }
    // Going over this limit is a fatal signal, and finding the space short would first fill it.
    if getrlimit(Resource::Fsize).current.is_some_and(|most| bytes > most) {
        return Err(Errno::FBIG);
    }
    if free_space(file)?.saturating_add(held) < bytes {
        return Err(Errno::NOSPC);
    }
    rustix::io::retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes))
}
