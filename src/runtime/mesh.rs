//! Calls between shards, over one glommio channel for each ordered pair.
//!
//! Messages from one shard to another arrive in the order sent. Sending never waits: what does not
//! fit in a channel queues at the sender, bounded by the budgets of the requests that cause it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures_util::FutureExt;
use futures_util::future::{LocalBoxFuture, join, join_all};
use glommio::channels::shared_channel::{
    ConnectedReceiver, ConnectedSender, SharedReceiver, SharedSender, new_bounded,
};
use glommio::{GlommioError, ResourceType, Task};
use rustc_hash::FxHashMap;

use super::Shard;
use crate::model::ShardId;

/// The caller, and its number for the call.
type CallId = (ShardId, u64);

const CHANNEL_MESSAGES: usize = 256;

type Value = Box<dyn Any + Send>;
pub(super) type Start = Box<dyn FnOnce(&Shard) -> LocalBoxFuture<'static, Value> + Send>;

pub(super) enum Message {
    Call(u64, Start),
    Reply(u64, Value),
    Cancel(u64),
    Post(Box<dyn FnOnce(&Shard) + Send>),
}

// SAFETY: a message is only ever moved, into a channel and out of it, so no two threads hold a
// reference to one. glommio asks for `Sync` because its channel's buffer is behind an `Arc`.
unsafe impl Sync for Message {}

/// One shard's ends of the channels, by peer, before they are bound to its executor.
#[derive(Default)]
pub(super) struct Ends {
    senders: Vec<(ShardId, SharedSender<Message>)>,
    receivers: Vec<(ShardId, SharedReceiver<Message>)>,
}

impl Ends {
    pub fn for_shards(count: usize) -> Vec<Self> {
        let mut all: Vec<Self> = (0..count).map(|_| Self::default()).collect();
        for from in 0..count {
            for to in (0..count).filter(|to| *to != from) {
                let (sender, receiver) = new_bounded(CHANNEL_MESSAGES);
                all[from].senders.push((ShardId(to), sender));
                all[to].receivers.push((ShardId(from), receiver));
            }
        }
        all
    }

    /// Waits until every peer has connected too.
    pub async fn connect(self) -> (Mesh, Vec<(ShardId, ConnectedReceiver<Message>)>) {
        let senders = self.senders.into_iter().map(async |(to, sender)| {
            let link = Link {
                sender: sender.connect().await,
                overflow: RefCell::default(),
                draining: Cell::new(false),
            };
            (to, Rc::new(link))
        });
        let receivers = self.receivers.into_iter();
        let receivers = receivers.map(async |(from, receiver)| (from, receiver.connect().await));
        let (links, receivers) = join(join_all(senders), join_all(receivers)).await;
        let mesh = Mesh {
            links: links.into_iter().collect(),
            ..Mesh::default()
        };
        (mesh, receivers)
    }
}

struct Link {
    sender: ConnectedSender<Message>,
    overflow: RefCell<VecDeque<Message>>,
    draining: Cell<bool>,
}

impl Link {
    fn send(self: &Rc<Self>, message: Message) {
        if self.draining.get() {
            return self.overflow.borrow_mut().push_back(message);
        }
        // A closed channel means that the process is stopping.
        if let Err(GlommioError::WouldBlock(ResourceType::Channel(message))) =
            self.sender.try_send(message)
        {
            self.overflow.borrow_mut().push_back(message);
            self.draining.set(true);
            glommio::spawn_local(self.clone().drain()).detach();
        }
    }

    async fn drain(self: Rc<Self>) {
        let next = || self.overflow.borrow_mut().pop_front();
        while let Some(message) = next() {
            if self.sender.send(message).await.is_err() {
                return;
            }
        }
        self.draining.set(false);
    }
}

enum Awaited {
    Waiting(Option<Waker>),
    Answered(Value),
}

