//! What the engine's targets share.

use std::path::Path;

use whittle::internals::Target;

/// Writes the target's samples into its corpus, which is the first directory among the arguments.
pub fn plant(target: &Target) {
    let mut arguments = std::env::args().skip(1);
    let Some(corpus) = arguments.find(|argument| Path::new(argument).is_dir()) else {
        return;
    };
    for (n, sample) in (target.samples)().iter().enumerate() {
        std::fs::write(format!("{corpus}/sample-{n}"), sample).expect("a writable corpus");
    }
}
