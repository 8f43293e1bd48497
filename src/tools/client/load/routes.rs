//! One thread's view of who leads what, refreshed after errors.

use std::sync::atomic::Ordering::Relaxed;

use super::shared::{Shared, nanos};
use crate::model::NodeId;
use crate::tools::client::cluster::RETRY_PAUSE;
use crate::tools::client::connection::Connection;
use crate::tools::client::{Client, ClientError, Result, TopicLayout};

pub struct Routes<'a> {
    pub client: Client,
    shared: &'a Shared<'a>,
    topics: Vec<TopicLayout>,
    /// When to ask again, after something failed.
    refresh_ns: Option<u64>,
    /// Nodes that are not dialled again until then.
    unreachable: Vec<NodeId>,
    last_error: Option<ClientError>,
}

impl<'a> Routes<'a> {
    pub fn new(client: Client, shared: &'a Shared<'a>) -> Self {
        Self {
            client,
            shared,
            topics: shared.topics.clone(),
            refresh_ns: None,
            unreachable: Vec::new(),
            last_error: None,
        }
    }

    /// The node to send to, unless there is none to be had before the next refresh.
    pub fn leader(&mut self, topic: usize, partition: usize) -> Option<NodeId> {
        let partition = self.topics[topic].partitions.get(partition);
        let leader = partition.and_then(|partition| partition.leader);
        if leader.is_none() {
            self.doubt();
        }
        leader.filter(|node| !self.unreachable.contains(node))
    }

    pub fn dial(&mut self, node: NodeId) -> Result<Option<Connection>> {
        match self.client.dial(node) {
            Ok(connection) => Ok(Some(connection)),
            Err(error) => {
                self.unreachable.push(node);
                self.absorb(error).map(|_| None)
            }
        }
    }

    /// Passes on an error that is final. For any other, gives the time to try again.
    pub fn absorb(&mut self, error: ClientError) -> Result<u64> {
        if !error.is_retriable() {
            return Err(error);
        }
        self.shared.retries.fetch_add(1, Relaxed);
        self.last_error = Some(error);
        Ok(self.doubt())
    }

    pub fn refresh_if_due(&mut self, now_ns: u64) -> Result<()> {
        if self.refresh_ns.take_if(|due| *due <= now_ns).is_none() {
            return Ok(());
        }
        self.unreachable.clear();
        let names: Vec<_> = self.topics.iter().map(|topic| topic.name.clone()).collect();
        match self.client.layouts_once(Some(&names)) {
            Ok(topics) => self.topics = topics,
            Err(error) => drop(self.absorb(error)?),
        }
        Ok(())
    }

    /// The error for a client that has made no progress within the timeout.
    pub fn give_up(&mut self, what: &str) -> ClientError {
        let timeout = humantime::format_duration(self.shared.timeout);
        let cause = self.last_error.take();
        let cause = cause.map_or(String::new(), |error| format!("; the last error: {error}"));
        ClientError::Failed(format!("{what} for {timeout} (see --timeout){cause}"))
    }

    fn doubt(&mut self) -> u64 {
        let soon = || self.shared.now_ns() + nanos(RETRY_PAUSE);
        *self.refresh_ns.get_or_insert_with(soon)
    }
}
