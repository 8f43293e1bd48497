//! SASL on one connection: what may be sent before it, the exchange, and its renewal.

use std::cell::{Cell, RefCell};
use std::future::pending;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::{
    ApiKey, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};

use super::connection::Connection;
use super::request_reader::RequestReader;
use super::transport::Close;
use crate::kafka::api::ApiId;
use crate::kafka::wire::reply::Reply;
use crate::kafka::{Context, text};
use crate::model::{ApiError, ErrorCode, Excerpt, Mechanism};
use crate::security::{Bearer, Exchange, Principal, Rejection, Step};

/// How long a client has for TLS and SASL together.
const LOGIN_TIME: Duration = Duration::from_secs(10);
const MAX_LOGIN_REQUEST_BYTES: usize = 16 << 10;
/// A login takes five at most: two tries at ApiVersions, the handshake and SCRAM's two.
const MAX_LOGIN_REQUESTS: u8 = 16;
/// Kafka's delay, which keeps a client with a wrong password from spinning.
const REFUSAL_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Session {
    /// Whether the transport is up, with its TLS handshake if it has one.
    pub is_secured: Cell<bool>,
    attempt: RefCell<Option<Attempt>>,
    login: Cell<Option<Login>>,
    early_requests: Cell<u8>,
}

struct Attempt {
    mechanism: Mechanism,
    exchange: Exchange,
    client_id: String,
    /// After SaslHandshake v0, tokens come in frames of their own, without a header.
    is_bare: bool,
}

#[derive(Clone, Copy)]
struct Login {
    mechanism: Mechanism,
    lifetime: Option<Duration>,
    /// An uptime.
    expires: Option<Duration>,
}

impl Session {
    pub(super) fn take(&self) -> Self {
        Self {
            is_secured: self.is_secured.clone(),
            attempt: self.attempt.take().into(),
            login: self.login.clone(),
            early_requests: self.early_requests.clone(),
        }
    }
}

impl Connection {
    /// Resolves only if the client takes too long to say who it is.
    pub(in crate::kafka) async fn login_overdue(&self) -> Close {
        let (listener, session) = (self.listener(), &self.session);
        if listener.tls || listener.sasl {
            self.server.scheduler().sleep(LOGIN_TIME).await;
            if !session.is_secured.get() || (listener.sasl && session.login.get().is_none()) {
                return Close::Stalled("login");
            }
        }
        pending().await
    }

    /// Decides, before its body is read, whether the client may send this request now.
    pub(in crate::kafka) fn admit(&self, api: ApiId, size: usize) -> Result<(), Close> {
        let session = &self.session;
        if !self.listener().sasl {
            return Ok(());
        }
        let has_passed = |expires| self.server.scheduler().uptime() >= expires;
        let state = match session.login.get() {
            None => "before authentication",
            Some(_) if session.attempt.borrow().is_some() => "during authentication",
            Some(login) if login.expires.is_some_and(has_passed) => "after the session expired",
            Some(_) => return Ok(()),
        };
        let count = session.early_requests.get() + 1;
        session.early_requests.set(count);
        let what = match api {
            _ if count > MAX_LOGIN_REQUESTS => "too many requests".into(),
            ApiId::Kafka(
                ApiKey::ApiVersions | ApiKey::SaslHandshake | ApiKey::SaslAuthenticate,
            ) => match size {
                ..=MAX_LOGIN_REQUEST_BYTES => return Ok(()),
                _ => format!("a request of {size} bytes"),
            },
            _ => format!("a {api:?} request"),
        };
        Err(Close::Refused(format!("it sent {what} {state}")))
    }

    pub(in crate::kafka) fn expects_bare_token(&self) -> bool {
        let attempt = self.session.attempt.borrow();
        attempt.as_ref().is_some_and(|attempt| attempt.is_bare)
    }

    pub(in crate::kafka) async fn answer_bare_token(
        &self,
        reader: &mut RequestReader<'_>,
    ) -> Result<Reply, Close> {
        let token = reader.bare_frame(MAX_LOGIN_REQUEST_BYTES).await?;
        // This version has no way to say why, but to hang up.
        let token = self
            .advance(&token)
            .await
            .map_err(|_| Close::Unauthenticated)?;
        let mut frame = BytesMut::new();
        frame.put_u32(token.len() as u32);
        frame.put_slice(&token);
        Ok(Reply {
            memory: self.server.memory.answers.charge(frame.len()),
            chunks: [frame.freeze()].into(),
        })
    }

