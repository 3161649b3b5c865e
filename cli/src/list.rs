//! `tidegate list`: a store's limiters and live nodes.

use std::io::Write;

use serde_json::{Value, json};
use tidegate::admin::{Listing, Node};

use crate::Result;
use crate::output::{self, counted, described, printable, rates_json};
use crate::target::Store;

#[derive(clap::Args)]
pub struct Options {
    /// Show only the limiter of this name
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    store: Store,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options, out: &mut impl Write) -> Result {
    let mut limiters = options.store.open()?.list()?;
    if let Some(name) = &options.name {
        limiters.retain(|limiter| limiter.name == name.trim());
        if limiters.is_empty() {
            let name = printable(name.as_bytes());
            return Err(format!("the store has no limiter named `{name}`").into());
        }
    }
    if options.json {
        let limiters: Value = limiters.iter().map(limiter_json).collect();
        return Ok(output::json(out, &json!({ "limiters": limiters }))?);
    }
    if limiters.is_empty() {
        writeln!(out, "The store has no limiters.")?;
    }
    for Listing { name, dry_run, rates, nodes, .. } in &limiters {
        let (name, dry_run) =
            (printable(name.as_bytes()), if *dry_run { " (dry run)" } else { "" });
        let live = counted(nodes.len() as u64, "live node");
        writeln!(out, "{name}{dry_run}: {}, {live}", described(rates))?;
        for node in nodes {
            write!(out, "  {} pid {}", printable(node.host.as_bytes()), node.pid)?;
            if node.rates != *rates {
                write!(out, " applies {}", described(&node.rates))?;
            }
            writeln!(out)?;
        }
    }
    Ok(())
}

fn limiter_json(limiter: &Listing) -> Value {
    let node_json = |node: &Node| json!({ "host": node.host, "pid": node.pid, "rates": rates_json(&node.rates) });
    json!({
        "name": limiter.name,
        "dry_run": limiter.dry_run,
        "rates": rates_json(&limiter.rates),
        "nodes": limiter.nodes.iter().map(node_json).collect::<Value>(),
    })
}
