//! The listener of `--http-listen`: its connections, its TLS, and who a request is from.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use futures_lite::{AsyncRead, AsyncWrite};
use futures_rustls::TlsAcceptor;
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue, USER_AGENT};
use hyper::http::uri::Authority;
use hyper::{Request, Response, StatusCode};

use super::answer::{Answer, Refusal};
use super::body::Body;
use super::keys::KeyApi;
use super::server;
use crate::cluster::Cluster;
use crate::model::{BrokerConfig, HttpListener, ShardId};
use crate::runtime::{Acceptor, Budget, Shard, Socket, within};
use crate::security::{Exchange, Principal, Step, Users, certificate_principal};
use crate::service::{Caller, ClientQuotas, TimeSlice};

/// For a handshake, the head of a request, and each piece of an answer.
const TIMEOUT: Duration = Duration::from_secs(30);
/// Its task and its buffers, and with TLS those of that.
const CONNECTION_BYTES: [usize; 2] = [40 << 10, 112 << 10];
const TLS_SEND_BYTES: usize = 32 << 10;
/// Makes guessing passwords slow.
const REFUSAL_DELAY: Duration = Duration::from_millis(100);

/// A service of every shard.
pub struct Api {
    shard: Rc<Shard>,
    config: Arc<BrokerConfig>,
    listener: HttpListener,
    keys: KeyApi,
    /// What this shard adds to the room for connections.
    connection_bytes: usize,
}

struct Connection {
    api: Rc<Api>,
    peer: SocketAddr,
    local: SocketAddr,
    /// By its certificate.
    certified: Option<Principal>,
    /// The last credentials that were right, and the users that they were checked against.
    login: RefCell<Option<(HeaderValue, Principal, Weak<Users>)>>,
    quotas: RefCell<ClientQuotas>,
    time_slice: Rc<TimeSlice>,
}

impl Api {
    /// The shard must have its [`Service`](crate::service::Service).
    pub fn new(
        shard: Rc<Shard>,
        config: Arc<BrokerConfig>,
        listener: HttpListener,
        memory_bytes: usize,
    ) -> Rc<Self> {
        Rc::new(Self {
            keys: KeyApi {
                service: shard.service(),
                scheduler: shard.scheduler().clone(),
                memory: Budget::new(memory_bytes / 2),
            },
            connection_bytes: memory_bytes / 2,
            shard,
            config,
            listener,
        })
    }

    /// Runs on shard 0, and deals the connections round the shards.
    pub async fn serve(self: Rc<Self>, acceptor: Acceptor) {
        let (shard, accepted) = (&self.shard, Cell::new(0));
        let room = self.connection_bytes * shard.count()
            / CONNECTION_BYTES[usize::from(self.listener.tls)];
        let deal = |stream, peer| {
            let to = ShardId(accepted.replace(accepted.get() + 1) % shard.count());
            shard.call(to, move |api: Rc<Self>| api.converse(stream, peer))
        };
        let most = room.min(self.config.limits.max_connections / 2).max(1);
        server::accept(shard.scheduler(), acceptor, most, deal).await;
    }

    /// Nobody is left to tell of a failure.
    async fn converse(self: Rc<Self>, stream: TcpStream, peer: SocketAddr) {
        let (Ok(local), Ok(socket)) = (stream.local_addr(), Socket::new(stream)) else {
            return;
        };
        let (service, scheduler) = (&self.keys.service, self.shard.scheduler());
        let mut connection = Connection {
            api: self.clone(),
            peer,
            local,
            certified: None,
            login: RefCell::default(),
            quotas: RefCell::default(),
            time_slice: TimeSlice::new(scheduler),
        };
        if !self.listener.tls {
            return connection.serve(socket).await;
        }
        let Some(config) = service.tls_server() else {
            return;
        };
        let limit = |tls: &mut rustls::ServerConnection| tls.set_buffer_limit(Some(TLS_SEND_BYTES));
        let handshake = Box::pin(TlsAcceptor::from(config).accept_with(socket, limit));
        let refuse = |cause: &str| {
            let caller = connection.caller(Principal::anonymous(), String::new());
            service.note_failed_login(&caller, "tls_refused", "", cause);
        };
        let stream = match within(scheduler, TIMEOUT, handshake).await {
            Some(Ok(stream)) => stream,
            Some(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                return refuse(
                    &crate::tls::remedy::explain_io(&error).unwrap_or(error.to_string()),
                );
            }
            _ => return,
        };
        if let Some([certificate, ..]) = stream.get_ref().1.peer_certificates() {
            let Some(principal) = certificate_principal(certificate) else {
                return refuse("the certificate has no subject");
            };
            service.note_login(false);
            connection.certified = Some(principal);
        }
        Box::pin(connection.serve(stream)).await;
    }
}