    /// Takes the client's next token and gives the server's.
    async fn advance(&self, token: &[u8]) -> Result<Bytes, ApiError> {
        let Some(attempt) = self.session.attempt.take() else {
            let message = "SaslAuthenticate must follow SaslHandshake";
            return Err(ApiError::new(ErrorCode::IllegalSaslState, message));
        };
        let mechanism = attempt.mechanism;
        let outcome = match self.service().login_step(attempt.exchange, token).await {
            Ok(Step::Continue(exchange, token)) => {
                self.session.attempt.replace(Some(Attempt {
                    exchange,
                    ..attempt
                }));
                return Ok(token.into());
            }
            Ok(Step::Done(user, token)) => self.log_in(user, mechanism, None).map(|()| token),
            Ok(Step::Admitted(Bearer { user, lifetime })) => self
                .log_in(user, mechanism, Some(lifetime))
                .map(|()| Vec::new()),
            Err(rejection) => Err(rejection),
        };
        let Rejection { user, cause } = match outcome {
            Ok(token) => return Ok(token.into()),
            Err(rejection) => rejection,
        };
        let (user, cause) = (
            user.unwrap_or_default(),
            format!("{}: {cause}", mechanism.name()),
        );
        let close = self.turn_away("login_refused", &attempt.client_id, &user, &cause);
        self.closing.set(Some(close));
        self.server.scheduler().sleep(REFUSAL_DELAY).await;
        let message = format!("Authentication failed with {cause}");
        Err(ApiError::new(ErrorCode::SaslAuthenticationFailed, message))
    }

    fn log_in(
        &self,
        user: String,
        mechanism: Mechanism,
        lifetime: Option<Duration>,
    ) -> Result<(), Rejection> {
        let principal = Principal::user(&user);
        match self.session.login.get() {
            None => self.service().note_login(false),
            Some(login)
                if login.mechanism == mechanism && *self.principal.borrow() == principal =>
            {
                self.service().note_login(true);
            }
            Some(_) => {
                let cause = "a connection cannot change its user or its mechanism";
                let user = Some(user);
                return Err(Rejection { user, cause });
            }
        }
        let lifetime = lifetime
            .into_iter()
            .chain(self.server.config.security.max_session)
            .min();
        let expires = lifetime.map(|lifetime| self.server.scheduler().uptime() + lifetime);
        self.session.login.set(Some(Login {
            mechanism,
            lifetime,
            expires,
        }));
        self.session.early_requests.set(0);
        self.principal.replace(principal);
        Ok(())
    }
}

pub async fn sasl_handshake(
    context: &Context,
    request: SaslHandshakeRequest,
) -> SaslHandshakeResponse {
    let offered = match context.listener().sasl {
        true => &context.server.config.security.mechanisms[..],
        false => &[],
    };
    let names = offered.iter().map(|mechanism| text(mechanism.name()));
    let response = SaslHandshakeResponse::default().with_mechanisms(names.collect());
    let (code, cause) = match offered.iter().find(|it| it.name() == &*request.mechanism) {
        _ if offered.is_empty() => (
            ErrorCode::IllegalSaslState,
            "this listener has no SASL".into(),
        ),
        _ if context.session.attempt.borrow().is_some() => (
            ErrorCode::IllegalSaslState,
            "an exchange is under way".into(),
        ),
        None => {
            let cause = format!(
                "the mechanism {} is not offered",
                Excerpt(&request.mechanism)
            );
            (ErrorCode::UnsupportedSaslMechanism, cause)
        }
        Some(&mechanism) => {
            context.session.attempt.replace(Some(Attempt {
                mechanism,
                exchange: Exchange::new(mechanism),
                client_id: context.caller.client_id.clone(),
                is_bare: context.version == 0,
            }));
            return response;
        }
    };
    let close = context.turn_away("login_refused", &context.caller.client_id, "", &cause);
    context.closing.set(Some(close));
    response.with_error_code(context.refuse(&ApiError::new(code, cause)))
}

pub async fn sasl_authenticate(
    context: &Context,
    request: SaslAuthenticateRequest,
) -> SaslAuthenticateResponse {
    let outcome = context.advance(&request.auth_bytes).await;
    let (code, message) = context.status(&outcome);
    let is_done = outcome.is_ok() && context.session.attempt.borrow().is_none();
    let lifetime = context.session.login.get().and_then(|login| login.lifetime);
    let lifetime = lifetime.filter(|_| is_done && context.version >= 1);
    SaslAuthenticateResponse::default()
        .with_error_code(code)
        .with_error_message(message)
        .with_auth_bytes(outcome.unwrap_or_default())
        .with_session_lifetime_ms(lifetime.map_or(0, |it| it.as_millis() as i64))
}
