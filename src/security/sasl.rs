//! The server's side of a SASL exchange: SCRAM (RFC 5802) and PLAIN (RFC 4616).
//!
//! As in Kafka, names and passwords are taken byte for byte, and there is no channel binding.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::{Bearer, Credential, ScramHash, Users};
use crate::model::Mechanism;
use crate::runtime::Pacer;

/// What the client must send next.
pub enum Exchange {
    Plain,
    /// [`check_bearer`](super::check_bearer) takes its one step.
    Bearer,
    ScramFirst(ScramHash),
    ScramFinal(Box<Challenge>),
}

pub struct Challenge {
    user: String,
    credential: Credential,
    /// What the client's first message said of channel binding, which its last must repeat.
    header: String,
    nonce: String,
    transcript: String,
}

/// Each holds the token to send.
pub enum Step {
    Continue(Exchange, Vec<u8>),
    /// The client is this user.
    Done(String, Vec<u8>),
    /// The same for a time, with nothing to send.
    Admitted(Bearer),
}

/// Holds nothing of the client's token but the name in it.
#[derive(Debug, PartialEq)]
pub struct Rejection {
    pub user: Option<String>,
    pub cause: &'static str,
}

const MALFORMED: Rejection = Rejection {
    user: None,
    cause: "the message is malformed",
};

fn rejection(user: &str, cause: &'static str) -> Rejection {
    let user = Some(user.to_owned());
    Rejection { user, cause }
}

const WRONG: &str = "invalid credentials";
const OTHER_USER: &str = "the authorization id differs from the user name";

/// Random values that the caller draws.
pub struct Entropy<'a> {
    /// Fresh for each step: printable, without commas.
    pub nonce: &'a str,
    /// The same on all shards, and unknown to clients.
    pub secret: &'a [u8],
}

impl Exchange {
    pub fn new(mechanism: Mechanism) -> Self {
        match mechanism {
            Mechanism::ScramSha256 => Self::ScramFirst(ScramHash::Sha256),
            Mechanism::ScramSha512 => Self::ScramFirst(ScramHash::Sha512),
            Mechanism::Plain => Self::Plain,
            Mechanism::OAuthBearer => Self::Bearer,
        }
    }

    pub async fn step(
        self,
        token: &[u8],
        users: &Users,
        entropy: Entropy<'_>,
        pacer: &mut Pacer,
    ) -> Result<Step, Rejection> {
        let token = str::from_utf8(token).map_err(|_| MALFORMED)?;
        match self {
            Self::Plain => plain(token, users, entropy, pacer).await,
            Self::Bearer => Err(MALFORMED),
            Self::ScramFirst(hash) => challenge(hash, token, users, entropy),
            Self::ScramFinal(challenge) => challenge.verify(token),
        }
    }
}

/// Checks the password against the user's SCRAM credentials, which may be of different passwords.
async fn plain(
    token: &str,
    users: &Users,
    entropy: Entropy<'_>,
    pacer: &mut Pacer,
) -> Result<Step, Rejection> {
    let [acting_as, user, password] = token.split('\0').collect::<Vec<_>>()[..] else {
        return Err(MALFORMED);
    };
    if !acting_as.is_empty() && acting_as != user {
        return Err(rejection(user, OTHER_USER));
    }
    for hash in ScramHash::ALL {
        let credential = credential_or_decoy(users, user, hash, &entropy);
        if credential
            .accepts_password(password.as_bytes(), pacer)
            .await
        {
            return Ok(Step::Done(user.to_owned(), Vec::new()));
        }
    }
    Err(rejection(user, WRONG))
}

fn credential_or_decoy(
    users: &Users,
    user: &str,
    hash: ScramHash,
    entropy: &Entropy,
) -> Credential {
    let stored = users
        .credentials(user)
        .iter()
        .find(|it| it.hash == hash)
        .cloned();
    stored.unwrap_or_else(|| Credential::decoy(hash, user, entropy.secret))
}

fn challenge(
    hash: ScramHash,
    token: &str,
    users: &Users,
    entropy: Entropy,
) -> Result<Step, Rejection> {
    let ["n" | "y", acting_as, bare] = token.splitn(3, ',').collect::<Vec<_>>()[..] else {
        return Err(MALFORMED);
    };
    let mut attributes = bare.split(',');
    let mut attribute = |name| attributes.next().and_then(|it| it.strip_prefix(name));
    let (Some(escaped), Some(client_nonce)) = (attribute("n="), attribute("r=")) else {
        return Err(MALFORMED);
    };
    let user = escaped.replace("=2C", ",").replace("=3D", "=");
    if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(escaped) {
        return Err(rejection(&user, OTHER_USER));
    }
    let credential = credential_or_decoy(users, &user, hash, &entropy);
    let nonce = format!("{client_nonce}{}", entropy.nonce);
    let salt = BASE64.encode(&credential.salt);
    let reply = format!("r={nonce},s={salt},i={}", credential.iterations);
    let challenge = Challenge {
        user,
        credential,
        header: BASE64.encode(&token[..token.len() - bare.len()]),
        nonce,
        transcript: format!("{bare},{reply}"),
    };
    Ok(Step::Continue(
        Exchange::ScramFinal(challenge.into()),
        reply.into(),
    ))
}

