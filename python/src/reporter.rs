//! Copies a worker's figures to the folder that `prometheus_client` reads for all workers.
//!
//! The thread is not Python's, because uWSGI lets no Python thread run in an idle worker unless
//! told to, and a sub-interpreter cannot end while one is alive.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;
use std::{fs, io, process, thread};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tidegate::without_signals;
use tidegate::{Reason, Stats};

use crate::limiter::Limiter;

const INTERVAL: Duration = Duration::from_secs(1);

/// A file starts with its length as a native `i32`, padded to this size.
const HEADER: usize = 8;

/// One series: the file's kind, the field of `Stats` or a refusal's reason, and the bytes before
/// and after its value.
type Entry = (String, String, Vec<u8>, Vec<u8>);

/// The figures of a table, among those that are summed over the workers.
const OF_THE_TABLE: [&str; 4] = ["evictions", "dropped", "overshoot", "unsent"];

type Field = Box<dyn Fn(&Stats) -> Option<f64> + Send>;

struct Series {
    file: usize,
    field: Field,
    before: Vec<u8>,
    after: Vec<u8>,
    /// For a counter, its growth in this process.
    total: Option<f64>,
    /// The level up to which growth has been counted, here or by another process.
    last: f64,
    /// Whether workers that share a table see the same figure, so that only one should add it.
    is_the_tables: bool,
}

struct Watched {
    limiter: tidegate::Limiter,
    series: Vec<Series>,
}

struct Report {
    folder: PathBuf,
    /// The pid and a unique token: a pid can be reused, or hold several interpreters.
    id: String,
    /// Each kind of file, and what was last written to it.
    files: Vec<(String, Vec<u8>)>,
    watched: Vec<Watched>,
}

/// Reports every second until it is dropped. A forked child needs a new one.
#[pyclass(frozen, module = "tidegate._tidegate")]
pub(crate) struct Reporter(Arc<Mutex<Report>>);

#[pymethods]
impl Reporter {
    #[new]
    fn new(folder: PathBuf, token: &str) -> PyResult<Self> {
        let id = format!("{}-{token}", process::id());
        let report = Report { folder, id, files: Vec::new(), watched: Vec::new() };
        let report = Arc::new(Mutex::new(report));
        let weak = Arc::downgrade(&report);
        let thread = thread::Builder::new().name("tidegate-metrics".into());
        without_signals(|| thread.spawn(move || copy_until_dropped(&weak)))?;
        Ok(Self(report))
    }

    /// Reports a limiter. What an inherited one has counted so far is the parent's to report.
    fn add(
        &self,
        py: Python<'_>,
        limiter: &Limiter,
        entries: Vec<Entry>,
        is_inherited: bool,
    ) -> PyResult<()> {
        let limiter = limiter.real().clone();
        py.detach(|| {
            let (stats, mut report, mut series) = (limiter.stats(), lock(&self.0), Vec::new());
            for (kind, name, before, after) in entries {
                let (field, total) = (field(&name)?, (kind == "counter").then_some(0.0));
                let (file, is_the_tables) = (report.file(kind), OF_THE_TABLE.contains(&&*name));
                let is_counted = is_inherited || is_the_tables && stats.processes > 1;
                let last = field(&stats).filter(|_| is_counted).unwrap_or(0.0);
                series.push(Series { file, field, before, after, total, last, is_the_tables });
            }
            report.watched.push(Watched { limiter, series });
            Ok(())
        })
    }

    /// Reports now.
    fn copy(&self, py: Python<'_>) -> PyResult<()> {
        Ok(py.detach(|| lock(&self.0).copy())?)
    }
}

fn lock(report: &Mutex<Report>) -> MutexGuard<'_, Report> {
    report.lock().unwrap_or_else(PoisonError::into_inner)
}

fn copy_until_dropped(report: &Weak<Mutex<Report>>) {
    loop {
        thread::sleep(INTERVAL);
        let Some(report) = report.upgrade() else { return };
        // The folder may be being emptied, or the disk full. The next copy catches up.
        let _ = lock(&report).copy();
    }
}

