//! `TG_LOG`, which shows the compiler's decisions and the time of each pass on standard error.

use super::{CommandResult, usage};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

const VARIABLE: &str = "TG_LOG";

/// Starts printing what the variable asks for, such as `tg_passes=info,tg_passes::fuse=debug`.
pub fn start() -> CommandResult {
    let Some(value) = std::env::var_os(VARIABLE).filter(|value| !value.is_empty()) else { return Ok(()) };
    // Cargo spells a crate `tg-passes`, and its target is `tg_passes`.
    let filter = value.to_string_lossy().replace(char::is_whitespace, "").replace('-', "_");
    let targets: Targets = match filter.parse() {
        Ok(targets) => targets,
        Err(cause) => return usage(format!("{VARIABLE}={value:?} is not like tg_passes=debug: {cause}")),
    };
    // Each pass is a span, so the line that closes it has its time.
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_span_events(FmtSpan::CLOSE);
    let timed = lines.with_timer(tracing_subscriber::fmt::time::uptime());
    tracing_subscriber::registry().with(timed).with(targets).init();
    Ok(())
}
