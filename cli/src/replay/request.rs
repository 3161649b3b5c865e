//! What replay takes from a line's fields, and the options that steer it.

use std::fmt;

use percent_encoding::percent_decode;
use tidegate::http::{Ipv6Prefix, Paths, TrustedProxies};

use super::amount::amount;
use super::arrivals::Arrival;
use super::client::{Evidence, Identifier, Key, Source};
use super::line::{Record, Times};
use crate::output::printable;

#[derive(clap::Args)]
#[command(next_help_heading = "Reading the log (a FIELD is a name, or a column's number from 1)")]
pub struct Selection {
    /// What to count requests against [default: the client's address]
    #[arg(long, value_name = "FIELD", value_parser = field)]
    pub key: Option<String>,
    /// When a request came [default: as the format has it]
    #[arg(long, value_name = "FIELD", value_parser = field)]
    pub time: Option<String>,
    /// What a request costs, as a whole number [default: 1 each]
    #[arg(long, value_name = "FIELD", value_parser = field)]
    pub cost: Option<String>,
    /// Only requests for this path, such as /login, /item/{id} or "/api/*"; may be repeated
    #[arg(long, value_name = "PATTERN")]
    path: Vec<String>,
    /// Only requests with these methods, such as POST,PUT
    #[arg(long, value_delimiter = ',')]
    method: Vec<String>,
    /// Whose X-Forwarded-For to believe: addresses, networks, loopback, private or unix
    #[arg(long, value_name = "LIST")]
    trusted_proxies: Vec<String>,
    /// Where X-Forwarded-For is [default: as the format has it]
    #[arg(long, value_name = "FIELD", value_parser = field, requires = "trusted_proxies")]
    forwarded_for: Option<String>,
    /// How many leading bits of an IPv6 address are one client [default: 64]
    #[arg(long, value_name = "BITS")]
    ipv6_prefix: Option<u64>,
}

/// nginx and awk write `$` before a field, and jq writes `.`.
fn field(text: &str) -> Result<String, &'static str> {
    match text.trim().trim_start_matches(['$', '.']) {
        "" | "0" => Err("write a field's name, or a column's number from 1"),
        name => Ok(name.into()),
    }
}

impl Selection {
    pub fn named_fields(&self) -> impl Iterator<Item = &str> {
        [&self.key, &self.time, &self.cost, &self.forwarded_for]
            .into_iter()
            .flatten()
            .map(|it| &**it)
    }
}

/// Why a line is not replayed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    UnknownFormat,
    NotARequest,
    NoTime,
    NoClient,
    DoubtfulClient,
    NoForwardedFor,
    NoCost,
    NoRequestLine,
}

impl Skip {
    /// Its name in JSON, and the words that follow a count of lines.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::UnknownFormat => ("format", "in no known format"),
            Self::NotARequest => ("not_a_request", "with a message that is not a request"),
            Self::NoTime => (
                "time",
                "with no time from 1970 to 3999, or a date such as 05/06/2025 whose month is in \
                 doubt; --time names its field",
            ),
            Self::NoClient => ("client", "with no client; --key names its field"),
            Self::DoubtfulClient => (
                "doubtful_client",
                "with addresses that leave the client in doubt; give --trusted-proxies or --key",
            ),
            Self::NoForwardedFor => (
                "forwarded_for",
                "from a trusted proxy, with no X-Forwarded-For; --forwarded-for names its field",
            ),
            Self::NoCost => (
                "cost",
                "with no whole number in the field that --cost names, or one such as 1.200 that \
                 may be a fraction",
            ),
            Self::NoRequestLine => ("request", "with no path or method to select by"),
        }
    }
}

/// How a line was read.
#[derive(Clone, Copy, PartialEq)]
pub struct Reading<'o> {
    pub format: &'static str,
    pub in_docker: bool,
    pub client: &'o str,
    pub is_column_before: bool,
    pub time: &'o str,
    pub cost: Option<&'o str>,
}

impl Reading<'_> {
    pub fn client_field(&self) -> String {
        let before = if self.is_column_before { "the column before " } else { "" };
        format!("{before}{}", label(self.client))
    }
}

pub fn label(field: &str) -> String {
    let column = if field.parse::<usize>().is_ok() { "column " } else { "" };
    format!("{column}{}", printable(field.as_bytes()))
}

impl fmt::Display for Reading<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let docker = if self.in_docker { " in Docker's JSON" } else { "" };
        let (client, time) = (self.client_field(), label(self.time));
        write!(f, "{}{docker} (client: {client}; time: {time}", self.format)?;
        self.cost.iter().try_for_each(|cost| write!(f, "; cost: {}", label(cost)))?;
        f.write_str(")")
    }
}