impl Challenge {
    fn verify(self, token: &str) -> Result<Step, Rejection> {
        let (signed, proof) = token.rsplit_once(",p=").ok_or(MALFORMED)?;
        let proof = BASE64.decode(proof).map_err(|_| MALFORMED)?;
        let mut attributes = signed.split(',');
        let mut attribute = |name| attributes.next().and_then(|it| it.strip_prefix(name));
        // Older librdkafka puts its own nonce before the combined one a second time.
        let echoed = attribute("c=") == Some(&self.header)
            && attribute("r=").is_some_and(|nonce| nonce.ends_with(&self.nonce));
        if !echoed {
            return Err(rejection(&self.user, "the reply is not to this challenge"));
        }
        let transcript = format!("{},{signed}", self.transcript);
        let signature = self.credential.countersign(transcript.as_bytes(), &proof);
        let signature = signature.ok_or_else(|| rejection(&self.user, WRONG))?;
        let reply = format!("v={}", BASE64.encode(signature));
        Ok(Step::Done(self.user, reply.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::on_shards;

    // The example of RFC 7677, in which the password is "pencil".
    const FIRST: &str = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
    const NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const SALT: &str = "W22ZaJ0SNY7soEsUEjb6gQ==";
    const FINAL: &str = "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,\
                         p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

    /// Runs each conversation. It gives the server's tokens, then who logged in or why nobody did.
    fn converse(mechanism: Mechanism, conversations: Vec<Vec<String>>) -> Vec<Vec<String>> {
        on_shards(1, async move |shard| {
            let (pacer, mut users) = (&mut Pacer::new(shard.scheduler()), Users::default());
            let salt = BASE64.decode(SALT).unwrap();
            let credential =
                Credential::from_password(ScramHash::Sha256, "pencil", &salt, pacer).await;
            users.set("user".into(), vec![credential.clone()]);
            users.set("a,b=2C".into(), vec![credential]);
            let mut results = Vec::new();
            for tokens in conversations {
                let (mut exchange, mut said) = (Exchange::new(mechanism), Vec::new());
                for token in tokens {
                    let entropy = Entropy {
                        nonce: NONCE,
                        secret: b"secret",
                    };
                    match exchange
                        .step(token.as_bytes(), &users, entropy, pacer)
                        .await
                    {
                        Ok(Step::Continue(next, reply)) => {
                            said.push(String::from_utf8(reply).unwrap());
                            exchange = next;
                            continue;
                        }
                        Ok(Step::Done(user, reply)) => {
                            said.extend([String::from_utf8(reply).unwrap(), user]);
                        }
                        Ok(Step::Admitted(bearer)) => said.push(bearer.user),
                        Err(rejection) => said.push(rejection.cause.into()),
                    }
                    break;
                }
                results.push(said);
            }
            results
        })
    }

    fn scram(first: &str, last: &str) -> Vec<String> {
        converse(
            Mechanism::ScramSha256,
            vec![vec![first.into(), last.into()]],
        )
        .remove(0)
    }

    #[test]
    fn scram_follows_the_example_of_the_rfc() {
        let challenge = format!("r=rOprNGfwEbeRWgbNEkqO{NONCE},s={SALT},i=4096");
        let signature = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";
        assert_eq!(scram(FIRST, FINAL), [&challenge, signature, "user"]);
        assert!(scram("n,,n=a=2Cb=3D2C,r=x", FINAL)[0].contains(SALT));
    }

    #[test]
    fn an_unknown_user_is_challenged_like_any_other_and_then_refused() {
        let said = scram(&FIRST.replace("user", "nobody"), FINAL);
        assert!(said[0].ends_with("==,i=4096") && !said[0].contains(SALT));
        assert_eq!(said[1], WRONG);
        assert_eq!(said, scram(&FIRST.replace("user", "nobody"), FINAL));
    }

    #[test]
    fn no_change_to_either_scram_message_logs_in() {
        let mut conversations = Vec::new();
        for (which, message) in [FIRST, FINAL].into_iter().enumerate() {
            for at in 0..message.len() {
                let (head, tail) = (&message[..at], &message[at + 1..]);
                for changed in [
                    head.into(),
                    format!("{head}{tail}"),
                    format!("{head}é{tail}"),
                    format!("{head}3{tail}"),
                ] {
                    let mut tokens = vec![FIRST.to_owned(), FINAL.to_owned()];
                    tokens[which] = changed;
                    conversations.push(tokens);
                }
            }
        }
        conversations.push(vec![FIRST.replace("n,,", "y,,"), FINAL.into()]);
        for said in converse(Mechanism::ScramSha256, conversations) {
            assert_ne!(said.last().unwrap(), "user");
        }
    }

    #[test]
    fn plain_checks_the_password_against_the_scram_credential() {
        let cases = [
            ("\0user\0pencil", "user"),
            ("user\0user\0pencil", "user"),
            ("\0user\0pen", WRONG),
            ("\0user\0", WRONG),
            ("\0nobody\0pencil", WRONG),
            ("admin\0user\0pencil", OTHER_USER),
            ("user pencil", MALFORMED.cause),
        ];
        let said = converse(
            Mechanism::Plain,
            cases.map(|(token, _)| vec![token.into()]).into(),
        );
        let outcomes: Vec<_> = said.iter().map(|it| it.last().unwrap()).collect();
        assert_eq!(outcomes, cases.map(|(_, expected)| expected));
    }
}
