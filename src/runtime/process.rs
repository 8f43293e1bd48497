//! What concerns the process as a whole: its signals and its limit on open files.

use std::io;

use glommio::signal::Signals;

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
pub fn raise_open_file_limit() -> io::Result<u64> {
    let mut limit = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    // SAFETY: the pointer is to a live `rlimit`.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let soft = std::mem::replace(&mut limit.rlim_cur, limit.rlim_max);
    // SAFETY: as above.
    let raised = unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) } == 0;
    Ok(if raised { limit.rlim_max } else { soft })
}
