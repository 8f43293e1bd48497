//! The budgets of one shard's requests and responses.
//!
//! Each kind has its own, so that a flood of one cannot starve the others, and so that no request
//! waits for a budget that it already holds.

use std::cell::{Cell, RefCell};

use std::rc::Rc;

use super::slow_clients::SlowClientPolicy;
use crate::kafka::Server;
use crate::kafka::handlers::records::fetch::Lanes;
use crate::model::ShardId;
use crate::runtime::{Budget, Reservation};

const SMALL_REQUEST_BYTES: usize = 64 << 10;
const SURVEYS_AT_ONCE: usize = 2;
/// What a request costs besides its bytes: its task, its messages and its answer.
const REQUEST_OVERHEAD_BYTES: usize = 1 << 10;

/// One shard's share of the process's memory, for its connections.
#[derive(Clone, Copy, Debug)]
pub struct NetworkMemory {
    pub bytes: usize,
    /// What the connections themselves may take, with all that they can borrow.
    pub connection_bytes: usize,
}

impl NetworkMemory {
    /// An idle connection without TLS.
    pub const PER_CONNECTION: usize = 6 << 10;
}

pub struct Memory {
    pub small_requests: Rc<Budget>,
    pub large_requests: Rc<Budget>,
    /// Requests with thousands of fields, which take far more room decoded than on the wire.
    pub decoded: Rc<Budget>,
    /// The partition lists of fetch sessions, and of fetches that wait.
    pub sessions: Rc<Budget>,
    /// Records on their way to consumers.
    pub fetched: Lanes,
    /// All other responses.
    pub answers: Rc<Budget>,
    /// The right of one request to make more than it has room for, such as a large answer.
    pub overdraft: Rc<Budget>,
    /// Places for requests whose answers may be of any size, however small they are themselves.
    pub surveys: Rc<Budget>,
    /// The room for connections that this shard adds to the process's.
    pub connection_bytes: usize,
    pub patience: SlowClientPolicy,
    /// On shard 0: the process's one [`OversizePermit`], and who has it.
    turn: Rc<Budget>,
    turn_holder: RefCell<Option<(Ticket, Reservation)>>,
    last_ticket: Cell<u64>,
}

impl Memory {
    pub fn new(memory: NetworkMemory) -> Self {
        let bytes = memory.bytes;
        let share = |percent: usize| Budget::new(bytes / 100 * percent);
        Self {
            small_requests: share(10),
            large_requests: share(35),
            decoded: share(5),
            sessions: share(10),
            fetched: Lanes::new(bytes / 100 * 35),
            answers: share(5),
            connection_bytes: memory.connection_bytes,
            overdraft: Budget::new(1),
            surveys: Budget::new(SURVEYS_AT_ONCE),
            patience: SlowClientPolicy::default(),
            turn: Budget::new(1),
            turn_holder: RefCell::default(),
            last_ticket: Cell::new(0),
        }
    }

    /// What the shard may inflate at any time. More takes the process's [`OversizePermit`].
    pub fn inflated_bytes(&self) -> usize {
        (self.large_requests.capacity() / 3).max(2 << 20)
    }

    /// Each kind's budgets, under its name in the metrics.
    pub fn budgets(&self) -> [(&'static str, Vec<&Budget>); 6] {
        [
            ("small_requests", vec![&self.small_requests]),
            ("large_requests", vec![&self.large_requests]),
            ("decoded", vec![&self.decoded]),
            ("sessions", vec![&self.sessions]),
            ("fetched", self.fetched.budgets().into()),
            ("answers", vec![&self.answers]),
        ]
    }
}

/// The room that one request's bytes take.
pub enum MemoryPermit {
    /// A tiny request that is alone on its connection. The limit on connections bounds all such.
    Uncounted,
    Reserved(Reservation),
    Oversize(OversizePermit),
}

impl MemoryPermit {
    /// Waits for room for a request of `bytes`.
    pub async fn reserve(server: &Rc<Server>, bytes: usize) -> Self {
        let lane = match bytes <= SMALL_REQUEST_BYTES {
            true => &server.memory.small_requests,
            false => &server.memory.large_requests,
        };
        if bytes > lane.capacity().max(SMALL_REQUEST_BYTES) {
            return Self::Oversize(OversizePermit::take(server).await);
        }
        Self::Reserved(lane.reserve(bytes + REQUEST_OVERHEAD_BYTES).await)
    }

    /// Whether another request waits for this room.
    pub async fn is_wanted(&self) -> bool {
        match self {
            Self::Uncounted => false,
            Self::Reserved(reservation) => reservation.budget().is_contended(),
            Self::Oversize(turn) => OversizePermit::is_wanted(&turn.server).await,
        }
    }
}

type Ticket = (ShardId, u64);

/// The right to the one buffer, for the whole process, that is too large for any shard's budget.
pub struct OversizePermit {
    server: Rc<Server>,
    ticket: Ticket,
}

impl OversizePermit {
    pub async fn take(server: &Rc<Server>) -> Self {
        let last = &server.memory.last_ticket;
        last.set(last.get() + 1);
        let ticket = (server.shard.id(), last.get());
        // Made first, since a caller may give up after the turn has been granted.
        let turn = Self {
            server: server.clone(),
            ticket,
        };
        let wait = async move |keeper: Rc<Server>| {
            let memory = &keeper.memory;
            let turn = memory.turn.reserve(1).await;
            memory.turn_holder.replace(Some((ticket, turn)));
        };
        server.shard.call(ShardId(0), wait).await;
        turn
    }

    pub async fn is_wanted(server: &Server) -> bool {
        let ask = async |keeper: Rc<Server>| keeper.memory.turn.is_contended();
        server.shard.call(ShardId(0), ask).await
    }
}

impl Drop for OversizePermit {
    fn drop(&mut self) {
        let ticket = self.ticket;
        self.server
            .shard
            .post(ShardId(0), move |keeper: Rc<Server>| {
                let mut holder = keeper.memory.turn_holder.borrow_mut();
                holder.take_if(|(held_by, _)| *held_by == ticket);
            });
    }
}
