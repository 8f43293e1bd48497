//! Readiness and metrics over HTTP, on shard 0. Each connection gets one answer.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::TcpStream;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::{AsyncReadExt, AsyncWriteExt, FutureExt as _};

use crate::cluster::Cluster;
use crate::runtime::{Acceptor, AsyncMutex, Shard, Socket};

const MAX_HEAD_BYTES: usize = 8 << 10;
const MAX_CONNECTIONS: usize = 64;
/// For a whole exchange.
const TIMEOUT: Duration = Duration::from_secs(10);
const REST_AFTER_FAILURE: Duration = Duration::from_millis(50);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node is not ready once it has ailed at this many checks in a row. An election takes fewer.
const FAILED_CHECKS: u32 = 10;

pub struct Admin {
    shard: Rc<Shard>,
    is_ready: Cell<bool>,
    /// Why a node that has started is not ready.
    ailment: RefCell<Option<String>>,
    connections: Cell<usize>,
    gathering: AsyncMutex,
}

impl Admin {
    pub fn new(shard: Rc<Shard>) -> Rc<Self> {
        Rc::new(Self {
            shard,
            is_ready: Cell::new(false),
            ailment: RefCell::default(),
            connections: Cell::new(0),
            gathering: AsyncMutex::default(),
        })
    }

    pub fn set_ready(&self, is_ready: bool) {
        self.is_ready.set(is_ready);
    }

    async fn keep_checking(self: Rc<Self>) {
        let mut failed = 0;
        loop {
            self.shard.scheduler().sleep(CHECK_INTERVAL).await;
            let cluster = self.is_ready.get().then(|| self.shard.service::<Cluster>());
            let ailment = cluster.and_then(|cluster| cluster.ailment());
            failed = (failed + 1).min(FAILED_CHECKS) * u32::from(ailment.is_some());
            (self.ailment).replace(ailment.filter(|_| failed == FAILED_CHECKS));
        }
    }

    pub async fn serve(self: Rc<Self>, acceptor: Acceptor) {
        self.shard.spawn(self.clone().keep_checking());
        let scheduler = self.shard.scheduler();
        loop {
            let Ok((stream, _)) = acceptor.accept().await else {
                scheduler.sleep(REST_AFTER_FAILURE).await;
                continue;
            };
            if self.connections.get() < MAX_CONNECTIONS {
                self.connections.set(self.connections.get() + 1);
                let (this, timeout) = (self.clone(), scheduler.sleep(TIMEOUT));
                self.shard.spawn(async move {
                    // Nobody is left to tell of a failure.
                    async { drop(this.exchange(stream).await) }
                        .or(timeout)
                        .await;
                    this.connections.set(this.connections.get() - 1);
                });
            }
            scheduler.pause().await;
        }
    }

    async fn exchange(&self, stream: TcpStream) -> io::Result<()> {
        let mut socket = Socket::new(stream)?;
        let (mut head, mut filled) = (vec![0; MAX_HEAD_BYTES], 0);
        while !is_whole(&head[..filled]) && filled < MAX_HEAD_BYTES {
            match socket.read(&mut head[filled..]).await? {
                0 => return Ok(()),
                count => filled += count,
            }
        }
        let head = String::from_utf8_lossy(&head[..filled]);
        let mut words = head.split_ascii_whitespace();
        let (method, target) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
        let (status, body) = self.answer(method, target).await;
        let mut response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
            body.len()
        );
        if method != "HEAD" {
            response.push_str(&body);
        }
        socket.write_all(response.as_bytes()).await?;
        socket.close().await
    }

    async fn answer(&self, method: &str, target: &str) -> (&'static str, String) {
        let path = target.split_once('?').map_or(target, |(path, _)| path);
        let (status, body) = match (method, path) {
            ("GET" | "HEAD", "/metrics") => {
                let _turn = self.gathering.lock().await;
                return ("200 OK", self.shard.gather_metrics().await.to_string());
            }
            ("GET" | "HEAD", "/ready") if self.is_ready.get() => match &*self.ailment.borrow() {
                Some(cause) => return ("503 Service Unavailable", format!("not ready: {cause}\n")),
                None => ("200 OK", "ready"),
            },
            ("GET" | "HEAD", "/ready") => ("503 Service Unavailable", "not ready"),
            ("GET" | "HEAD", _) => ("404 Not Found", "try /ready or /metrics"),
            _ => ("405 Method Not Allowed", "only GET and HEAD are served"),
        };
        (status, format!("{body}\n"))
    }
}

fn is_whole(head: &[u8]) -> bool {
    head.windows(3).any(|end| end == b"\n\r\n") || head.windows(2).any(|end| end == b"\n\n")
}