pub struct Request<'l, 'o> {
    pub key: Key<'l>,
    pub arrival: Arrival,
    pub reading: Reading<'o>,
    /// The key is a peer's, whose X-Forwarded-For names someone else.
    pub is_from_untrusted_proxy: bool,
}

pub struct Extractor<'o> {
    selection: &'o Selection,
    paths: Option<Paths>,
    identifier: Identifier,
}

impl<'o> Extractor<'o> {
    pub fn new(selection: &'o Selection) -> crate::Result<Self> {
        let Selection { path, trusted_proxies: proxies, ipv6_prefix, .. } = selection;
        let paths = (!path.is_empty()).then(|| Paths::new(path)).transpose()?;
        let proxies = (!proxies.is_empty()).then(|| TrustedProxies::new(proxies)).transpose()?;
        let prefix = ipv6_prefix.map(Ipv6Prefix::new).transpose()?.unwrap_or_default();
        Ok(Self { selection, paths, identifier: Identifier::new(proxies, prefix)? })
    }

    /// Gives none for a request that `--path` or `--method` leaves out.
    pub fn request<'l>(
        &self,
        record: &'l Record,
        times: &mut Times,
    ) -> Result<Option<Request<'l, 'o>>, Skip> {
        let (format, selection) = (record.format, self.selection);
        if let Some((field, start)) = format.marker
            && record.get(field).is_some_and(|value| !value.starts_with(start.as_bytes()))
        {
            return Err(Skip::NotARequest);
        }
        let [key, time, cost, forwarded_for] =
            [&selection.key, &selection.time, &selection.cost, &selection.forwarded_for]
                .map(Option::as_deref);

        let timed = |name: &&'o str| Some((*name, times.parse(&record.time(name)?)?));
        let (time_field, time) =
            or(&time, format.time).iter().find_map(timed).ok_or(Skip::NoTime)?;
        if !self.selects(record)? {
            return Ok(None);
        }

        let (client_field, client) = record.first(or(&key, format.client)).ok_or(Skip::NoClient)?;
        let header = record.first(or(&forwarded_for, format.forwarded_for));
        let unsent = format.logs_all_headers.then_some(&b""[..]);
        let (client_key, source) = self.identifier.identify(&Evidence {
            client,
            is_chosen: key.is_some(),
            before_client: record.before_client.filter(|_| key.is_none()),
            forwarded_for: header.map(|(_, value)| value).or(unsent),
        })?;
        let reading = Reading {
            format: format.name,
            in_docker: record.in_docker,
            client: header
                .filter(|_| source == Source::ForwardedFor)
                .map_or(client_field, |it| it.0),
            is_column_before: source == Source::ColumnBefore,
            time: time_field,
            cost,
        };
        let amount_in = |name| amount(record.get(name)?, record.has_decimal_comma);
        let cost = cost.map_or(Some(1), amount_in).ok_or(Skip::NoCost)?;
        Ok(Some(Request {
            key: client_key,
            arrival: Arrival { time, cost },
            reading,
            is_from_untrusted_proxy: source == Source::UntrustedPeer,
        }))
    }

    fn selects(&self, record: &Record) -> Result<bool, Skip> {
        let value = |names| record.first(names).map(|it| it.1).ok_or(Skip::NoRequestLine);
        if !self.selection.method.is_empty() {
            let method = word(value(record.format.method)?, 0).unwrap_or_default();
            let is_it = |wanted: &String| wanted.trim().as_bytes().eq_ignore_ascii_case(method);
            if !self.selection.method.iter().any(is_it) {
                return Ok(false);
            }
        }
        let Some(paths) = &self.paths else { return Ok(true) };
        // tower matches a path as it came, and the Python integrations match it decoded.
        let path = path_in(value(record.format.path)?);
        Ok(str::from_utf8(path).is_ok_and(|path| paths.contains(path))
            || path.contains(&b'%') && paths.contains(&percent_decode(path).decode_utf8_lossy()))
    }
}

fn or<'a, 'n>(chosen: &'a Option<&'n str>, usual: &'a [&'n str]) -> &'a [&'n str] {
    if chosen.is_some() { chosen.as_slice() } else { usual }
}

fn word(text: &[u8], place: usize) -> Option<&[u8]> {
    text.split(|byte| *byte == b' ').nth(place)
}

/// The path in a request line, a URL or a path with a query.
fn path_in(text: &[u8]) -> &[u8] {
    let target = if text.starts_with(b"/") { text } else { word(text, 1).unwrap_or(text) };
    let target = &target[..memchr::memchr2(b'?', b'#', target).unwrap_or(target.len())];
    match memchr::memmem::find(target, b"://").filter(|_| !target.starts_with(b"/")) {
        Some(scheme) => {
            let rest = &target[scheme + "://".len()..];
            memchr::memchr(b'/', rest).map_or(b"/", |slash| &rest[slash..])
        }
        None => target,
    }
}
