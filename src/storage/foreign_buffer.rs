//! Lends memory that must be freed on its own thread to any shard, as `Bytes`.
//!
//! glommio reads into buffers that are not `Send`. Copying one costs as much as sending it, so
//! the buffer stays here, and only its address travels.

use std::mem::ManuallyDrop;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::ThreadId;

use bytes::Bytes;
use glommio::io::ReadResult;

thread_local! {
    /// Loans that ended on another thread. If this one ends first, they leak instead.
    static RETURNS: (ThreadId, Sender<Held>, Receiver<Held>) = {
        let (sender, receiver) = channel();
        (std::thread::current().id(), sender, receiver)
    };
}

/// Dropping it anywhere leaks the buffer. Only its own thread takes the buffer out.
struct Held(ManuallyDrop<ReadResult>);

struct Loan {
    bytes: *const [u8],
    held: Option<Held>,
    home: ThreadId,
    returns: Sender<Held>,
}

// SAFETY: on another thread a `Held` is only moved. Its reference counts are never touched there.
unsafe impl Send for Held {}

// SAFETY: `bytes` points to heap memory that `held` keeps alive, and that nothing writes to.
unsafe impl Send for Loan {}

pub fn lend(read: ReadResult) -> Bytes {
    RETURNS.with(|(home, returns, _)| {
        Bytes::from_owner(Loan {
            bytes: std::ptr::from_ref(&*read),
            held: Some(Held(ManuallyDrop::new(read))),
            home: *home,
            returns: returns.clone(),
        })
    })
}

/// Frees this thread's buffers that other threads have finished with.
pub fn collect() {
    RETURNS.with(|(_, _, returned)| {
        for held in returned.try_iter() {
            drop(ManuallyDrop::into_inner(held.0));
        }
    });
}

impl AsRef<[u8]> for Loan {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the buffer lives until this is dropped, and does not move when its handle does.
        unsafe { &*self.bytes }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let Some(held) = self.held.take() else { return };
        if std::thread::current().id() == self.home {
            drop(ManuallyDrop::into_inner(held.0));
        } else {
            // This fails only once the shard has ended, and the process with it.
            let _ = self.returns.send(held);
        }
    }
}
