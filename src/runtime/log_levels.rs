//! The levels of the process's log, which may change while it runs.

use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{EnvFilter, Registry, reload};

static FILTER: OnceLock<reload::Handle<EnvFilter, Registry>> = OnceLock::new();

/// The filter for the process's one subscriber.
pub fn adjustable_filter(directives: &str) -> reload::Layer<EnvFilter, Registry> {
    let (layer, handle) = reload::Layer::new(EnvFilter::new(directives));
    FILTER.get_or_init(|| handle);
    layer
}

/// The level in force for a target. The empty one stands for all that have none of their own.
pub fn log_level(target: &str) -> LevelFilter {
    let directives = FILTER
        .get()
        .and_then(|it| it.with_current(EnvFilter::to_string).ok());
    level_in(&directives.unwrap_or_default(), target)
}

/// Sets a target's own level, or with `None` takes it away.
pub fn set_log_level(target: &str, level: Option<LevelFilter>) {
    let edit = |filter: &mut EnvFilter| {
        *filter = EnvFilter::new(with_level(&filter.to_string(), target, level));
    };
    // It fails only once the subscriber is gone.
    FILTER.get().and_then(|it| it.modify(edit).ok());
}

fn target_and_level(directive: &str) -> (&str, &str) {
    directive.rsplit_once('=').unwrap_or(("", directive))
}

fn level_in(directives: &str, target: &str) -> LevelFilter {
    let covering = directives.split(',').map(target_and_level);
    let covering = covering.filter(|(prefix, _)| target.starts_with(prefix));
    let closest = covering.max_by_key(|(prefix, _)| prefix.len());
    closest
        .and_then(|it| it.1.parse().ok())
        .unwrap_or(LevelFilter::OFF)
}

fn with_level(directives: &str, target: &str, level: Option<LevelFilter>) -> String {
    let others = directives
        .split(',')
        .filter(|it| target_and_level(it).0 != target);
    let own = level.map(|level| match target {
        "" => level.to_string(),
        _ => format!("{target}={level}"),
    });
    Vec::from_iter(others.chain(own.as_deref())).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_follows_the_closest_level_that_is_set() {
        let start = EnvFilter::new("info,audit=info,warn,whittle::kafka=debug").to_string();
        let levels = |directives: &str| {
            let targets = ["", "audit", "whittle::kafka::server", "whittle::peer"];
            targets.map(|it| level_in(directives, it).to_string())
        };
        assert_eq!(levels(&start), ["warn", "info", "debug", "warn"]);
        let quiet = with_level(&start, "", Some(LevelFilter::ERROR));
        assert_eq!(levels(&quiet), ["error", "info", "debug", "error"]);
        let plain = with_level(&quiet, "whittle::kafka", None);
        assert_eq!(levels(&plain), ["error", "info", "error", "error"]);
    }
}
