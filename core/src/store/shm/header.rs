//! What a table's file is called, and the header that says how to read it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::timebase::Timebase;
use crate::base::clock::{Clock, MILLISECOND};
use crate::base::digest::Digest;
use crate::limit::options::Algorithm;
use crate::limit::period::{Period, Zone};
use crate::limit::rate::MONTH;
use crate::local::rate_table::{MAX_KEYS, RateTable};

const MAGIC: u64 = u64::from_le_bytes(*b"tidegate");

/// Raise it when a word of the table or of this header changes its meaning.
const VERSION: u64 = 2;

/// The header holds [`WORDS`] numbers, the name, the time zone, and last a checksum of all those.
const BYTES: usize = 512;
const WORDS: usize = 16;
const CHECKED: usize = BYTES - size_of::<Digest>();

pub(super) const TABLE_SUFFIX: &str = ".tidegate";

/// Limiters with equal names share counts. Those of a dry run, or on a manual clock, are apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LimiterName {
    pub text: String,
    pub dry_run: bool,
    pub manual_clock: bool,
}

impl LimiterName {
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

/// Identifies a table: whose counts it holds, and how it counts them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TableId {
    pub name: LimiterName,
    pub algorithm: Algorithm,
    pub period: Period,
}

impl TableId {
    /// The name has no format version, so that different builds open the same file and notice the
    /// difference.
    pub(super) fn file_name(&self) -> String {
        let window = match self.period.length {
            MONTH => "month".into(),
            length => format!("{}ms", length / MILLISECOND),
        };
        let zone = self.period.zone().map(|zone| format!(".{}", zone.name().replace('/', "~")));
        let (prefix, zone) = (self.name.prefix(), zone.unwrap_or_default());
        format!("{prefix}{}.{window}{zone}{TABLE_SUFFIX}", self.algorithm)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    /// Version 1, which is read only to be migrated.
    Version1 { max_keys: u64 },
    /// The current version, in which each part of a table starts on a page.
    Paged { page_size: u64 },
}

impl Format {
    pub(super) fn current() -> Self {
        Self::Paged { page_size: rustix::param::page_size() as u64 }
    }
}

#[derive(Clone, Debug)]
pub(super) struct FileHeader {
    pub format: Format,
    pub id: TableId,
    pub seed: u64,
    /// [`hash_signature`] in the build that made the table.
    pub hash: u64,
    pub timebase: Timebase,
}

/// A value that differs between builds that hash keys differently. The hash has separate code for
/// different lengths, so this tries every length up to 256.
pub(super) fn hash_signature(seed: u64) -> u64 {
    let probe: [u8; 256] = std::array::from_fn(|at| at as u8);
    let hashes = (0..=probe.len()).map(|length| RateTable::fingerprint_by(seed, &probe[..length]));
    Digest::of(&hashes.flat_map(u64::to_le_bytes).collect::<Vec<_>>()).0 as u64
}

impl FileHeader {
    /// Aligns the clock to the file, if its times and hashes mean the same here. The error completes
    /// the sentence "The file ...".
    pub(super) fn require_usable(
        &self,
        clock: &Clock,
        is_sole_user: bool,
    ) -> Result<(), &'static str> {
        let here = Timebase::of(clock);
        if !self.id.name.manual_clock {
            self.timebase.conflict(&here, !is_sole_user).map_or(Ok(()), Err)?;
        } else if is_sole_user || self.timebase.origin != here.origin {
            return Err("was made on another manual clock");
        }
        if self.hash != hash_signature(self.seed) {
            return Err("was made by a build that hashes keys differently");
        }
        clock.align(0, self.timebase.origin);
        Ok(())
    }

    /// One write within a page, so a kill cannot leave half of it.
    pub(super) fn write(&self, file: &File) -> std::io::Result<()> {
        let Self { id: TableId { name, algorithm, period }, timebase, .. } = self;
        let zone = period.zone().map_or("", Zone::name);
        let Format::Paged { page_size } = self.format else {
            return Err(std::io::ErrorKind::Unsupported.into());
        };
        let words: [u64; WORDS] = [
            MAGIC,
            VERSION,
            *algorithm as u64,
            period.length,
            name.dry_run.into(),
            name.manual_clock.into(),
            name.text.len() as u64,
            zone.len() as u64,
            self.seed,
            page_size,
            self.hash,
            timebase.boot,
            timebase.shift[0],
            timebase.shift[1],
            timebase.origin,
            timebase.reading,
        ];
        let mut bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
        bytes.extend(name.text.bytes().chain(zone.bytes()));
        bytes.resize(CHECKED, 0);
        bytes.extend(Digest::of(&bytes).0.to_le_bytes());
        file.write_all_at(&bytes, 0)
    }

    /// The error completes the sentence "The file ...".
    pub(super) fn read(file: &File) -> Result<Self, String> {
        let mut bytes = [0; BYTES];
        file.read_exact_at(&mut bytes, 0).map_err(|_| "is cut short")?;
        let words = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        if words[0] == MAGIC && !(1..=VERSION).contains(&words[1]) {
            return Err(format!("has format version {}, and this build has {VERSION}", words[1]));
        }
        let (checked, checksum) = bytes.split_at(CHECKED);
        let intact = words[0] == MAGIC && checksum == Digest::of(checked).0.to_le_bytes();
        let header = Self::decode(words, &checked[WORDS * 8..]).filter(|_| intact);
        header.ok_or_else(|| "is damaged: its header fails its checksum".into())
    }

    fn decode(words: [u64; WORDS], text: &[u8]) -> Option<Self> {
        let [_, version, algorithm, window, dry_run, manual_clock, length, rest @ ..] = words;
        let [size, seed, page_size, hash, boot, seconds, nanoseconds, origin, reading] = rest;
        let (format, zone_length) = match (version, size as usize) {
            (1, 1..=MAX_KEYS) => (Format::Version1 { max_keys: size }, 0),
            (1, _) => return None,
            (_, zone_length) => (Format::Paged { page_size }, zone_length),
        };
        let (text, rest) = text.split_at_checked(length as usize)?;
        let zone = match str::from_utf8(rest.get(..zone_length)?).ok()? {
            "" => None,
            name => Some(Zone::named(name).ok()?),
        };
        let text = str::from_utf8(text).ok()?.to_owned();
        let name = LimiterName { text, dry_run: dry_run != 0, manual_clock: manual_clock != 0 };
        let algorithm = Algorithm::ALL.into_iter().find(|known| *known as u64 == algorithm)?;
        if window == 0 {
            return None;
        }
        let id = TableId { name, algorithm, period: Period::new(window, algorithm, zone.as_ref()) };
        let timebase = Timebase { boot, shift: [seconds, nanoseconds], origin, reading };
        Some(Self { format, id, seed, hash, timebase })
    }
}