fn field(name: &str) -> PyResult<Field> {
    if let Some(reason) = Reason::ALL.into_iter().find(|reason| reason.as_str() == name) {
        return Ok(Box::new(move |stats| Some(stats.refused_for(reason) as f64)));
    }
    let read: fn(&Stats) -> Option<f64> = match name {
        "evictions" => |stats| Some(stats.evictions as f64),
        "dropped" => |stats| Some(stats.dropped as f64),
        "overshoot" => |stats| Some(stats.overshoot as f64),
        "would_refuse" => |stats| Some(stats.would_refuse as f64),
        "keys" => |stats| Some(stats.keys as f64),
        "connected" => |stats| Some(u8::from(stats.connected).into()),
        "unsent" => |stats| Some(stats.unsent as f64),
        "behind" => |stats| Some(u8::from(stats.behind).into()),
        "nodes" => |stats| Some(stats.nodes as f64),
        "processes" => |stats| Some(stats.processes as f64),
        "disagreeing_nodes" => |stats| Some(stats.disagreeing_nodes as f64),
        "last_sync_age" => |stats| stats.last_sync_age.map(|age| age.as_secs_f64()),
        _ => return Err(PyValueError::new_err(format!("unknown field {name:?}"))),
    };
    Ok(Box::new(read))
}

impl Report {
    fn file(&mut self, kind: String) -> usize {
        self.files.iter().position(|(known, _)| *known == kind).unwrap_or_else(|| {
            self.files.push((kind, Vec::new()));
            self.files.len() - 1
        })
    }

    fn copy(&mut self) -> io::Result<()> {
        let is_first_worker = self.retire_dead_workers()?.iter().all(|id| *id >= self.id);
        let mut contents = vec![vec![0; HEADER]; self.files.len()];
        for Watched { limiter, series } in &mut self.watched {
            let stats = limiter.stats();
            let shares_table = stats.processes > 1 || limiter.is_shared() && !limiter.is_remote();
            for Series { file, field, before, after, total, last, is_the_tables } in series {
                let Some(level) = field(&stats) else { continue };
                let is_own = is_first_worker || !(*is_the_tables && shares_table);
                if let Some(total) = total.as_mut().filter(|_| is_own) {
                    *total += (level - *last).max(0.0);
                }
                *last = level;
                let value = total.unwrap_or(if is_own { level } else { 0.0 }).to_ne_bytes();
                contents[*file].extend(before.iter().chain(&value).chain(after.iter()));
            }
        }
        for ((kind, written), mut content) in self.files.iter_mut().zip(contents) {
            let length = (content.len() as i32).to_ne_bytes();
            content[..length.len()].copy_from_slice(&length);
            let path = self.folder.join(format!("{kind}_{}.db", self.id));
            if *written != content || !path.exists() {
                // A scrape must never see half a file.
                let draft = path.with_extension("draft");
                fs::write(&draft, &content)?;
                fs::rename(draft, path)?;
                *written = content;
            }
        }
        Ok(())
    }

    /// Removes dead workers' gauges, since not every server has a hook for that. Returns the ids
    /// of the live reporters.
    fn retire_dead_workers(&self) -> io::Result<Vec<String>> {
        let mut live = Vec::new();
        for file in fs::read_dir(&self.folder)? {
            let file = file?;
            let name = file.file_name();
            let Some(id) = name.to_str().and_then(writer_of_live_gauges) else { continue };
            let Some(pid) = id.split('-').next().and_then(|pid| pid.parse().ok()) else { continue };
            if is_dead(pid) {
                // Another worker may have been quicker.
                let _ = fs::remove_file(file.path());
            } else if id.contains('-') {
                live.push(id.to_owned());
            }
        }
        Ok(live)
    }
}

fn writer_of_live_gauges(file: &str) -> Option<&str> {
    Some(file.strip_prefix("gauge_live")?.strip_suffix(".db")?.split_once('_')?.1)
}

fn is_dead(pid: libc::pid_t) -> bool {
    // SAFETY: signal 0 only asks whether the process exists.
    let failed = unsafe { libc::kill(pid, 0) } != 0;
    failed && io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
}