#[derive(Default)]
pub(super) struct Mesh {
    links: FxHashMap<ShardId, Rc<Link>>,
    last_call: Cell<u64>,
    /// Calls that this shard has made.
    awaited: RefCell<FxHashMap<u64, Awaited>>,
    /// Calls that this shard is answering. Dropping a task cancels it.
    running: RefCell<FxHashMap<CallId, Option<Task<()>>>>,
}

impl Mesh {
    pub fn send(&self, to: ShardId, message: Message) {
        self.links[&to].send(message);
    }

    pub fn call<R>(self: &Rc<Self>, to: ShardId, start: Start) -> Call<R> {
        let id = self.last_call.get() + 1;
        self.last_call.set(id);
        self.awaited.borrow_mut().insert(id, Awaited::Waiting(None));
        self.send(to, Message::Call(id, start));
        Call(Route::Remote(Remote {
            mesh: self.clone(),
            to,
            id,
            answer: PhantomData,
        }))
    }

    pub fn receive(self: &Rc<Self>, shard: &Shard, from: ShardId, message: Message) {
        match message {
            Message::Call(id, start) => self.answer(from, id, start(shard)),
            Message::Reply(id, value) => {
                if let Some(awaited) = self.awaited.borrow_mut().get_mut(&id)
                    && let Awaited::Waiting(Some(waker)) =
                        std::mem::replace(awaited, Awaited::Answered(value))
                {
                    waker.wake();
                }
            }
            Message::Cancel(id) => {
                let task = self.running.borrow_mut().remove(&(from, id));
                drop(task);
            }
            Message::Post(action) => action(shard),
        }
    }

    fn answer(self: &Rc<Self>, from: ShardId, id: u64, work: LocalBoxFuture<'static, Value>) {
        self.running.borrow_mut().insert((from, id), None);
        let mesh = self.clone();
        let task = glommio::spawn_local(async move {
            mesh.send(from, Message::Reply(id, work.await));
            if let Some(Some(task)) = mesh.running.borrow_mut().remove(&(from, id)) {
                task.detach();
            }
        });
        // The task was polled at once, so it may be over already.
        if let Some(place) = self.running.borrow_mut().get_mut(&(from, id)) {
            *place = Some(task);
        }
    }
}

/// The answer to [`Shard::call`]. The work goes on whether or not this is polled, and dropping
/// this cancels it.
#[must_use = "dropping a call cancels it"]
pub struct Call<R>(Route<R>);

enum Route<R> {
    Local(Task<R>),
    Remote(Remote<R>),
    #[cfg(test)]
    Alone(LocalBoxFuture<'static, R>),
}

struct Remote<R> {
    mesh: Rc<Mesh>,
    to: ShardId,
    id: u64,
    answer: PhantomData<fn() -> R>,
}

impl<R: 'static> Call<R> {
    pub(super) fn local(work: impl Future<Output = R> + 'static) -> Self {
        Self(Route::Local(glommio::spawn_local(work)))
    }

    #[cfg(test)]
    pub(super) fn alone(answer: LocalBoxFuture<'static, R>) -> Self {
        Self(Route::Alone(answer))
    }
}

impl<R> Unpin for Call<R> {}

impl<R: 'static> Future for Call<R> {
    type Output = R;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<R> {
        let remote = match &mut self.0 {
            Route::Local(task) => return task.poll_unpin(cx),
            #[cfg(test)]
            Route::Alone(answer) => return answer.poll_unpin(cx),
            Route::Remote(remote) => remote,
        };
        let mut awaited = remote.mesh.awaited.borrow_mut();
        if let Some(Awaited::Answered(value)) = awaited.remove(&remote.id) {
            return Poll::Ready(*value.downcast().expect("a reply has its call's type"));
        }
        awaited.insert(remote.id, Awaited::Waiting(Some(cx.waker().clone())));
        Poll::Pending
    }
}

impl<R> Drop for Remote<R> {
    fn drop(&mut self) {
        let awaited = self.mesh.awaited.borrow_mut().remove(&self.id);
        if let Some(Awaited::Waiting(_)) = awaited {
            self.mesh.send(self.to, Message::Cancel(self.id));
        }
    }
}
