//! A rate table in a file that processes share.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::rate_table::{RateTable, Spec, require_lock_free_words};
use super::side_table::SideTable;
use crate::base::clock::{COARSE_LAG, Clock, Micros};
use crate::base::fingerprint::Hasher;
use crate::limit::quota::Quota;
use crate::limit::state::{Merge, REFUSED, Usage};
use crate::table::map::Table;
use crate::table::memory::Memory;

/// Twice the most debt that a bucket can run up, and what the largest limit drains in the coarse
/// clock's lag. With a long window, a level has few bits to spare above that.
fn impossible_use(window: Micros) -> u64 {
    (1 << 36) + (COARSE_LAG << 32) / window
}

pub(super) fn table_in(
    file: Arc<File>,
    path: &Path,
    max_keys: Option<usize>,
) -> std::io::Result<Table> {
    require_lock_free_words().map_err(std::io::Error::other)?;
    let memory = Memory::shared(file, path)?;
    Ok(match max_keys {
        Some(max_keys) => Table::create(memory, max_keys)?,
        None => Table::open(memory)?,
    })
}

impl SideTable {
    /// As [`RateTable::in_file`]. One that was there must pass [`Self::audit`] before any other
    /// use.
    pub(crate) fn in_file(
        file: Arc<File>,
        path: &Path,
        seed: u64,
        clock: Clock,
        entries: Option<usize>,
    ) -> std::io::Result<Self> {
        Ok(Self::over(table_in(file, path, entries)?, seed, clock))
    }

    /// The inner error completes the sentence "The file ...".
    pub(crate) fn audit(&self, alone: bool) -> std::io::Result<Result<(), &'static str>> {
        if let Err(damage) = self.table.audit_extent() {
            return Ok(Err(damage));
        }
        self.table.map_whole()?;
        Ok(self.table.audit(alone, |_| true))
    }
}

impl RateTable {
    /// With `max_keys`, makes a table in a file that has none; without, maps the one that is there,
    /// which must pass [`Self::audit_extent`] before any other use. The first page is the caller's.
    pub(crate) fn in_file(
        file: Arc<File>,
        path: &Path,
        spec: Spec,
        max_keys: Option<usize>,
    ) -> std::io::Result<Self> {
        Ok(Self::over(table_in(file, path, max_keys)?, spec))
    }

    /// The error completes the sentence "The file ...".
    pub(crate) fn audit_extent(&self) -> Result<(), &'static str> {
        self.table.audit_extent()
    }

    pub(crate) fn map_whole(&self) -> std::io::Result<()> {
        Ok(self.table.map_whole()?)
    }

    /// Checks every key. With `alone`, nobody else may have the file, and what dead processes held
    /// is put back to use.
    pub(crate) fn audit(&self, alone: bool) -> Result<(), &'static str> {
        self.table.audit(alone, |entry| {
            // Manual clocks in two processes need not show the same time.
            let is_timed = self.is_bucket() && self.clock.manual().is_none();
            let rule = self.rule_of(entry, self.clock.now());
            rule.unsent(entry.state()) == 0
                && (!is_timed || rule.used(entry.state()) < impossible_use(self.window()))
        })
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.table.max_keys()
    }

    pub(crate) fn set_max_keys(&self, max_keys: usize) {
        self.table.set_max_keys(max_keys);
    }

    /// Leaves this process's quota in the file, for those who have none of their own.
    pub(crate) fn announce(&self) {
        self.table.extra().store(self.applied(None).quota.0, Release);
    }

    pub(crate) fn announced(&self) -> Quota {
        Quota(self.table.extra().load(Acquire))
    }

    /// Sets this process's quota, and moves no key.
    pub(crate) fn go_by(&self, quota: Quota) {
        self.replace_base(quota);
    }

    pub(crate) fn has_live_keys(&self) -> bool {
        self.table
            .entries()
            .any(|entry| self.rule_of(&entry, self.clock.now()).used(entry.state()) > 0)
    }

    /// The last rate of the key with this fingerprint if that was not the table's, and its use now.
    pub(crate) fn inspect(&self, fingerprint: u64) -> (Option<Quota>, Usage) {
        let own = self.table.find(fingerprint).and_then(|entry| self.own_of(&entry));
        let (rule, state) = self.view(fingerprint, own);
        (own, rule.sent_usage(state, self.clock.unix(self.clock.now())))
    }

    /// Forgets the use of the key with this fingerprint.
    pub(crate) fn forget(&self, fingerprint: u64) {
        if let Some(mut entry) = self.table.find(fingerprint) {
            entry.update(|_| (0, ()));
        }
    }

    /// A key's fingerprint in any table with this seed.
    pub(crate) fn fingerprint_by(seed: u64, key: &[u8]) -> u64 {
        Hasher::new(seed).fingerprint(key)
    }

    /// For a private table that is to hold a file's keys.
    pub(crate) fn hashing_as_files_do(mut self) -> Self {
        self.hasher = Hasher::new(self.seed);
        self
    }

    /// Puts in a key from a file of another format. False if there is no room.
    pub(crate) fn import(&self, fingerprint: u64, usage: Usage, is_refused: bool) -> bool {
        let now = self.clock.now();
        let state = self.rule(None, now).learn(0, usage, Merge::Replace, self.clock.unix(now));
        let contents =
            self.contents(state | if is_refused { REFUSED } else { 0 }, self.applied(None));
        self.table.insert(fingerprint, self, |_| contents).is_some() && self.evictions() == 0
    }
}
