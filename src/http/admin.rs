//! Readiness and metrics over HTTP, on shard 0. Each connection gets one answer.

use std::cell::{Cell, RefCell};
use std::net::TcpStream;
use std::rc::Rc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONNECTION, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

use super::body::Body;
use super::server;
use crate::cluster::Cluster;
use crate::runtime::{Acceptor, AsyncMutex, Shard, Socket, within};

const MAX_CONNECTIONS: usize = 64;
/// For a whole exchange.
const TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// A node is not ready once it has ailed at this many checks in a row. An election takes fewer.
const FAILED_CHECKS: u32 = 10;

pub struct Admin {
    shard: Rc<Shard>,
    is_ready: Cell<bool>,
    /// Why a node that has started is not ready.
    ailment: RefCell<Option<String>>,
    gathering: AsyncMutex,
}

impl Admin {
    pub fn new(shard: Rc<Shard>) -> Rc<Self> {
        Rc::new(Self {
            shard,
            is_ready: Cell::new(false),
            ailment: RefCell::default(),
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
        let exchange = |stream, _| self.clone().exchange(stream);
        server::accept(self.shard.scheduler(), acceptor, MAX_CONNECTIONS, exchange).await;
    }

    /// Nobody is left to tell of a failure.
    async fn exchange(self: Rc<Self>, stream: TcpStream) {
        let Ok(socket) = Socket::new(stream) else {
            return;
        };
        let scheduler = self.shard.scheduler();
        let respond = async |request| self.respond(request).await;
        let served = server::serve_connection(scheduler, socket, TIMEOUT, respond);
        within(scheduler, TIMEOUT, served).await;
    }

    async fn respond(&self, request: Request<Incoming>) -> Response<Body> {
        let (status, text) = self.answer(request.method(), request.uri().path()).await;
        let mut response = Response::new(Body::whole(text));
        *response.status_mut() = status;
        let headers = [
            (CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8"),
            (ALLOW, "GET, HEAD"),
            (CONNECTION, "close"),
        ];
        let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(headers);
        response
    }

    async fn answer(&self, method: &Method, path: &str) -> (StatusCode, String) {
        const UNAVAILABLE: StatusCode = StatusCode::SERVICE_UNAVAILABLE;
        let (status, text) = match path {
            _ if ![Method::GET, Method::HEAD].contains(method) => (
                StatusCode::METHOD_NOT_ALLOWED,
                "only GET and HEAD are served",
            ),
            "/metrics" => {
                let _turn = self.gathering.lock().await;
                return (
                    StatusCode::OK,
                    self.shard.gather_metrics().await.to_string(),
                );
            }
            "/ready" if self.is_ready.get() => match &*self.ailment.borrow() {
                Some(cause) => return (UNAVAILABLE, format!("not ready: {cause}\n")),
                None => (StatusCode::OK, "ready"),
            },
            "/ready" => (UNAVAILABLE, "not ready"),
            _ => (StatusCode::NOT_FOUND, "try /ready or /metrics"),
        };
        (status, format!("{text}\n"))
    }
}
