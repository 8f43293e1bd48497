//! Collects what the engine and the workload log on this thread.

use std::cell::RefCell;
use std::fmt::Write;
use std::sync::Once;

use tracing::field::Field;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

thread_local! {
    static LINES: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Starts with no lines.
pub fn start() {
    // A subscriber for one thread would race with other tests over which events are enabled.
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let subscriber = tracing_subscriber::registry().with(Collector);
        tracing::subscriber::set_global_default(subscriber).expect("no other subscriber");
    });
    LINES.set(Some(Vec::new()));
}

pub fn note(line: String) {
    LINES.with_borrow_mut(|lines| lines.iter_mut().for_each(|lines| lines.push(line.clone())));
}

/// Gives a test of whether a line with these words has been noted since this call.
pub fn watch(words: &'static str) -> impl Fn() -> bool {
    let start = LINES.with_borrow(|lines| lines.as_ref().map_or(0, Vec::len));
    move || {
        LINES.with_borrow(|lines| {
            let mut later = lines.iter().flatten().skip(start);
            later.any(|line| line.contains(words))
        })
    }
}

/// The lines since they were last taken.
pub fn take() -> Vec<String> {
    LINES.replace(Some(Vec::new())).unwrap_or_default()
}

struct Collector;

impl<S: tracing::Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &tracing::Event, _: Context<S>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        note(line);
    }
}
