//! The operators' log: a file with a line for each change.

use std::fs;
use std::io::{Read, Write};
use std::path::PathBuf;

use super::folder::{self, Folder, FolderLock, failed};
use crate::base::error::Error;
use crate::store::inspect::LOG_ENTRIES;

fn path(folder: &Folder) -> PathBuf {
    folder.path().join(format!("tidegate-{}.log", folder::user()))
}

pub(super) fn read(folder: &Folder) -> Result<Vec<String>, Error> {
    let (path, mut bytes) = (path(folder), Vec::new());
    if let Some(mut file) = folder::open(&path)? {
        file.read_to_end(&mut bytes).map_err(|cause| failed("read", &path, cause))?;
    }
    Ok(String::from_utf8_lossy(&bytes).lines().map(String::from).collect())
}

/// The file is replaced whole, so a reader needs no lock.
pub(super) fn append(folder: &Folder, line: &str, folder_lock: &FolderLock) -> Result<(), Error> {
    let (path, mut lines) = (path(folder), read(folder)?);
    lines.push(line.into());
    let text = lines[lines.len().saturating_sub(LOG_ENTRIES)..].join("\n") + "\n";
    let written = folder::create(&folder_lock.draft)?.write_all(text.as_bytes());
    written
        .and_then(|()| fs::rename(&folder_lock.draft, &path))
        .map_err(|cause| failed("write", &path, cause))
}
