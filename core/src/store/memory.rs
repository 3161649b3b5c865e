//! `memory://`: this process alone, with no server and no thread.

use std::sync::Arc;

use super::interface::Store;
use crate::base::error::Error;
use crate::local::rate_set::RateSet;
use crate::store::settings::Settings;

pub(crate) struct MemoryStore(pub RateSet);

impl Store for MemoryStore {
    fn rate_set(&self) -> &RateSet {
        &self.0
    }
}

pub(super) fn open(settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    Ok(Arc::new(MemoryStore(settings.private_tables(None)?)))
}
