//! One transactional id in its coordinator's memory.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use super::{Transaction, TransactionError};
use crate::coordinator::{Now, Quota};
use crate::model::PartitionKey;
use crate::runtime::{AsyncMutex, Reservation};

const ID_BYTES: usize = 1024;
const PARTITION_BYTES: usize = 2 * size_of::<PartitionKey>();
/// A transaction of this many partitions is paid for with its id, so a full quota never refuses it.
const PREPAID_PARTITIONS: usize = 16;

/// Its state changes only while its turn is held.
pub(super) struct Slot {
    pub id: Rc<str>,
    pub turn: AsyncMutex,
    /// The connection on which the current transaction began.
    pub opened_on: Cell<u64>,
    pub is_lapsing: Cell<bool>,
    state: RefCell<Option<Transaction>>,
    /// When it lapses: the stored time of day, and the uptime that this came to when it was first
    /// seen. Only the uptime counts, so a step of the clock neither aborts it nor keeps it open.
    deadline: Cell<Option<(i64, Duration)>>,
    memory: RefCell<Reservation>,
}

impl Slot {
    pub fn new(id: &str, quota: &Quota) -> Rc<Self> {
        Rc::new(Self {
            id: id.into(),
            turn: AsyncMutex::default(),
            opened_on: Cell::default(),
            is_lapsing: Cell::default(),
            state: RefCell::default(),
            deadline: Cell::default(),
            memory: RefCell::new(quota.charge(Self::bytes(id, 0))),
        })
    }

    pub fn bytes(id: &str, partitions: usize) -> usize {
        ID_BYTES + id.len() + PARTITION_BYTES * partitions.saturating_sub(PREPAID_PARTITIONS)
    }

    pub fn charge_for(&self, partitions: usize) {
        let bytes = Self::bytes(&self.id, partitions);
        self.memory.borrow_mut().resize(bytes);
    }

    pub fn get(&self) -> Result<Transaction, TransactionError> {
        let state = self.look(Transaction::clone);
        state.ok_or(TransactionError::WrongProducer)
    }

    /// `None` until the id has a producer, and once it is forgotten.
    pub fn look<T>(&self, look: impl FnOnce(&Transaction) -> T) -> Option<T> {
        self.state.borrow().as_ref().map(look)
    }

    pub fn due(&self) -> Option<Duration> {
        self.deadline.get().map(|(_, uptime)| uptime)
    }

    pub fn set(&self, state: Option<Transaction>, now: Now) {
        let deadline = |state: &Transaction| match self.deadline.get() {
            Some(known @ (due_ms, _)) if due_ms == state.due_ms() => known,
            _ => (state.due_ms(), now.uptime + state.time_left(now.wall_ms)),
        };
        self.deadline.set(state.as_ref().map(deadline));
        self.charge_for(state.as_ref().map_or(0, |state| state.partitions.len()));
        self.state.replace(state);
    }
}
