//! `tidegate reset`: unblocking a key.

use std::io::Write;

use serde_json::{Value, json};

use crate::Result;
use crate::output::{self, grouped, printable};
use crate::status::status_json;
use crate::target::Target;

pub fn run(target: &Target, out: &mut impl Write) -> Result {
    let admin = target.store.open()?;
    let (key, before) = target.find(&admin)?;
    for key in target.keys() {
        admin.reset(&target.name, key)?;
    }
    if target.json {
        let report = json!({
            "name": target.name,
            "key": String::from_utf8_lossy(&key),
            "reset": true,
            "before": before.iter().map(status_json).collect::<Value>(),
        });
        return Ok(output::json(out, &report)?);
    }
    let used = before.iter().filter(|status| status.used > 0);
    let used: Vec<_> = used.map(|of| format!("{} of {}", grouped(of.used), of.rate)).collect();
    // Saying so shows up a mistyped key.
    let used = if used.is_empty() { "nothing".into() } else { used.join(" and ") };
    let (key, name) = (printable(&key), printable(target.name.as_bytes()));
    Ok(writeln!(out, "Reset {key} in {name}. It had used {used}.")?)
}
