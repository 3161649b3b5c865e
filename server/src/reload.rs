//! Loading the rules, and following them as they change, on a thread of their own.
//!
//! Files are looked at on a timer. That sees an edit, a rename and a swapped link at any depth of
//! the path, on any file system.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use crate::config::{Config, Files, Version};
use crate::log::log;
use crate::service::Service;
use crate::{Result, xds};

const INTERVAL: Duration = Duration::from_millis(250);

/// As much as the main thread has for `--check`.
const STACK: usize = 8 << 20;

#[derive(Clone)]
pub enum Source {
    Files(PathBuf),
    Xds(Box<xds::Client>),
}

/// Files are loaded before it returns. Rules by xDS come when they come.
pub fn start(service: Arc<Service>, source: Source) -> Result {
    let (started, outcome) = mpsc::channel();
    // The first load is on this thread too, so that later ones reuse the memory that it frees.
    let follow = move || match source {
        Source::Files(path) => {
            let first = Files::read(&path).and_then(|(files, version)| {
                service.load(Config::parse(files, &service.rules.load().loading))?;
                Ok(version)
            });
            let _ = started.send(first.as_ref().map(drop).map_err(String::clone));
            if let Ok(version) = first {
                follow_files(&service, &path, version);
            }
        }
        Source::Xds(client) => {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => {
                    let _ = started.send(Ok(()));
                    runtime.block_on(client.follow(&service));
                }
                Err(error) => _ = started.send(Err(error.to_string())),
            }
        }
    };
    let thread = thread::Builder::new().name("rules".into()).stack_size(STACK).spawn(follow);
    thread.map_err(|error| format!("cannot start a thread: {error}"))?;
    outcome.recv().map_err(|_| "loading the rules panicked")?
}

fn follow_files(service: &Service, path: &Path, in_force: Version) -> ! {
    let mut previous = Ok(in_force);
    let mut tried = previous.clone().map(|it| it.content);
    loop {
        thread::sleep(INTERVAL);
        let is_tried = previous.as_ref().map(|it| it.content) == tried.as_ref().copied();
        if is_tried && previous.as_ref().is_ok_and(|it| it.is_untouched(path)) {
            continue;
        }
        let (files, current) = match Files::read(path) {
            Ok((files, version)) => (Ok(files), Ok(version)),
            Err(problem) => (Err(problem.clone()), Err(problem)),
        };
        let content = current.clone().map(|it| it.content);
        // Two equal readings in a row keep out a file that is half written.
        if content != tried && content == previous.map(|it| it.content) {
            tried = content;
            let loading = service.rules.load().loading.clone();
            let _ = reload(service, files.and_then(|files| Config::parse(files, &loading)));
        }
        previous = current;
    }
}

/// Puts a configuration in force, or keeps the old one, and tells the operator which.
pub fn reload(service: &Service, config: Result<Config>) -> Result {
    let (old, totals) = (service.rules.load_full(), &service.totals);
    let loaded = service.load(config);
    totals.is_stale.store(loaded.is_err(), Relaxed);
    if let Err(problem) = &loaded {
        totals.failed_loads.fetch_add(1, Relaxed);
        log(format!("keeping the old rules: {problem}"));
        return loaded;
    }
    totals.reloads.fetch_add(old.is_loaded.into(), Relaxed);
    let verb = if old.is_loaded { "reloaded" } else { "loaded" };
    log(format!("{verb}; {}", service.summary()));
    // Dropping a limiter waits for its flush, so no request may be the last to hold the old rules.
    while Arc::strong_count(&old) > 1 {
        thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
