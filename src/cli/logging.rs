//! Where logs go and what they look like.

use std::io::{self, IsTerminal, Write};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;

/// Targets that filters may name, and where their modules are.
const MOVED_TARGETS: [(&str, &str); 3] = [
    ("whittle::admin", "whittle::http"),
    ("whittle::groups", "whittle::coordinator::groups"),
    (
        "whittle::transactions",
        "whittle::coordinator::transactions",
    ),
];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Takes a level, then levels for single targets. A bare word that is no level is refused, since
/// the filter would take it for a target and hide all else.
pub fn parse_filter(text: &str) -> Result<String, String> {
    let items: Vec<_> = crate::tools::lists::items(text).collect();
    let levelled = !items.is_empty()
        && items.iter().all(|item| {
            let level = item.rsplit_once('=').map_or(*item, |(_, level)| level);
            !level.is_empty() && level.parse::<LevelFilter>().is_ok()
        });
    let filter = items.join(",");
    (levelled && EnvFilter::try_new(&filter).is_ok())
        .then_some(filter)
        .ok_or("write error, warn, info, debug or trace, or as in info,whittle::kafka=debug".into())
}

pub fn start(format: LogFormat, filter: &str) {
    let filter = MOVED_TARGETS
        .iter()
        .fold(filter.to_owned(), |all, (old, new)| all.replace(old, new));
    // A quieter log must not silence the audit by accident. Naming it overrides this.
    let filter =
        crate::runtime::adjustable_filter(&format!("info,audit=info,rustls=error,{filter}"));
    let filtered = tracing_subscriber::registry().with(filter);
    let colour =
        io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
    let logger = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => filtered.with(logger.with_ansi(colour)).init(),
        LogFormat::Json => filtered.with(logger.json().flatten_event(true)).init(),
    }
}

/// Says why the process is ending, in the log's format if there is a log.
pub fn report_fatal(error: &anyhow::Error) {
    if tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{error:#}");
    } else {
        // There is nowhere left to report that this failed.
        let _ = writeln!(io::stderr(), "error: {error:#}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_level_is_refused() {
        assert_eq!(parse_filter("WARN, audit=off,").unwrap(), "WARN,audit=off");
        for bad in ["warning", "", "info,whittle=loud"] {
            assert!(parse_filter(bad).is_err(), "{bad}");
        }
    }
}
