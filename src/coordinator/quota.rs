//! Bounds the memory that clients can make a shard's coordinators hold.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use crate::model::Excerpt;
use crate::runtime::LogLimiter;

pub struct Quota {
    subject: &'static str,
    limit_bytes: usize,
    used_bytes: Cell<usize>,
    refusals: Cell<u64>,
    warnings: LogLimiter,
}

/// A part of a quota, which is given back when dropped.
pub struct Charge {
    quota: Rc<Quota>,
    bytes: usize,
}

impl Quota {
    pub fn new(subject: &'static str, limit_bytes: usize) -> Rc<Self> {
        Rc::new(Self {
            subject,
            limit_bytes,
            used_bytes: Cell::new(0),
            refusals: Cell::new(0),
            warnings: LogLimiter::default(),
        })
    }

    /// Whether `name` may grow by this much. What needs no more memory is never refused.
    pub fn admits(&self, name: &str, growth_bytes: usize, now: Duration) -> bool {
        if growth_bytes == 0 || self.used_bytes.get() + growth_bytes <= self.limit_bytes {
            return true;
        }
        self.refusals.set(self.refusals.get() + 1);
        // These APIs carry no message, so the log is the only place for the cause.
        if self.warnings.admit(now).is_some() {
            tracing::warn!(
                "refused {}: this shard's {} bytes for {} are used up; \
                 raise --memory, or use fewer",
                Excerpt(name),
                self.limit_bytes,
                self.subject,
            );
        }
        false
    }

    /// It never fails, since what is in the log must be loaded even if the limit has shrunk.
    pub fn charge(self: &Rc<Self>, bytes: usize) -> Charge {
        self.used_bytes.set(self.used_bytes.get() + bytes);
        Charge {
            quota: self.clone(),
            bytes,
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.get()
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.get()
    }
}

impl Charge {
    pub fn set(&mut self, bytes: usize) {
        let used = &self.quota.used_bytes;
        used.set(used.get() - self.bytes + bytes);
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
