//! Brings followers that are behind what they lack, at a rate and within a shard's memory.
//!
//! The rate holds only for a follower's *backlog*: what was in the log when it came in touch.
//! What is written later would have been sent anyway, so a copy ends however low the rate is.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use raft::{Raft, StateRole};

use super::group::{Core, Group};
use super::{Members, raft_id};
use crate::model::{LogIndex, NodeId};
use crate::runtime::{AsyncMutex, Budget, Reservation, Scheduler, Signal, within};
use crate::storage::{Frames, Seek};

/// For what is read, and not yet queued for a peer.
const SENDING_BYTES: usize = 5 << 20;
/// For the catch-ups that this shard runs, which also bounds their number.
const PULLING_BYTES: usize = 8 << 20;
/// Each source has a rate of its own, so none may take all the memory while others stand idle.
const PULLS_PER_SOURCE: usize = 2;
/// For the entries that leaders have sent, until they are durable. Writing them takes as much again.
const RECEIVED_BYTES: usize = 6 << 20;
/// Below the size at which the log would read ahead, past the throttle.
const READ_BYTES: usize = 500 << 10;
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);

/// One shard's.
pub struct Backlogs {
    scheduler: Rc<dyn Scheduler>,
    bytes_per_second: Cell<u64>,
    rate_changed: Signal,
    /// The uptime by which all that was sent has been paid for.
    paid_until: Cell<Duration>,
    next_to_send: AsyncMutex,
    sending: Rc<Budget>,
    pulling: Rc<Budget>,
    places: RefCell<BTreeMap<NodeId, Rc<Budget>>>,
    /// Lets one more catch-up run, so that the broker's own state waits for no topic.
    pulling_internal: Rc<Budget>,
    pub(super) received: Rc<Budget>,
}

/// A catch-up's turn to run, which ends when this is dropped.
pub struct PullTurn {
    pub memory: Reservation,
    _place: Option<Reservation>,
}

impl Backlogs {
    /// All that it can use.
    pub const MAX_BYTES: usize = SENDING_BYTES + PULLING_BYTES + 2 * RECEIVED_BYTES;

    /// Makes do with this much, by doing less at a time.
    pub fn limit_memory(&self, bytes: usize) {
        for budget in [&self.sending, &self.pulling, &self.received] {
            budget.shrink_to(budget.capacity() * bytes.min(Self::MAX_BYTES) / Self::MAX_BYTES);
        }
    }

    pub(super) fn new(scheduler: Rc<dyn Scheduler>, bytes_per_second: u64) -> Self {
        Self {
            scheduler,
            bytes_per_second: Cell::new(bytes_per_second.max(1)),
            rate_changed: Signal::default(),
            paid_until: Cell::default(),
            next_to_send: AsyncMutex::default(),
            sending: Budget::new(SENDING_BYTES),
            pulling: Budget::new(PULLING_BYTES),
            places: RefCell::default(),
            pulling_internal: Budget::new(0),
            received: Budget::new(RECEIVED_BYTES),
        }
    }

    /// Waits for the memory to read something for a follower. A read of a backlog first waits
    /// until those before it are paid for, and holds nothing meanwhile.
    pub async fn reserve_to_send(&self, bytes: usize, is_backlog: bool) -> Reservation {
        if !is_backlog {
            return self.sending.reserve(bytes).await;
        }
        let _turn = self.next_to_send.lock().await;
        while let Some(rest) = self.paid_until.get().checked_sub(self.scheduler.uptime()) {
            let rate = self.bytes_per_second.get();
            let is_changed = || (self.bytes_per_second.get() != rate).then_some(());
            within(&self.scheduler, rest, self.rate_changed.until(is_changed)).await;
        }
        self.sending.reserve(bytes).await
    }

    /// What is still to be paid for is paid at the new rate.
    pub fn set_rate(&self, bytes_per_second: u64) {
        let (new, now) = (bytes_per_second.max(1), self.scheduler.uptime());
        let old = self.bytes_per_second.replace(new);
        if old != new {
            let rest = self.paid_until.get().saturating_sub(now);
            self.paid_until
                .set(now + rest.mul_f64(old as f64 / new as f64));
            self.rate_changed.notify();
        }
    }

