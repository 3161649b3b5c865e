//! The client and the time in a line of the common or combined log format:
//! `client ident user [17/May/2015:10:05:03 +0000] "request" ...`.

use chrono::format::{Item, Parsed, StrftimeItems};
use tidegate::http::{ClientKey, parse_address};

use super::arrivals::Second;

const TIME_FORMAT: &str = "%d/%b/%Y:%H:%M:%S %z";
const LONGEST_TIME: usize = 40;

/// The years 1970 to 3999. A limiter's clock shows no others.
const TIMES: std::ops::Range<i64> = 0..64_060_588_800;

/// The longest name in the DNS.
const LONGEST_CLIENT: usize = 253;

pub struct Parser {
    format: Vec<Item<'static>>,
    /// Neighbouring lines of a busy log mostly have the same time.
    last_text: Vec<u8>,
    last_time: Option<Second>,
}

impl Parser {
    pub fn new() -> Self {
        let format = StrftimeItems::new(TIME_FORMAT).collect();
        Self { format, last_text: Vec::new(), last_time: None }
    }

    /// The client as written, and the time. Nothing after the time is needed.
    pub fn parse<'l>(&mut self, line: &'l [u8]) -> Option<(&'l [u8], Second)> {
        memchr::memchr_iter(b'[', line).find_map(|open| {
            let rest = &line[open + 1..];
            let close = memchr::memchr(b']', &rest[..rest.len().min(LONGEST_TIME)])?;
            let time = self.time(&rest[..close])?;
            Some((client(&line[..open])?, time))
        })
    }

    fn time(&mut self, text: &[u8]) -> Option<Second> {
        if text != self.last_text {
            text.clone_into(&mut self.last_text);
            self.last_time = self.parse_time(text);
        }
        self.last_time
    }

    fn parse_time(&self, text: &[u8]) -> Option<Second> {
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, str::from_utf8(text).ok()?, self.format.iter()).ok()?;
        let time = parsed.to_datetime().ok()?.timestamp();
        TIMES.contains(&time).then_some(time as Second)
    }
}

/// Finds the client among the fields before the time.
fn client(head: &[u8]) -> Option<&[u8]> {
    // A file that was cut short while open starts with NULs, and joined files have byte order marks.
    let start = head.iter().position(|byte| byte.is_ascii_graphic() && *byte != b'"')?;
    let fields = || head[start..].split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
    // A virtual host or syslog adds fields in front and a user's name can have spaces, so with
    // more than three the client is one before an empty ident. Syslog has empty fields too.
    let pairs = || fields().zip(fields().skip(1)).enumerate();
    let before_empty = || pairs().filter(|(_, (field, next))| *field != b"-" && *next == b"-");
    let mut place = match fields().count() {
        0..3 => return None,
        3 => 0,
        _ => {
            let address = before_empty().find(|(_, (field, _))| parse_address(field).is_some());
            address.or_else(|| before_empty().last())?.0
        }
    };
    // An X-Forwarded-For list starts with the client.
    while place > 0 && fields().nth(place - 1)?.ends_with(b",") {
        place -= 1;
    }
    fields().nth(place)?.split(|byte| *byte == b',').next()
}

/// The key under which the HTTP integrations would count this client.
pub fn key_of(client: &[u8]) -> Option<Box<[u8]>> {
    if let Some(address) = parse_address(client) {
        return Some(ClientKey::of(Some(address)).as_str().as_bytes().into());
    }
    // nginx writes `unix:` for a local socket. Any other colon is from something else glued on.
    let is_name = !client.contains(&b':') || client == b"unix:";
    let is_given = (1..=LONGEST_CLIENT).contains(&client.len()) && client != b"-";
    (is_name && is_given).then(|| client.to_ascii_lowercase().into())
}
