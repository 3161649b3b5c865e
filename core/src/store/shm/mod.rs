//! `shm://`: every process on the host maps the same tables, one file for each rate.
//!
//! A check is the same code as in `memory://`. All that is here runs when a limiter is built,
//! changed, asked for its statistics or closed.

mod attach;
mod folder;
mod header;
mod inspect;
mod mapped;
mod roster;
#[cfg(test)]
mod tests;
mod timebase;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

pub(crate) use inspect::Inspector;

use super::Store;
use crate::admin::Node;
use crate::engine::Engine;
use crate::process::{self, PerProcess};
use crate::settings::Settings;
use crate::{Algorithm, Error, Rate, Stats};
use attach::{Attached, Joining};
use folder::Folder;
use header::{Name, Subject};

struct SharedMemory {
    engine: Engine,
    tables: Vec<Attached>,
    folder: Folder,
    name: Name,
    /// Why `max_keys` could not be honoured.
    shortfall: Option<String>,
    entry: PerProcess<Mutex<Option<roster::Entry>>>,
    closed: AtomicBool,
}

pub(super) fn open(settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    crate::table::Table::require_lock_free_words()?;
    let folder = Folder::of(settings.url.as_deref().unwrap_or_default())?;
    folder.create()?;
    roster::sweep(&folder)?;
    let name = Name {
        text: settings.name.clone().unwrap_or_default(),
        dry_run: settings.dry_run,
        manual_clock: settings.clock.is_some(),
    };
    // All that can fail comes first, so that a failed build changes no rate for the others.
    let mut found = Vec::new();
    for &(rate, algorithm) in &settings.rates {
        let subject = Subject { name: name.clone(), algorithm, window: rate.window };
        let joining = Joining { folder: &folder, settings, subject, rate };
        found.push((joining.find_or_make()?, joining));
    }
    let entry = roster::Entry::new(&folder, &name)?;
    entry.publish(&settings.rates)?;
    let tables = found.into_iter().map(|((held, mapped), joining)| joining.start(held, mapped));
    let tables: Vec<_> = tables.collect::<Result<_, _>>()?;

    let store = SharedMemory {
        engine: Engine { lanes: tables.iter().map(|table| table.lane.clone()).collect() },
        shortfall: tables.iter().find_map(|table| shortfall(table, settings.max_keys)),
        tables,
        folder,
        name,
        entry: PerProcess::new(),
        closed: AtomicBool::new(false),
    };
    store.shortfall.as_deref().inspect(|shortfall| process::warn(shortfall));
    store.entry.get_or_init(|| Mutex::new(Some(entry)));
    let store: Arc<dyn Store> = Arc::new(store);
    process::close_at_exit(Arc::downgrade(&store));
    Ok(store)
}

fn shortfall(table: &Attached, wanted: usize) -> Option<String> {
    let (path, held) = (&table.held.path, table.mapped.header.max_keys);
    (held < wanted).then(|| {
        format!(
            "{path:?} is in use with max_keys {held}; it grows to {wanted} when a process starts \
             while no other is running"
        )
    })
}

impl SharedMemory {
    fn rates(&self) -> Vec<(Rate, Algorithm)> {
        self.engine.lanes.iter().map(|lane| (lane.rate(), lane.algorithm)).collect()
    }

    /// Puts this process on the roster with its current rates.
    fn enrol(&self) -> Result<(), Error> {
        let mut entry = process::lock(self.entry.get_or_init(Mutex::default));
        if entry.is_none() && !self.closed.load(Relaxed) {
            *entry = Some(roster::Entry::new(&self.folder, &self.name)?);
        }
        entry.as_ref().map_or(Ok(()), |entry| entry.publish(&self.rates()))
    }
}

impl Store for SharedMemory {
    fn engine(&self) -> &Engine {
        &self.engine
    }

    fn rates_changed(&self) {
        let _ = self.enrol();
        // Again, now that the roster shows them: until then another node could restore the old.
        for Attached { lane, mapped, .. } in &self.tables {
            lane.set_rate(lane.rate());
            mapped.announce(lane.rate());
        }
    }

    fn report(&self, stats: &mut Stats) {
        stats.last_error = self.shortfall.clone();
        if let Some(table) = self.tables.iter().find(|table| table.held.is_removed()) {
            stats.connected = false;
            stats.last_error = Some(format!(
                "{:?} was removed, so processes that start now count apart; restart this one",
                table.held.path
            ));
            return;
        }
        match self.enrol().and_then(|()| roster::nodes(&self.folder, &self.name)) {
            Ok(nodes) => {
                let rates = self.rates();
                let disagrees = |node: &&Node| node.rates != rates;
                stats.nodes = nodes.len().max(1) as u64;
                stats.disagreeing_nodes = nodes.iter().filter(disagrees).count() as u64;
                self.tables.iter().for_each(|table| table.mapped.restore_rate(&nodes));
            }
            Err(error) => stats.last_error = Some(error.to_string()),
        }
    }

    fn after_fork(&self) {
        // A child that has given up its user keeps the tables, and only goes unlisted.
        let _ = self.enrol();
    }

    fn close(&self, _started: Instant) -> Result<(), Error> {
        if !self.closed.swap(true, Relaxed) {
            drop(self.entry.get().and_then(|entry| process::lock(entry).take()));
            let nodes = roster::nodes(&self.folder, &self.name).unwrap_or_default();
            self.tables.iter().for_each(|table| table.mapped.restore_rate(&nodes));
        }
        Ok(())
    }
}
