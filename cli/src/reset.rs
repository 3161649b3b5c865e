//! `tidegate reset`: unblocking a key.

use std::io::Write;

use serde_json::{Value, json};

use crate::output::{self, grouped, printable};
use crate::status::{on_route, status_json};
use crate::target::{Change, Client, Standing};
use crate::{Result, reach};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    client: Client,
    /// The limiter's name; `tidegate list` shows them
    #[arg(long)]
    name: String,
    #[command(flatten)]
    change: Change,
}

pub fn run(Options { client, name, change }: &Options, out: &mut impl Write) -> Result {
    let admin = change.admin()?;
    let Standing { named, statuses: before, .. } = client.standing(&admin, &admin.find(name)?)?;
    for named in client.readings() {
        admin.reset(name, named.get())?;
    }
    if change.json {
        let report = json!({
            "name": name,
            "key": named.json(),
            "reset": true,
            "before": before.iter().map(status_json).collect::<Value>(),
        });
        return Ok(output::json(out, &report)?);
    }
    let used = before.iter().filter(|status| status.used > 0);
    let used: Vec<_> =
        used.map(|of| format!("{} of {}{}", grouped(of.used), of.rate, on_route(of))).collect();
    // Saying so shows up a mistyped key.
    let used = if used.is_empty() { "nothing".into() } else { used.join(" and ") };
    let around = reach::of_networks_around(&admin, name, &named)?;
    let was_blocked = before.iter().any(|status| !status.blocked_for.is_zero());
    let block = if was_blocked && around.is_empty() { ", and its block is lifted" } else { "" };
    writeln!(
        out,
        "Reset {} in {}. It had used {used}{block}.",
        named.shown(),
        printable(name.as_bytes())
    )?;
    Ok(reach::of_one_key(&named)
        .iter()
        .chain(&around)
        .try_for_each(|note| writeln!(out, "{note}"))?)
}
