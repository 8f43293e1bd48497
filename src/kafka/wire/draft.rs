//! An answer that may be far larger than its request, encoded and charged one item at a time.
//!
//! As structs, such an answer would take several times its size, and would be built in one stretch.

use bytes::{Bytes, BytesMut};
use kafka_protocol::protocol::Encodable;

use super::reply::{Reply, put_length};
use crate::kafka::Context;
use crate::kafka::server::memory::OversizePermit;
use crate::kafka::server::transport::Close;
use crate::runtime::Reservation;

/// An answer this small waits for no room. The limit on connections bounds all such.
const UNCOUNTED_BYTES: usize = 2 << 10;
/// The answer is kept in pieces, so that it is never copied to make it longer.
const CHUNK_BYTES: usize = 32 << 10;

pub struct Draft<'a> {
    context: &'a Context,
    chunks: Vec<Bytes>,
    tail: BytesMut,
    size: usize,
    memory: Reservation,
    overdraft: Option<Reservation>,
    turn: Option<OversizePermit>,
}

/// The fields that follow a list.
#[must_use]
pub struct Rest(Bytes);

impl<'a> Draft<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self {
            context,
            chunks: Vec::new(),
            tail: BytesMut::new(),
            size: 0,
            memory: context.server.memory.answers.charge(0),
            overdraft: None,
            turn: None,
        }
    }

    /// Writes a message up to its list. `count` items must follow, and then the [`Rest`].
    pub async fn open<Item: Default, Message: Encodable>(
        &mut self,
        count: usize,
        around: impl Fn(Vec<Item>) -> Message,
    ) -> Result<Rest, Close> {
        let context = self.context;
        let encode = |items| {
            let mut out = Vec::new();
            let encoded = around(items).encode(&mut out, context.version);
            encoded.map(|()| out).map_err(|error| context.unfit(error))
        };
        // The two first differ in the last byte of the list's length, which counts from 1 if it is
        // a varint, and from 0 if it has four bytes.
        let (empty, single) = (encode(Vec::new())?, encode(vec![Item::default()])?);
        let last = empty.iter().zip(single).position(|(a, b)| *a != b);
        let last = last.expect("the message has the list in this version");
        let is_flexible = empty[last] == 1;
        let mut server = empty[..if is_flexible { last } else { last - 3 }].to_vec();
        put_length(&mut server, count, is_flexible);
        self.put(&server).await?;
        Ok(Rest(Bytes::from(empty).slice(last + 1..)))
    }

    pub async fn push(&mut self, item: &impl Encodable) -> Result<(), Close> {
        let context = self.context;
        let (version, unfit) = (context.version, |error| context.unfit(error));
        self.make_room(item.compute_size(version).map_err(unfit)?)
            .await?;
        item.encode(&mut self.tail, version).map_err(unfit)
    }

    pub async fn close(&mut self, Rest(rest): Rest) -> Result<(), Close> {
        self.put(&rest).await
    }

    /// Writes a whole message, making each item of its list only when the last has been written.
    pub async fn list<Item: Default + Encodable, Message: Encodable>(
        &mut self,
        around: impl Fn(Vec<Item>) -> Message,
        items: impl ExactSizeIterator<Item = Item>,
    ) -> Result<(), Close> {
        let rest = self.open(items.len(), around).await?;
        for item in items {
            self.push(&item).await?;
        }
        self.close(rest).await
    }

    pub fn finish(mut self) -> Result<Reply, Close> {
        let (head, server) = (
            self.context.start_frame(self.size, 0)?,
            &self.context.server,
        );
        self.memory.resize(self.size);
        if self.overdraft.is_some() || self.turn.is_some() {
            // The right to pass the budget lasts until the answer has been sent.
            let (answers, rights) = (server.memory.answers.clone(), (self.overdraft, self.turn));
            server.shard.spawn(async move {
                drop(answers.reserve(1).await);
                drop(rights);
            });
        }
        let body = self.chunks.into_iter().chain([self.tail.freeze()]);
        Ok(Reply {
            chunks: std::iter::once(head.freeze()).chain(body).collect(),
            memory: self.memory,
        })
    }

    async fn put(&mut self, bytes: &[u8]) -> Result<(), Close> {
        self.make_room(bytes.len()).await?;
        self.tail.extend_from_slice(bytes);
        Ok(())
    }

    /// One answer of each shard may pass the budget, and one of the process may pass it far.
    async fn make_room(&mut self, bytes: usize) -> Result<(), Close> {
        let (context, memory) = (self.context, &self.context.server.memory);
        context.pace().await;
        self.size += bytes;
        if self.size <= UNCOUNTED_BYTES {
            return Ok(());
        }
        context.check_oversize("answer", self.size)?;
        // Those who have the shard's right may be waiting for the turn that this request holds.
        if !context.holds_oversize_permit() {
            let (answers, growth) = (&memory.answers, self.size - self.memory.bytes());
            let is_oversize = self.size > memory.inflated_bytes();
            // It is never filled to the brim, so that those who wait here cannot keep it spent.
            let fits = answers.used() + growth < answers.capacity();
            if (is_oversize || !fits) && self.overdraft.is_none() {
                self.overdraft = Some(memory.overdraft.reserve(1).await);
            }
            if is_oversize && self.turn.is_none() {
                self.turn = Some(context.take_oversize_permit().await?);
            }
        }
        self.memory.resize(self.size);
        if self.tail.len() + bytes > self.tail.capacity() {
            let next = BytesMut::with_capacity(self.size.min(CHUNK_BYTES).max(bytes));
            self.chunks
                .push(std::mem::replace(&mut self.tail, next).freeze());
        }
        Ok(())
    }
}
