//! Moves a connection to the shard that it mostly talks to, so that its requests cross no cores.
//!
//! It moves between two requests, with nothing under way. One with TLS stays where it is.

use std::cell::Cell;
use std::net::TcpStream;
use std::rc::Rc;

use super::connection::Connection;
use super::session::Session;
use crate::kafka::Server;
use crate::kafka::handlers::records::fetch;
use crate::model::ShardId;
use crate::security::Principal;

/// Each try needs twice the lead of the last, so that a client that keeps changing costs few.
const FIRST_LEAD: u32 = 16;
const MISS_PENALTY: u32 = 4;

/// Where one connection's produces and fetches have lately gone.
#[derive(Default)]
pub struct Affinity {
    favourite: Cell<Option<ShardId>>,
    lead: Cell<u32>,
    tries: Cell<u32>,
}

/// All of a connection that goes with it to another shard.
pub struct Luggage {
    principal: Principal,
    session: Session,
    fetch: fetch::Packed,
    tries: u32,
}

/// A connection that has left its shard.
pub struct Move {
    pub to: ShardId,
    pub stream: TcpStream,
    /// What has been read of its next request.
    pub staged: Vec<u8>,
    pub luggage: Luggage,
}

/// On shard 0: how many connections each shard serves.
pub struct Census(Box<[Cell<usize>]>);

impl Affinity {
    /// Notes a request, by the shards of its partitions.
    pub fn note(&self, mut shards: impl Iterator<Item = ShardId>) {
        let only = shards.next().filter(|&first| shards.all(|it| it == first));
        match (
            only.is_some() && only == self.favourite.get(),
            self.lead.get(),
        ) {
            (true, lead) => self.lead.set(lead.saturating_add(1)),
            (false, lead @ 2..) => self.lead.set(lead.saturating_sub(MISS_PENALTY)),
            (false, _) => {
                self.favourite.set(only);
                self.lead.set(1);
            }
        }
    }

    /// The shard to try for now, if any.
    fn try_for(&self, here: ShardId) -> Option<ShardId> {
        let needed = FIRST_LEAD << self.tries.get().min(12);
        self.lead.update(|lead| lead.min(needed));
        let is_due = |&to: &ShardId| to != here && self.lead.get() == needed;
        let to = self.favourite.get().filter(is_due)?;
        self.tries.update(|tries| tries.saturating_add(1));
        self.lead.set(1);
        Some(to)
    }
}

impl Census {
    pub fn new(shards: usize) -> Self {
        Self(vec![Cell::new(0); shards].into())
    }

    pub fn add(&self, shard: ShardId) {
        self.0[shard.0].update(|count| count + 1);
    }

    pub fn remove(&self, shard: ShardId) {
        // A connection that is closed just as it is allowed to move is taken off the wrong shard.
        self.0[shard.0].update(|count| count.saturating_sub(1));
    }

    /// A shard takes a quarter more than its part of `all`, so that one partition cannot draw everyone to it.
    fn allows(&self, from: ShardId, to: ShardId, all: usize) -> bool {
        let has_room = self.0[to.0].get() <= all * 5 / 4 / self.0.len();
        if has_room {
            self.remove(from);
            self.add(to);
        }
        has_room
    }
}

impl Connection {
    /// A shard where it would be better off. Each is given once.
    pub(super) fn better_shard(&self) -> Option<ShardId> {
        let may_move = !self.listener().tls && !self.share.is_used();
        may_move.then(|| self.affinity.try_for(self.server.shard.id()))?
    }

    /// With no request under way. If it says yes, the connection is counted as moved.
    pub(super) async fn may_move(&self, to: ShardId) -> bool {
        let (shard, now) = (&self.server.shard, self.server.scheduler().uptime());
        if !self.producers.borrow().is_blank(now) || self.throttling.is_due() {
            return false;
        }
        let from = shard.id();
        let ask = async move |keeper: Rc<Server>| {
            (keeper.census).allows(from, to, keeper.open_connections.get())
        };
        shard.call(ShardId(0), ask).await
    }

    pub(super) fn pack(&self) -> Luggage {
        Luggage {
            principal: self.principal.borrow().clone(),
            session: self.session.take(),
            fetch: self.fetch.pack(),
            tries: self.affinity.tries.get(),
        }
    }

    pub(super) fn unpack(&mut self, luggage: Luggage) {
        *self.principal.get_mut() = luggage.principal;
        self.session = luggage.session;
        self.fetch = luggage.fetch.unpack(&self.server.memory.sessions);
        self.affinity.tries.set(luggage.tries);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After which requests a connection on shard 0 tries to move.
    fn tries(requests: impl IntoIterator<Item = &'static [usize]>) -> Vec<usize> {
        let affinity = Affinity::default();
        let tries = |shards: &[usize]| {
            affinity.note(shards.iter().copied().map(ShardId));
            affinity.try_for(ShardId(0)).is_some()
        };
        let outcomes = requests.into_iter().map(tries).zip(1..);
        Vec::from_iter(outcomes.filter_map(|(has_tried, n)| has_tried.then_some(n)))
    }

    #[test]
    fn only_a_connection_that_keeps_to_another_shard_tries_and_ever_more_rarely() {
        assert_eq!(tries([&[1, 1][..]; 120]), [16, 47, 110]);
        assert_eq!(tries([&[0][..]; 120]), [0; 0]);
        assert_eq!(tries([&[1, 2][..]; 120]), [0; 0]);
        assert_eq!(tries([&[1][..], &[1], &[2]].repeat(99)), [0; 0]);
    }

    #[test]
    fn one_shard_never_gets_all_connections() {
        let census = Census::new(4);
        (0..32).for_each(|n| census.add(ShardId(n % 4)));
        let moved = (0..8).filter(|_| census.allows(ShardId(1), ShardId(0), 32));
        assert_eq!(moved.count(), 3);
    }
}
