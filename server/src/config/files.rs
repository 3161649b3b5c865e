//! The text of the configuration, as it is on disk at one moment.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use encoding_rs_io::DecodeReaderBytes;

use crate::Result;

const MAX_MEBIBYTES: u64 = 16;

/// File systems keep times to 2 s at worst, so a later write may leave younger ones as they are.
const SETTLING: Duration = Duration::from_secs(3);

#[derive(Hash)]
pub struct Files {
    pub texts: Vec<(PathBuf, String)>,
    /// What a folder holds besides YAML and hidden files.
    pub ignored: Vec<PathBuf>,
}

/// Tells one reading from another, without keeping the text.
#[derive(Clone, Copy)]
pub struct Version {
    /// A hash of the names and the text.
    pub content: u64,
    /// A hash of the names, sizes and times, if they were old enough to go by.
    stamp: Option<u64>,
}

impl Version {
    /// Whether reading the files again would give the same.
    pub fn is_untouched(&self, path: &Path) -> bool {
        self.stamp.is_some() && self.stamp == stamp(path)
    }
}

impl Files {
    /// Reads a file, or a folder's YAML files in the order of their names. It follows links anew.
    pub fn read(path: &Path) -> Result<(Self, Version)> {
        let stamp = stamp(path);
        let (yaml, ignored) = match path.is_dir() {
            true => visible_in(path).map_err(blame(path))?.into_iter().partition(|it| is_yaml(it)),
            false => (vec![path.to_owned()], Vec::new()),
        };
        if yaml.is_empty() {
            return Err(format!("{}: the folder has no .yaml or .yml file", path.display()));
        }
        let read = |path: PathBuf| text_of(&path).map_err(blame(&path)).map(|text| (path, text));
        let files = Self { texts: yaml.into_iter().map(read).collect::<Result<_>>()?, ignored };
        let content = hash(&files);
        Ok((files, Version { content, stamp }))
    }
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

fn stamp(path: &Path) -> Option<u64> {
    let paths = if path.is_dir() { visible_in(path).ok()? } else { vec![path.to_owned()] };
    let of_file = |path: PathBuf| {
        let file = fs::metadata(&path).ok()?;
        let changed = UNIX_EPOCH + Duration::new(file.ctime() as u64, file.ctime_nsec() as u32);
        let is_settled = changed.elapsed().is_ok_and(|age| age > SETTLING);
        is_settled.then_some((path, file.dev(), file.ino(), file.len(), changed))
    };
    paths.into_iter().map(of_file).collect::<Option<Vec<_>>>().map(hash)
}

fn blame(path: &Path) -> impl Fn(io::Error) -> String + use<> {
    let path = path.to_owned();
    move |error| format!("{}: {error}", path.display())
}

/// Kubernetes keeps a mounted folder's versions under hidden names, as editors do their drafts.
fn visible_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

fn is_yaml(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
}

fn text_of(path: &Path) -> io::Result<String> {
    let (mut bytes, most) = (Vec::new(), MAX_MEBIBYTES << 20);
    if DecodeReaderBytes::new(File::open(path)?).take(most + 1).read_to_end(&mut bytes)? as u64
        > most
    {
        return Err(io::Error::other(format!("the file is over {MAX_MEBIBYTES} MiB")));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|byte| *byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8; save the file in that encoding"))
    })
}