impl Connection {
    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let respond = async |request| Box::pin(self.respond(request)).await;
        let scheduler = self.api.shard.scheduler();
        let mut served = pin!(server::serve_connection(
            scheduler, stream, TIMEOUT, respond
        ));
        let timed = poll_fn(|cx| {
            self.time_slice.restart();
            let progress = served.as_mut().poll(cx);
            self.time_slice.suspend();
            progress
        });
        timed.await.ok();
    }

    fn caller(&self, principal: Principal, client_id: String) -> Caller {
        Caller {
            principal,
            address: self.peer.ip().to_canonical(),
            client_id,
            request: "HTTP",
            time_slice: self.time_slice.clone(),
        }
    }

    async fn respond(&self, request: Request<Incoming>) -> Response<Body> {
        let agent = request
            .headers()
            .get(USER_AGENT)
            .and_then(|it| it.to_str().ok());
        let agent = agent.unwrap_or_default().chars().take(255).collect();
        let mut caller = self.caller(Principal::anonymous(), agent);
        caller.principal = match self.identify(&caller, &request).await {
            Ok(principal) => principal,
            Err(refusal) => return Answer::from(refusal).into_response(),
        };
        let keys = &self.api.keys;
        let answer = keys
            .answer(&caller, request)
            .await
            .unwrap_or_else(Answer::from);
        let wait =
            (keys.service).charge_quotas(&caller, &mut self.quotas.borrow_mut(), answer.used);
        if !wait.is_zero() {
            keys.scheduler.sleep(wait.min(TIMEOUT)).await;
        }
        answer.into_response()
    }

    async fn identify(
        &self,
        caller: &Caller,
        request: &Request<Incoming>,
    ) -> Result<Principal, Refusal> {
        if self.api.listener.needs_login {
            return self
                .log_in(caller, request.headers().get(AUTHORIZATION))
                .await;
        }
        if let Some(principal) = &self.certified {
            return Ok(principal.clone());
        }
        let host = request
            .headers()
            .get(HOST)
            .map(|it| Authority::try_from(it.as_bytes()));
        match host.is_none_or(|host| host.is_ok_and(|it| self.is_own(it.host()))) {
            true => Ok(Principal::anonymous()),
            false => Err(Refusal::new(
                StatusCode::MISDIRECTED_REQUEST,
                "the Host is not this broker's; use its address, or a name in --http-listen or --advertise",
            )),
        }
    }

    /// A web page can make its own name lead here, but cannot send another as the `Host`.
    fn is_own(&self, host: &str) -> bool {
        let host = host.trim_matches(['[', ']']).trim_end_matches('.');
        let advertised = self
            .api
            .config
            .listeners
            .iter()
            .filter_map(|it| Some(&*it.advertised.as_ref()?.host));
        let mut names = advertised.chain(["localhost", &self.api.listener.host]);
        let is_own_address = |ip: IpAddr| ip.is_loopback() || ip == self.local.ip().to_canonical();
        names.any(|name| name.eq_ignore_ascii_case(host)) || host.parse().is_ok_and(is_own_address)
    }

    async fn log_in(
        &self,
        caller: &Caller,
        header: Option<&HeaderValue>,
    ) -> Result<Principal, Refusal> {
        let refuse = |message| Refusal::new(StatusCode::UNAUTHORIZED, message);
        let header = header.ok_or_else(|| refuse("give a user and a password, with HTTP Basic"))?;
        let users = Arc::downgrade(&self.api.shard.service::<Cluster>().metadata().users);
        if let Some((known, principal, checked)) = &*self.login.borrow()
            && known == header
            && checked.ptr_eq(&users)
        {
            return Ok(principal.clone());
        }
        let token = plain_token(header).ok_or_else(|| refuse("Authorization is not HTTP Basic"))?;
        let (service, scheduler) = (&self.api.keys.service, &self.api.keys.scheduler);
        let (user, cause) = match service.login_step(Exchange::Plain, &token).await {
            Ok(Step::Done(user, _)) => {
                let principal = Principal::user(&user);
                service.note_login(false);
                self.login
                    .replace(Some((header.clone(), principal.clone(), users)));
                return Ok(principal);
            }
            Ok(_) => (None, "a password takes one step"),
            Err(rejection) => (rejection.user, rejection.cause),
        };
        service.note_failed_login(
            caller,
            "login_refused",
            &user.unwrap_or_default(),
            &format!("Basic: {cause}"),
        );
        scheduler.sleep(REFUSAL_DELAY).await;
        Err(refuse("the user or the password is wrong"))
    }
}

/// Basic's credentials as SASL's PLAIN has them.
fn plain_token(header: &HeaderValue) -> Option<Vec<u8>> {
    let (scheme, encoded) = header.to_str().ok()?.split_once(' ')?;
    let mut pair = BASE64
        .decode(encoded.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    *pair.iter_mut().find(|byte| **byte == b':')? = 0;
    pair.insert(0, 0);
    Some(pair)
}
