//! `tidegate status`: what a key has used.

use std::io::Write;

use serde_json::{Value, json};
use tidegate::admin::Status;

use crate::Result;
use crate::output::{self, grouped, printable, span};
use crate::target::Target;

pub fn run(target: &Target, out: &mut impl Write) -> Result {
    let (key, statuses) = target.find(&target.store.open()?)?;
    let limited = statuses.iter().any(|status| status.remaining == 0);
    let retry_after = statuses.iter().map(|status| status.retry_after).max().unwrap_or_default();
    if target.json {
        let report = json!({
            "name": target.name,
            "key": String::from_utf8_lossy(&key),
            "limited": limited,
            "remaining": statuses.iter().map(|status| status.remaining).min(),
            "retry_after": retry_after.as_secs_f64(),
            "rates": statuses.iter().map(status_json).collect::<Value>(),
        });
        return Ok(output::json(out, &report)?);
    }
    let verdict = if statuses.iter().any(|status| status.rate.limit() == 0) {
        "is refused: the limit is 0".into()
    } else if limited {
        format!("is limited for another {}", span(retry_after))
    } else if statuses.iter().any(|status| status.used > 0) {
        "is within its limit".into()
    } else {
        "has nothing in use".to_owned()
    };
    writeln!(out, "{} in {} {verdict}.\n", printable(&key), printable(target.name.as_bytes()))?;
    let rows = statuses.iter().map(|status| {
        [
            output::described(&[(status.rate, status.algorithm)]),
            grouped(status.used),
            grouped(status.remaining),
            span(status.retry_after),
            span(status.reset_after),
        ]
    });
    Ok(output::table(out, ["rate", "used", "remaining", "retry after", "all back in"], rows)?)
}

pub fn status_json(status: &Status) -> Value {
    let mut value = output::rate_json(status.rate, status.algorithm);
    value["used"] = status.used.into();
    value["remaining"] = status.remaining.into();
    value["retry_after"] = status.retry_after.as_secs_f64().into();
    value["reset_after"] = status.reset_after.as_secs_f64().into();
    value
}
