//! Who is using a limiter, and at what rates. No check depends on it.
//!
//! Each node keeps a small file locked. The kernel unlocks it however the process ends, which a
//! process id could not show across containers or after its reuse.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::folder::{self, Folder, acquired, failed};
use super::header::LimiterName;
use crate::base::error::Error;
use crate::base::process::random;
use crate::limit::options::Algorithm;
use crate::limit::rate::Rate;
use crate::store::inspect::Node;

const SUFFIX: &str = ".tidegate-node";

/// Entries are padded to this, so that one write replaces one whole.
const ENTRY_BYTES: usize = 1024;

/// This node's entry, which goes when it is dropped.
pub(super) struct Registration {
    file: File,
    path: PathBuf,
}

impl Registration {
    pub(super) fn new(folder: &Folder, name: &LimiterName) -> Result<Self, Error> {
        loop {
            let file_name = format!("{}{:016x}{SUFFIX}", name.prefix(), random()?);
            let path = folder.path().join(file_name);
            let entry = Self { file: folder::create(&path)?, path };
            // Until it is locked, a reader can take it for a dead node's and remove it.
            if acquired(entry.file.try_lock(), &entry.path)?
                && !entry.file.metadata().is_ok_and(|found| found.nlink() == 0)
            {
                return Ok(entry);
            }
        }
    }

    pub(super) fn publish(&self, rates: &[(Rate, Algorithm)]) -> Result<(), Error> {
        let host = rustix::system::uname().nodename().to_string_lossy().replace('\n', " ");
        let mut text = format!("{} {host}\n", std::process::id());
        text.extend(rates.iter().map(|(rate, algorithm)| format!("{algorithm} {rate}\n")));
        let written = self.file.write_all_at(format!("{text:ENTRY_BYTES$}").as_bytes(), 0);
        written.map_err(|cause| failed("write", &self.path, cause))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The live nodes of that name, by process id. It removes the entries of dead ones.
pub(super) fn nodes(folder: &Folder, name: &LimiterName) -> Result<Vec<Node>, Error> {
    let paths = folder.files(&name.prefix(), SUFFIX)?;
    let mut nodes: Vec<_> = paths.iter().filter_map(|path| read(path)).collect();
    nodes.sort_by_key(|node| node.pid);
    Ok(nodes)
}

/// Removes the entries of dead nodes, whatever their names.
pub(super) fn sweep(folder: &Folder) -> Result<(), Error> {
    for path in folder.files("", SUFFIX)? {
        read(&path);
    }
    Ok(())
}

/// Reads a live node's entry. It removes the entry of a dead one.
fn read(path: &Path) -> Option<Node> {
    let file = folder::open(path).ok()??;
    if acquired(file.try_lock_shared(), path).ok()? {
        let _ = fs::remove_file(path);
        return None;
    }
    let mut text = String::new();
    file.take(ENTRY_BYTES as u64).read_to_string(&mut text).ok()?;
    let mut lines = text.trim_end().lines().map(|line| line.split_once(' '));
    let (pid, host) = lines.next()??;
    let rates = lines.map(|line| Some((line?.1.parse().ok()?, line?.0.parse().ok()?)));
    Some(Node { host: host.into(), pid: pid.parse().ok()?, rates: rates.collect::<Option<_>>()? })
}
