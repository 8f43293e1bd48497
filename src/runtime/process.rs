//! What concerns the process as a whole: its signals and its limit on open files.

use std::io;

use glommio::signal::Signals;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const STOP_SIGNALS: [libc::c_int; 2] = [libc::SIGTERM, libc::SIGINT];

/// Keeps SIGTERM and SIGINT for [`stop_requested`]. Call it before any thread is started.
pub fn hold_stop_signals() -> io::Result<()> {
    Ok(glommio::signal::block(&STOP_SIGNALS)?)
}

/// Waits for SIGTERM or SIGINT, also one that arrived earlier.
pub async fn stop_requested() -> io::Result<()> {
    Signals::new(&STOP_SIGNALS)?.recv().await?;
    Ok(())
}

/// Raises the soft limit on open files to the hard one, and returns the limit now in force.
pub fn raise_open_file_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    // Where that is forbidden, the soft limit stays.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
