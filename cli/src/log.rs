//! `tidegate log`: what operators have changed.

use std::io::Write;

use jiff::{Timestamp, Unit};
use serde_json::{Value, json};
use tidegate::admin::LogEntry;

use crate::Result;
use crate::output::{self, printable, unix_seconds};
use crate::target::Store;

#[derive(clap::Args)]
pub struct Options {
    /// Show only the changes that reached the limiter of this name
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    store: Store,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result {
    let mut entries = options.store.open()?.log()?;
    if let Some(wanted) = &options.name {
        entries.retain(|entry| entry.name.as_ref().is_none_or(|name| name == wanted.trim()));
    }
    if options.json {
        let changes: Value = entries.iter().map(entry_json).collect();
        return Ok(output::json(out, &json!({ "changes": changes }))?);
    }
    if entries.is_empty() {
        writeln!(out, "No operator has changed anything.")?;
    }
    for LogEntry { time, user, host, name, change, reason, .. } in &entries {
        let time = Timestamp::try_from(*time)
            .and_then(|it| it.round(Unit::Second))
            .unwrap_or(Timestamp::MAX);
        let name = name.as_deref().unwrap_or("all limiters");
        let reason = reason.as_ref().map_or(String::new(), |reason| format!(" ({reason})"));
        let line = format!("{time}  {user}@{host}  {name}: {change}{reason}");
        writeln!(out, "{}", printable(line.as_bytes()))?;
    }
    Ok(())
}

fn entry_json(LogEntry { time, user, host, name, change, reason, .. }: &LogEntry) -> Value {
    json!({
        "time": unix_seconds(*time),
        "user": user,
        "host": host,
        "name": name,
        "change": change,
        "reason": reason,
    })
}
