//! What a connection may do before, during and after SASL, and the users behind it.

use std::io::{Read, Write};
use std::time::Duration;

use kafka_protocol::ResponseError::*;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, ApiVersionsRequest, DescribeAclsRequest, MetadataRequest,
    SaslAuthenticateRequest,
};
use ring::pbkdf2;

use super::{PASSWORD, Secured, handshake, log_in};
use crate::harness::{Broker, Wire, eventually, text};

fn credential(user: &str, password: &str) -> ScramCredentialUpsertion {
    let (mut salted, rounds) = (vec![0; 32], 4096.try_into().unwrap());
    pbkdf2::derive(
        pbkdf2::PBKDF2_HMAC_SHA256,
        rounds,
        b"salt",
        password.as_bytes(),
        &mut salted,
    );
    ScramCredentialUpsertion::default()
        .with_name(text(user))
        .with_mechanism(1)
        .with_iterations(4096)
        .with_salt("salt".into())
        .with_salted_password(salted.into())
}

/// The error codes, in order of the users' names.
fn alter(admin: &mut Wire, set: Vec<ScramCredentialUpsertion>, delete: &[(&str, i8)]) -> Vec<i16> {
    let deletions = delete.iter().map(|(user, mechanism)| {
        let deletion = ScramCredentialDeletion::default().with_name(text(user));
        deletion.with_mechanism(*mechanism)
    });
    let request = AlterUserScramCredentialsRequest::default()
        .with_upsertions(set)
        .with_deletions(deletions.collect());
    let results = admin.call(0, &request).results;
    results.iter().map(|result| result.error_code).collect()
}

fn is_served(wire: &mut Wire) -> bool {
    wire.send(12, &MetadataRequest::default());
    !wire.is_closed()
}

#[test]
fn a_wrong_password_and_an_unknown_user_get_the_same_answer_and_are_hung_up_on() {
    let secured = Secured::start(&[]);
    let [wrong, unknown] = [("eve", "guess"), ("nobody", PASSWORD)].map(|(user, password)| {
        let mut wire = secured.stranger();
        let response = log_in(&mut wire, user, password);
        assert!(wire.is_closed());
        response
    });
    assert_eq!(wrong.error_code, SaslAuthenticationFailed.code());
    assert_eq!(wrong, unknown);
    let log = secured.broker.log();
    assert!(log.contains(r#"action="login_refused""#) && log.contains(r#"resource="nobody""#));
    assert!(!log.contains("guess") && !log.contains(PASSWORD));
}

#[test]
fn requests_before_a_login_are_small_few_and_prompt() {
    let secured = Secured::start(&[]);
    let (mut silent, mut eve) = (secured.stranger(), secured.eve());

    let mut large = secured.stranger();
    large
        .stream
        .write_all(&[0, 0, 0x40, 1, 0, 36, 0, 2])
        .unwrap();
    assert!(large.is_closed());
    eventually("the log says why", || {
        secured
            .broker
            .log()
            .contains("16385 bytes before authentication")
    });

    let mut chatty = secured.stranger();
    for _ in 0..16 {
        chatty.call(0, &ApiVersionsRequest::default());
    }
    chatty.send(0, &ApiVersionsRequest::default());
    assert!(chatty.is_closed());

    assert!(silent.is_closed());
    assert!(is_served(&mut eve));
}

#[test]
fn the_steps_of_a_login_come_in_order_and_with_an_offered_mechanism() {
    let mut secured = Secured::start(&["--sasl-mechanisms=SCRAM-SHA-512"]);
    let response = secured.stranger().call(1, &handshake("PLAIN"));
    assert_eq!(response.error_code, UnsupportedSaslMechanism.code());
    assert_eq!(response.mechanisms, [text("SCRAM-SHA-512")]);

    let (mut hasty, token) = (secured.stranger(), format!("\0eve\0{PASSWORD}"));
    let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
    assert_eq!(hasty.call(2, &request).error_code, IllegalSaslState.code());
    assert!(!is_served(&mut hasty));

    let without_sasl = secured.admin.call(1, &handshake("SCRAM-SHA-512"));
    assert_eq!(without_sasl.error_code, IllegalSaslState.code());
}

#[test]
fn after_the_first_version_of_the_handshake_tokens_come_bare() {
    let secured = Secured::start(&[]);
    let try_password = |password: &str| {
        let (mut wire, token) = (secured.stranger(), format!("\0eve\0{password}"));
        assert_eq!(wire.call(0, &handshake("PLAIN")).error_code, 0);
        let frame = [&(token.len() as u32).to_be_bytes(), token.as_bytes()].concat();
        wire.stream.write_all(&frame).unwrap();
        wire.stream.read_exact(&mut [0; 4]).is_ok() && is_served(&mut wire)
    };
    assert_eq!([PASSWORD, "guess"].map(try_password), [true, false]);
}

#[test]
fn a_session_ends_unless_the_same_user_renews_it() {
    let mut secured = Secured::start(&["--sasl-max-session=100ms"]);
    assert_eq!(
        alter(&mut secured.admin, vec![credential("ann", "pw")], &[]),
        [0]
    );
    let [mut lapsed, mut renewing, mut switching] = [(); 3].map(|()| secured.eve());
    std::thread::sleep(Duration::from_millis(100));
    assert!(!is_served(&mut lapsed));
    assert_eq!(
        log_in(&mut renewing, "eve", PASSWORD).session_lifetime_ms,
        100
    );
    let switched = log_in(&mut switching, "ann", "pw");
    assert_eq!(switched.error_code, SaslAuthenticationFailed.code());
    assert!(switching.is_closed());
}

#[test]
fn a_users_edits_succeed_or_fail_together() {
    let mut secured = Secured::start(&[]);
    let weak = credential("ann", "pw").with_mechanism(2).with_iterations(1);
    let set = ["ann", "bob", "cy", "cy", "ANONYMOUS"].map(|user| credential(user, "pw"));
    let delete = [("dee", 1), ("eve", 1), ("eve", 2), ("fay", 9)];
    assert_eq!(
        alter(&mut secured.admin, [&set[..], &[weak]].concat(), &delete),
        [
            UnacceptableCredential.code(),
            UnacceptableCredential.code(),
            0,
            DuplicateResource.code(),
            ResourceNotFound.code(),
            0,
            UnsupportedSaslMechanism.code()
        ]
    );
    let logins = [
        ("ann", "pw"),
        ("bob", "pw"),
        ("cy", "pw"),
        ("eve", PASSWORD),
    ];
    let works = |(user, password)| log_in(&mut secured.stranger(), user, password).error_code == 0;
    assert_eq!(logins.map(works), [false, true, false, false]);
}

#[test]
fn without_acls_their_apis_say_so() {
    let broker = Broker::start();
    let response = broker.connect().call(3, &DescribeAclsRequest::default());
    assert_eq!(response.error_code, SecurityDisabled.code());
}
