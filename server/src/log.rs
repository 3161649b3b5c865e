//! Telling the operator.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A [`Sparing`] log names so many subjects in each period, by so many characters of each.
const MAX_SUBJECTS: usize = 10;
const PERIOD: Duration = Duration::from_secs(600);
const MAX_SUBJECT_LENGTH: usize = 100;

/// Writes one line that a terminal will not act on. Unlike `eprintln!`, it outlives the reader.
pub fn log(message: impl Display) {
    let mut line = String::from("tidegate-server: ");
    for character in message.to_string().chars() {
        match character.is_control() {
            true => line.extend(character.escape_debug()),
            false => line.push(character),
        }
    }
    line.push('\n');
    let _ = io::stderr().write_all(line.as_bytes());
}

/// A log for lines that clients can cause, about subjects that they choose.
#[derive(Default)]
pub struct Sparing(Mutex<Vec<(String, Instant)>>);

impl Sparing {
    pub fn log(&self, subject: &str, line: impl FnOnce(&str) -> String) {
        let end = subject.char_indices().nth(MAX_SUBJECT_LENGTH).map(|(end, _)| end);
        let subject = &subject[..end.unwrap_or(subject.len())];
        // No call waits for another that is logging.
        let Ok(mut named) = self.0.try_lock() else { return };
        let now = Instant::now();
        named.retain(|(_, at)| now < *at + PERIOD);
        if named.len() < MAX_SUBJECTS && named.iter().all(|(named, _)| named != subject) {
            named.push((subject.into(), now));
            log(line(subject));
        }
    }
}
