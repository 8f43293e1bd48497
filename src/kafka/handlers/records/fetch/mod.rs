//! Fetch: one message to each shard, a wait if there is too little, and the records sent uncopied.

mod encode;
mod read;
mod round;
mod session;
mod share;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::FutureExt as _;
use kafka_protocol::messages::FetchRequest;

use self::encode::{Part, encode};
use self::round::{Plan, Round};
use self::session::{Entry, Session};
use self::share::Appetite;
pub use self::share::{Grant, Lanes};
use crate::kafka::Context;
use crate::kafka::server::transport::Close;
use crate::kafka::wire::reply::Reply;
use crate::model::{ApiError, ErrorCode};
use crate::partition::Fetched;
use crate::runtime::Budget;

/// A fetch with no room for its list of partitions cannot wait for records. If it finds none, its
/// answer is held back this long, so that the consumer does not spin.
const UNBUDGETED_DELAY: Duration = Duration::from_millis(100);
/// While records trickle towards `min_bytes`, they are counted again after ever longer rests.
const FIRST_REST: Duration = Duration::from_millis(1);
const LONGEST_REST: Duration = Duration::from_millis(50);

/// Each partition is looked up by its topic's name. No request for topics that can exist comes to this.
const MAX_NAME_BYTES: usize = 16 << 20;

type Outcome = Result<Fetched, ApiError>;

/// What a connection remembers between fetches.
#[derive(Default)]
pub struct State {
    session: Cell<Option<Session>>,
    fetches: Cell<usize>,
    pub appetite: Appetite,
}

impl State {
    /// The connection has written the answers that it had.
    pub fn note_written(&self, now: Duration) {
        self.appetite.note_written(now);
    }

    pub fn pack(&self) -> Packed {
        Packed(
            self.session.take().map(Session::pack),
            self.appetite.clone(),
        )
    }
}

/// A [`State`] on its way to another shard.
pub struct Packed(Option<Session<()>>, Appetite);

impl Packed {
    pub fn unpack(self, budget: &Rc<Budget>) -> State {
        State {
            session: Cell::new(self.0.and_then(|session| session.unpack(budget))),
            fetches: Cell::new(0),
            appetite: self.1,
        }
    }
}

/// What a request asks of its response as a whole.
#[derive(Clone, Copy)]
struct Terms {
    min_bytes: usize,
    max_bytes: usize,
    max_wait: Duration,
    committed_only: bool,
}

pub async fn fetch(context: &Context, body: Bytes) -> Result<Reply, Close> {
    let (server, state) = (&context.server, &context.fetch);
    let request: FetchRequest = context.decode_bulk(body).await?;
    let named = request
        .topics
        .iter()
        .map(|it| it.topic.len() * it.partitions.len());
    let forgotten = request.forgotten_topics_data.iter();
    let forgotten = forgotten.map(|it| it.topic.len() * it.partitions.len());
    if named.chain(forgotten).sum::<usize>() > MAX_NAME_BYTES {
        return Err(Close::Refused(
            "it fetches from topics whose names are far too long".into(),
        ));
    }
    let allowed_bytes = context
        .fetch_allowance()
        .min(server.config.limits.max_fetch_bytes);
    let mut terms = Terms {
        min_bytes: request.min_bytes.max(0) as usize,
        max_bytes: (request.max_bytes.max(0) as usize).min(allowed_bytes),
        max_wait: Duration::from_millis(request.max_wait_ms.max(0) as u64),
        committed_only: request.isolation_level == 1,
    };
    let previous = state.session.take();
    let mut session = match Session::resume(previous, request, context).await {
        Ok(session) => session,
        Err(error) => {
            let body = encode(context.version, context.refuse(&error), 0, Vec::new());
            return body.into_reply(context, server.memory.fetched.nothing());
        }
    };
    let mut delay = Duration::ZERO;
    match session.is_budgeted() {
        true => context.release_request(),
        false => delay = std::mem::take(&mut terms.max_wait).min(UNBUDGETED_DELAY),
    }
    let plan = Plan::new(context, session.entries(), terms).await;
    let (mut outcomes, memory) = poll(context, &plan, terms).await.into_outcomes(plan);
    context.pace().await;
    trim(session.entries(), &mut outcomes, terms.max_bytes);

    let is_empty = memory.bytes() == 0;
    let (id, mut parts) = (session.id(), Vec::new());
    for (entry, outcome) in session.tell(outcomes) {
        let outcome = outcome.map_err(|mut error| {
            if error.code == ErrorCode::KafkaStorageError && context.version <= 5 {
                error.code = ErrorCode::NotLeaderOrFollower;
            }
            context.refuse(&error)
        });
        parts.push(Part {
            topic: entry.topic,
            index: entry.index,
            outcome,
            lists_aborted: terms.committed_only,
        });
    }
    context.pace().await;
    state.session.set((id != 0).then_some(session));
    let reply = encode(context.version, 0, id, parts).into_reply(context, memory)?;
    if !is_empty {
        let now = server.scheduler().uptime();
        state.appetite.note_ready(reply.memory.bytes(), now);
    }
    if is_empty && terms.min_bytes > 0 && !delay.is_zero() {
        context.release_request();
        server.scheduler().sleep(delay).await;
    }
    Ok(reply)
}

/// Reads until there is enough, or the wait is over. No records are held while it waits.
async fn poll(context: &Context, plan: &Plan, terms: Terms) -> Round {
    let scheduler = context.server.scheduler();
    let deadline = scheduler.uptime() + terms.max_wait;
    let left = || deadline.saturating_sub(scheduler.uptime());
    let mut rest = FIRST_REST;
    loop {
        let mut round = plan.read(context).await;
        if round.is_enough(plan) || left().is_zero() {
            return round;
        }
        let had_records = round.drop_records();
        if had_records {
            scheduler.sleep(rest.min(left())).await;
            rest = LONGEST_REST.min(rest * 2);
        }
        let timeout = async {
            scheduler.sleep(left()).await;
            None
        };
        let news = async { Some(plan.await_change(context, &round).await) };
        match news.or(timeout).await {
            Some(Some(news)) if !had_records => {
                round.update(news);
                if round.is_enough(plan) {
                    return round;
                }
            }
            None if !had_records => return round,
            _ => {}
        }
    }
}

/// Holds the response to the client's limits, which shards that read at once cannot see whole.
/// The first partition with records may pass them, so that the consumer always gets on.
fn trim(entries: &[Entry], outcomes: &mut [Outcome], max_bytes: usize) {
    let mut total = 0;
    for (entry, outcome) in entries.iter().zip(outcomes) {
        let Ok(fetched) = outcome else { continue };
        let size = fetched.size_bytes;
        if total > 0 && (size > entry.max_bytes || total + size > max_bytes) {
            *fetched = read::nothing(fetched.marks);
        }
        total += fetched.size_bytes;
    }
}