    /// Counts bytes of a backlog against the rate.
    pub fn pay(&self, bytes: usize) {
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second.get() as f64);
        let now = self.scheduler.uptime();
        self.paid_until.update(|until| until.max(now) + cost);
    }

    /// Waits until a catch-up from this source may run.
    pub async fn take_turn(&self, source: NodeId, is_internal: bool, bytes: usize) -> PullTurn {
        if is_internal {
            let memory = self.pulling_internal.reserve(bytes).await;
            return PullTurn {
                memory,
                _place: None,
            };
        }
        let new = || Budget::new(PULLS_PER_SOURCE);
        let places = (self.places.borrow_mut().entry(source).or_insert_with(new)).clone();
        let _place = Some(places.reserve(1).await);
        let memory = self.pulling.reserve(bytes).await;
        PullTurn { memory, _place }
    }

    /// For what a part that has arrived takes beyond the memory of its turn.
    pub fn charge_pulled(&self, bytes: usize) -> Reservation {
        self.pulling.charge(bytes)
    }

    /// Whether more entries may be read from the network.
    pub fn has_room_to_receive(&self) -> bool {
        self.received.used() < self.received.capacity()
    }

    pub fn used_bytes(&self) -> usize {
        let budgets = [
            &self.sending,
            &self.pulling,
            &self.pulling_internal,
            &self.received,
        ];
        budgets.iter().map(|budget| budget.used()).sum()
    }
}

impl Group {
    /// Whether this entry was in the log before the follower came in touch, or lost its files.
    pub fn is_backlog(&self, follower: NodeId, index: LogIndex) -> bool {
        self.core.borrow().is_backlog(follower, index)
    }

    /// Whether the follower has all that was committed a moment ago, or is no concern of this replica's.
    pub fn is_keeping_up(&self, follower: NodeId) -> bool {
        let core = self.core.borrow();
        let lead = core.lead.as_ref();
        lead.is_none_or(|lead| core.matched(follower) >= lead.sync_goal)
    }

    /// Reads from disk what a lagging follower needs next.
    pub(super) fn fetch_wanted(self: &Rc<Self>, core: &mut Core) {
        core.raft.mut_store().throttled_through = core.learners_backlog_end();
        let Some(first) = core.raft.store().wanted.take() else {
            return;
        };
        if std::mem::replace(&mut core.is_fetching, true) {
            return;
        }
        let others = core.members.all().filter(|&node| node != self.host.node);
        let mut wanting = others.filter(|&node| core.next_index(node) == Some(first.0));
        let is_backlog = !wanting.any(|node| !core.is_backlog(node, first));
        let fetch = self.clone().fetch(first, core.raft.term, is_backlog);
        self.spawn(fetch);
    }

    async fn fetch(self: Rc<Self>, first: LogIndex, term: u64, is_backlog: bool) {
        let backlogs = &self.host.backlogs;
        // A read goes on to the end of a stretch of the index.
        let mut memory = backlogs.reserve_to_send(2 * READ_BYTES, is_backlog).await;
        if !self.is_open() {
            return;
        }
        let frames = match self.log.read(Seek::Index(first), READ_BYTES).await {
            Ok(frames) => frames,
            Err(error) => {
                memory.resize(0);
                self.core.borrow_mut().read_error = Some(error);
                self.host.scheduler.sleep(REST_AFTER_FAILURE).await;
                Frames::default()
            }
        };
        memory.resize(frames.size_bytes());
        backlogs.pay(frames.size_bytes() * usize::from(is_backlog));
        self.step(|core| {
            core.is_fetching = false;
            if (core.raft.term, core.raft.state) == (term, StateRole::Leader) {
                core.send_fetched(frames);
            }
        });
    }
}

impl Core {
    fn is_backlog(&self, follower: NodeId, index: LogIndex) -> bool {
        let lead = self.lead.as_ref();
        let end = lead.and_then(|lead| lead.followers.get(&follower)?.backlog_end);
        end.is_none_or(|end| index.0 <= end)
    }

    /// The last entry that every voter has, and that is in the backlog of every learner.
    fn learners_backlog_end(&self) -> LogIndex {
        let Members {
            voters, learners, ..
        } = &self.members;
        let Some(lead) = self.lead.as_ref().filter(|_| !learners.is_empty()) else {
            return LogIndex(0);
        };
        let ends = (learners.iter()).filter_map(|node| lead.followers.get(node)?.backlog_end);
        let held = voters.iter().map(|&node| self.matched(node));
        LogIndex(ends.chain(held).min().unwrap_or(0))
    }

    fn next_index(&self, node: NodeId) -> Option<u64> {
        Some(self.raft.prs().get(raft_id(node))?.next_idx)
    }

    fn send_fetched(&mut self, frames: Frames) {
        let Some(first) = frames.headers().next().map(|frame| frame.index.0) else {
            return;
        };
        self.raft.mut_store().fetched = frames;
        let last_index = self.raft.raft_log.last_index();
        for id in self.members.all().map(raft_id) {
            let next_of = |raft: &Raft<_>| raft.prs().get(id).map(|progress| progress.next_idx);
            while let Some(next) = next_of(&self.raft)
                && id != self.raft.id
                && (first..=last_index).contains(&next)
            {
                self.raft.send_append(id);
                if next_of(&self.raft) == Some(next) {
                    break;
                }
            }
        }
        self.raft.mut_store().fetched = Frames::default();
    }
}
