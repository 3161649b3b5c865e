//! `tidegate reset`: unblocking a key.

use std::io::Write;

use serde_json::{Value, json};

use crate::Result;
use crate::output::{self, grouped, printable};
use crate::status::{on_route, status_json};
use crate::target::{Client, Standing, Target};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    target: Target,
}

pub fn run(Options { client, target }: &Options, out: &mut impl Write) -> Result {
    let admin = target.store.open()?;
    let Standing { named, statuses: before, .. } =
        client.standing(&admin, &admin.find(&target.name)?)?;
    for named in client.readings() {
        admin.reset(&target.name, named.get())?;
    }
    if target.json {
        let report = json!({
            "name": target.name,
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
    let (key, name) = (named.shown(), printable(target.name.as_bytes()));
    let was_blocked = before.iter().any(|status| !status.blocked_for.is_zero());
    let block = if was_blocked { ", and its block is lifted" } else { "" };
    Ok(writeln!(out, "Reset {key} in {name}. It had used {used}{block}.")?)
}
