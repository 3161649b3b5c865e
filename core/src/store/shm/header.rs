//! What a table's file is called, and the header that says how to read it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::timebase::Timebase;
use crate::clock::{MILLISECOND, Micros};
use crate::key::Digest;
use crate::options::Algorithm;
use crate::table::{Layout, Table};

const MAGIC: u64 = u64::from_le_bytes(*b"tidegate");

/// Raise it when a word of the table or of this header changes its meaning.
const VERSION: u64 = 1;

/// Words, the name, and a checksum of both at the end.
const BYTES: usize = 512;
const WORDS: usize = 16;
const CHECKED: usize = BYTES - size_of::<Digest>();

pub(super) const TABLE_SUFFIX: &str = ".tidegate";

/// Limiters with equal names share counts. Those of a dry run, or on a manual clock, are apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    pub text: String,
    pub dry_run: bool,
    pub manual_clock: bool,
}

impl Name {
    /// How all its files' names start: a part for people to read, and a digest that keeps names
    /// apart whatever they hold, also where the file system ignores letter case.
    pub(super) fn prefix(&self) -> String {
        let tame = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        let readable: String = self.text.chars().take(40).map(tame).collect();
        let dry_run = if self.dry_run { "-dry" } else { "" };
        let manual = if self.manual_clock { "-manual" } else { "" };
        format!("{readable}-{:032x}{dry_run}{manual}.", Digest::of(self.text.as_bytes()).0)
    }
}

/// What one table counts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Subject {
    pub name: Name,
    pub algorithm: Algorithm,
    pub window: Micros,
}

impl Subject {
    /// It leaves the format out, so that builds which differ meet at one file and notice.
    pub(super) fn file_name(&self) -> String {
        let (prefix, milliseconds) = (self.name.prefix(), self.window / MILLISECOND);
        format!("{prefix}{}.{milliseconds}ms{TABLE_SUFFIX}", self.algorithm)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Header {
    pub subject: Subject,
    pub max_keys: usize,
    pub seed: u64,
    /// [`layout_mark`] and [`hash_mark`] in the build that made the table.
    pub layout: u64,
    pub hash: u64,
    pub timebase: Timebase,
}

fn fold(words: impl Iterator<Item = u64>) -> u64 {
    Digest::of(&words.flat_map(u64::to_le_bytes).collect::<Vec<_>>()).0 as u64
}

pub(super) fn layout_mark(layout: &Layout) -> u64 {
    fold(layout.signature())
}

/// The hash takes other paths for other lengths, so the probe has every one up to 256.
pub(super) fn hash_mark(table: &Table) -> u64 {
    let probe: [u8; 256] = std::array::from_fn(|at| at as u8);
    fold((0..=probe.len()).map(|length| table.fingerprint(&probe[..length])))
}

impl Header {
    /// One write within a page, so a kill cannot leave half of it.
    pub(super) fn write(&self, file: &File) -> std::io::Result<()> {
        let Self { subject: Subject { name, algorithm, window }, timebase, .. } = self;
        let words: [u64; WORDS] = [
            MAGIC,
            VERSION,
            *algorithm as u64,
            *window,
            name.dry_run.into(),
            name.manual_clock.into(),
            name.text.len() as u64,
            self.max_keys as u64,
            self.seed,
            self.layout,
            self.hash,
            timebase.boot,
            timebase.shift[0],
            timebase.shift[1],
            timebase.origin,
            timebase.reading,
        ];
        let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        bytes.extend(name.text.as_bytes());
        bytes.resize(CHECKED, 0);
        bytes.extend(Digest::of(&bytes).0.to_le_bytes());
        file.write_all_at(&bytes, 0)
    }

    /// The error completes the sentence "The file ...".
    pub(super) fn read(file: &File) -> Result<Self, String> {
        let mut bytes = [0; BYTES];
        file.read_exact_at(&mut bytes, 0).map_err(|_| "is cut short")?;
        let words = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        if words[0] == MAGIC && words[1] != VERSION {
            return Err(format!("has format version {}, and this build has {VERSION}", words[1]));
        }
        let (checked, checksum) = bytes.split_at(CHECKED);
        let intact = words[0] == MAGIC && checksum == Digest::of(checked).0.to_le_bytes();
        let header = Self::decode(words, &checked[WORDS * 8..]).filter(|_| intact);
        header.ok_or_else(|| "is damaged: its header fails its checksum".into())
    }

    fn decode(words: [u64; WORDS], text: &[u8]) -> Option<Self> {
        let [_, _, algorithm, window, dry_run, manual_clock, length, rest @ ..] = words;
        let [max_keys, seed, layout, hash, boot, seconds, nanoseconds, origin, reading] = rest;
        let text = str::from_utf8(text.get(..length as usize)?).ok()?.to_owned();
        let name = Name { text, dry_run: dry_run != 0, manual_clock: manual_clock != 0 };
        let algorithm = Algorithm::ALL.into_iter().find(|known| *known as u64 == algorithm)?;
        let max_keys = max_keys as usize;
        (window > 0 && (1..=crate::table::MAX_KEYS).contains(&max_keys)).then_some(Self {
            subject: Subject { name, algorithm, window },
            max_keys,
            seed,
            layout,
            hash,
            timebase: Timebase { boot, shift: [seconds, nanoseconds], origin, reading },
        })
    }
}
