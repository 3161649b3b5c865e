//! `shm://`: every process on the host maps the same tables, one file for each rate.
//!
//! A check is the same code as in `memory://`. All that is here runs when a limiter is built,
//! changed, asked for its statistics or closed.

mod attach;
pub(super) mod folder;
mod format1;
mod header;
mod inspect;
mod log;
mod mapped;
pub(crate) mod permits;
mod roster;
mod side;
#[cfg(test)]
mod tests;
mod timebase;

use std::sync::{Arc, Mutex};
use std::time::Instant;

pub(crate) use inspect::ShmInspector;

use super::inspect::Node;
use super::interface::Store;
use super::lifecycle::{Lifecycle, SharedStore};
use super::settings::Settings;
use super::stats::Stats;
use crate::base::clock::{Clock, Micros};
use crate::base::error::Error;
use crate::base::log::warn;
use crate::base::process::random;
use crate::base::thread::lock;
use crate::limit::options::Algorithm;
use crate::limit::rate::Rate;
use crate::local::controls::Controls;
use crate::local::rate_set::RateSet;
use crate::local::rate_table::Spec;
use crate::local::refusals::Refusals;
use crate::local::tally::Tally;
use attach::{LockedFile, TableOpener};
use folder::Folder;
use header::{LimiterName, TableId};
use roster::Registration;
use side::SideFile;

struct SharedMemory {
    rate_set: RateSet,
    files: Vec<LockedFile>,
    folder: Folder,
    name: LimiterName,
    /// Why `max_keys` could not be honoured.
    shortfall: Option<String>,
    lifecycle: Lifecycle<Self>,
}

pub(super) fn open(settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    let folder = Folder::of(settings.store_url())?;
    folder.create()?;
    roster::sweep(&folder)?;
    let name = LimiterName {
        text: settings.name.clone().unwrap_or_default(),
        dry_run: settings.dry_run,
        manual_clock: settings.clock.is_some(),
    };
    let (mut files, mut tables, mut first_seed) = (Vec::new(), Vec::new(), None);
    let seed = SideFile::Controls.seed(&folder, &name).map_or_else(random, Ok)?;
    for Spec { algorithm, period, quota, seed, .. } in settings.specs(Clock::new(None), seed)? {
        let id = TableId { name: name.clone(), algorithm, period };
        // With one seed, a check hashes its key once.
        let seed = first_seed.unwrap_or(seed);
        let (locked, mapped) =
            TableOpener { folder: &folder, settings, id, quota, seed }.find_or_make()?;
        first_seed.get_or_insert(mapped.header.seed);
        files.push(locked);
        tables.push(mapped.table);
    }
    let too_small =
        files.iter().zip(&tables).find(|(_, table)| table.max_keys() < settings.max_keys);
    let shortfall = too_small.map(|(file, table)| {
        format!(
            "{:?} is in use with max_keys {}; it grows to {} when a process starts while no other \
             is running",
            file.path,
            table.max_keys(),
            settings.max_keys
        )
    });
    if let Some(shortfall) = &shortfall {
        warn(shortfall);
    }
    let folder_lock = folder.lock(settings.timeout)?;
    if !SideFile::Controls.path(&folder, &name).exists() {
        side::remove_unused(&folder, &folder_lock)?;
    }
    let mut join = |side: SideFile| {
        let (seed, clock) = (first_seed.unwrap_or(seed), Clock::new(settings.clock.clone()));
        let (locked, table) = side.find_or_make(&folder, &name, seed, clock, &folder_lock)?;
        files.push(locked);
        Ok::<_, Error>(table)
    };
    let controls =
        Arc::new(Controls::shared(join(SideFile::Controls)?, &name.text, settings.rates.clone()));
    let tally = Tally::new(join(SideFile::Refusals)?, controls.clone(), settings.reveal_keys);
    let refusals = Refusals::new(Some(tally)).into();
    drop(folder_lock);
    let rate_set = RateSet { tables: tables.into(), controls, refusals };
    let store = Lifecycle::open(|lifecycle| SharedMemory {
        rate_set,
        files,
        folder,
        name,
        shortfall,
        lifecycle,
    })?;
    // Last, so that a failed build changes no rate that an operator sees.
    store.announce_rates();
    Ok(store)
}

impl SharedMemory {
    fn rates(&self) -> Vec<(Rate, Algorithm)> {
        self.rate_set.tables.iter().map(|table| (table.rate(), table.algorithm)).collect()
    }

    /// Writes this process's rates to the tables' files, where an operator reads them.
    fn announce_rates(&self) {
        for table in self.rate_set.tables.iter() {
            table.announce();
        }
    }

    /// Puts this process on the roster with its current rates, unless it has left.
    fn register_process(&self) -> Result<(), Error> {
        let Ok(entry) = self.lifecycle.member(self) else { return Ok(()) };
        let mut entry = lock(entry);
        // `close` takes the entry only after it has made `member` fail.
        if entry.is_none() && self.lifecycle.member(self).is_ok() {
            *entry = Some(Registration::new(&self.folder, &self.name)?);
        }
        entry.as_ref().map_or(Ok(()), |entry| entry.publish(&self.rates()))
    }
}

impl SharedStore for SharedMemory {
    type Member = Mutex<Option<Registration>>;

    fn lifecycle(&self) -> &Lifecycle<Self> {
        &self.lifecycle
    }

    fn join(&self, is_child: bool) -> Result<Self::Member, Error> {
        let registration = match Registration::new(&self.folder, &self.name) {
            // A child that has dropped its privileges cannot register. It still uses the tables.
            Err(_) if is_child => return Ok(Mutex::default()),
            registration => registration?,
        };
        // Tables can fill the file system, and a restart must still work. The node is then only
        // missing from the roster.
        if let Err(error) = registration.publish(&self.rates()) {
            warn(&error.to_string());
        }
        Ok(Mutex::new(Some(registration)))
    }

    fn leave(&self, entry: &Self::Member, _started: Micros) -> Result<(), Error> {
        drop(lock(entry).take());
        // With no node left, an operator sees the rates of the last to leave.
        if roster::nodes(&self.folder, &self.name).is_ok_and(|nodes| nodes.is_empty()) {
            self.announce_rates();
        }
        Ok(())
    }
}

impl Store for SharedMemory {
    fn rate_set(&self) -> &RateSet {
        &self.rate_set
    }

    fn rates_changed(&self) {
        let _ = self.register_process();
        self.announce_rates();
    }

    fn report(&self, stats: &mut Stats) {
        stats.last_error = self.shortfall.clone();
        if let Some(file) = self.files.iter().find(|file| file.is_removed()) {
            stats.connected = false;
            stats.last_error = Some(format!(
                "{:?} was removed, so processes that start now count apart; restart this one",
                file.path
            ));
            return;
        }
        match self.register_process().and_then(|()| roster::nodes(&self.folder, &self.name)) {
            Ok(nodes) => {
                let rates = self.rates();
                let disagrees = |node: &&Node| node.rates != rates;
                stats.nodes = nodes.len().max(1) as u64;
                stats.disagreeing_nodes = nodes.iter().filter(disagrees).count() as u64;
            }
            Err(error) => stats.last_error = Some(error.to_string()),
        }
    }

    fn after_fork(&self) {
        self.lifecycle.after_fork(self);
    }

    fn close(&self, started: Instant) -> Result<(), Error> {
        self.lifecycle.close(self, started)
    }
}
