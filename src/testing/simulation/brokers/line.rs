//! Stands in for the connections between nodes: the handshake, probes and calls.
//!
//! Calls keep their order, as on one connection, but any of them or its reply may be lost.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_channel::oneshot;
use futures_util::future::LocalBoxFuture;

use super::client::Site;
use crate::model::{Endpoint, FormatLevel, NodeId};
use crate::peer::{Formats, Reach, Receiver, Standing};
use crate::replication::{Envelope, Transport};
use crate::runtime::Scheduler;
use crate::testing::simulation::Process;
use crate::testing::simulation::machine::Machine;

const LATENCY: Duration = Duration::from_micros(300);
/// After this long a connection on which nothing arrives is given up.
const SILENCE: Duration = Duration::from_secs(3);

pub struct Line {
    me: NodeId,
    site: Rc<Site>,
    process: Rc<Process>,
    port: Rc<dyn Transport>,
    standing: RefCell<Option<Standing>>,
    formats: Cell<Formats>,
    receiver: RefCell<Option<Rc<dyn Receiver>>>,
}

impl Line {
    pub fn connect(site: &Rc<Site>, me: NodeId, machine: &Machine, formats: Formats) -> Rc<Self> {
        let line = Rc::new(Self {
            me,
            site: site.clone(),
            process: machine.process.clone(),
            port: site.network.join(me, &machine.partitions),
            standing: RefCell::default(),
            formats: Cell::new(formats),
            receiver: RefCell::default(),
        });
        site.lines.borrow_mut().insert(me, line.clone());
        line
    }

    pub fn disconnect(site: &Site, node: NodeId) {
        site.network.leave(node);
        let line = site.lines.borrow_mut().remove(&node);
        drop(line.map(|line| line.receiver.take()));
    }

    /// The other end, if it runs and the two have a format in common.
    fn dial(&self, to: NodeId) -> Option<Rc<Self>> {
        let other = self.site.lines.borrow().get(&to).cloned()?;
        self.formats().check(other.formats()).ok().map(|()| other)
    }

    fn dial_member(&self, to: NodeId) -> Option<Rc<Self>> {
        let other = self.dial(to)?;
        match (&*self.standing.borrow(), &*other.standing.borrow()) {
            (Some(Standing::Member(ours)), Some(Standing::Member(theirs))) => {
                assert_eq!(ours, theirs, "two clusters were founded");
            }
            _ => return None,
        }
        Some(other)
    }

    /// Takes the time of one message, and says whether it arrives.
    async fn travel(&self, to: NodeId) -> Option<()> {
        let arrives = self.site.network.connects(self.me, to);
        let time = if arrives { LATENCY } else { SILENCE };
        self.process.sleep(time).await;
        arrives.then_some(())
    }
}

impl Transport for Line {
    fn send(&self, to: NodeId, slot: u64, envelope: Envelope) -> bool {
        self.dial_member(to).is_some() && self.port.send(to, slot, envelope)
    }
}

impl Reach for Line {
    fn deliver_to(&self, receiver: Rc<dyn Receiver>) {
        self.receiver.replace(Some(receiver));
    }

    fn set_standing(&self, standing: Standing) {
        self.standing.replace(Some(standing));
    }

    fn formats(&self) -> Formats {
        self.formats.get()
    }

    fn raise_format(&self, format: FormatLevel) {
        self.formats.update(|formats| formats.at_least(format));
    }

    fn learn(&self, _: NodeId, _: &Endpoint) {}

    fn probe(&self, id: NodeId) -> LocalBoxFuture<'_, io::Result<(Standing, Formats)>> {
        let probe = async move {
            self.travel(id).await?;
            let other = self.dial(id)?;
            let answer = (other.standing.borrow().clone()?, other.formats());
            self.travel(id).await.map(|()| answer)
        };
        Box::pin(async { Ok(probe.await.ok_or(io::ErrorKind::TimedOut)?) })
    }

    fn call<'a>(
        &'a self,
        to: NodeId,
        _slot: u64,
        request: &'a [u8],
    ) -> LocalBoxFuture<'a, Option<Bytes>> {
        Box::pin(async move {
            self.travel(to).await?;
            let other = self.dial_member(to)?;
            let receiver = other.receiver.borrow().clone()?;
            let serving = receiver.call(Bytes::copy_from_slice(request));
            let (reply, replied) = oneshot::channel();
            let serve = async move { _ = reply.send(serving.await) };
            other.process.spawn(Box::pin(serve));
            let reply = replied.await.ok()?;
            self.travel(to).await.map(|()| reply.into())
        })
    }
}
