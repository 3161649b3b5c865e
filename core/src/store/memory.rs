//! `memory://`: this process alone, with no server and no thread.

use std::sync::Arc;

use super::Store;
use crate::Error;
use crate::engine::Engine;
use crate::settings::Settings;

struct Memory(Engine);

impl Store for Memory {
    fn engine(&self) -> &Engine {
        &self.0
    }
}

pub(super) fn open(settings: &Settings) -> Result<Arc<dyn Store>, Error> {
    Ok(Arc::new(Memory(Engine::private(settings, None)?)))
}
