//! Bounds the memory that clients can make a shard's coordinators hold.

use std::rc::Rc;
use std::time::Duration;

use crate::model::Excerpt;
use crate::runtime::{Budget, Counter, LogLimiter, Reservation};

/// A [`Budget`] that nobody waits for: what does not fit is refused.
pub struct Quota {
    subject: &'static str,
    budget: Rc<Budget>,
    refusals: Counter,
    warnings: LogLimiter,
}

impl Quota {
    pub fn new(subject: &'static str, limit_bytes: usize) -> Rc<Self> {
        Rc::new(Self {
            subject,
            budget: Budget::new(limit_bytes),
            refusals: Counter::default(),
            warnings: LogLimiter::default(),
        })
    }

    /// Whether `name` may grow by this much. What needs no more memory is never refused.
    pub fn admits(&self, name: &str, growth_bytes: usize, now: Duration) -> bool {
        if growth_bytes == 0 || self.used_bytes() + growth_bytes <= self.limit_bytes() {
            return true;
        }
        self.refusals.add(1);
        // These APIs carry no message, so the log is the only place for the cause.
        if self.warnings.admit(now).is_some() {
            tracing::warn!(
                "refused {}: this shard's {} bytes for {} are used up; \
                 raise --memory, or use fewer",
                Excerpt(name),
                self.limit_bytes(),
                self.subject,
            );
        }
        false
    }

    /// It never fails, since what is in the log must be loaded even if the limit has shrunk.
    pub fn charge(&self, bytes: usize) -> Reservation {
        self.budget.charge(bytes)
    }

    pub fn used_bytes(&self) -> usize {
        self.budget.used()
    }

    pub fn limit_bytes(&self) -> usize {
        self.budget.capacity()
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.get()
    }
}
