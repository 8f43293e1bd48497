//! Why rustls refused a certificate, and the `openssl` command that makes one that it takes.

use rustls::{AlertDescription as Alert, CertificateError, Error};

macro_rules! reissue {
    ($cause:literal) => {
        concat!(
            $cause,
            "; issue one with `printf 'subjectAltName=DNS:HOST\\nbasicConstraints=CA:FALSE\\n' > ext; \
             openssl req -new -key KEY -subj /CN=NAME | \
             openssl x509 -req -CA ca.crt -CAkey ca.key -CAcreateserial -days 365 -extfile ext -out new.crt`"
        )
    };
}

macro_rules! rekey {
    ($cause:literal) => {
        concat!(
            $cause,
            "; make a key with `openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-384 \
             -out new.key`, and a certificate for it"
        )
    };
}

const VERSION_1: &str = reissue!(
    "the certificate is X.509 version 1, as `openssl x509 -req` writes without extensions"
);
pub const NO_NAMES: &str =
    reissue!("the certificate has no subject alternative name, and its common name does not count");
pub const AUTHORITY_AS_LEAF: &str = reissue!(
    "the certificate is a CA's (CA:TRUE), which can only sign others and must not come first in a \
     chain; one that signs itself needs `openssl req -x509 -addext basicConstraints=CA:FALSE`"
);
const NOT_AN_AUTHORITY: &str = "a certificate that is not a CA's has signed another; \
     issue it again by `openssl x509 -req -extfile ext`, with basicConstraints=CA:TRUE in ext";
const WRONG_PURPOSE: &str = "issue it again by `openssl x509 -req -extfile ext`, \
     with extendedKeyUsage=serverAuth,clientAuth in ext";
const UNKNOWN_ISSUER: &str = "no trusted CA signed the certificate, or its chain lacks an \
     intermediate; try `openssl verify -CAfile ca.crt -untrusted CHAIN CHAIN`";
pub const NEW_KEY: &str = rekey!(
    "it must be RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519, and P-521 is not supported"
);
const SIGNATURE: &str = rekey!(
    "the chain has a signature by P-521, SHA-1 or another algorithm that is not supported; \
     sign with `openssl x509 -req -sha256`, or if the CA's key is the cause, replace the CA"
);
const NONE_SHOWN: &str = rekey!(
    "the other side has no certificate, or one with a key that is not supported, such as P-521"
);
const NOTHING_IN_COMMON: &str =
    rekey!("the other side's key may be of a kind that is not supported, such as P-521");
const OURS_REFUSED: &str = "the other side refused this side's certificate, and its log says why; \
     `openssl x509 -text -noout -in CERT` must show version 3, no CA:TRUE and no P-521";

/// The library's own words, then the cause and the cure where they are known.
pub fn explain(error: &Error) -> String {
    match remedy(error) {
        // The library has no words for these, only the names of its types.
        Some(remedy) if matches!(error, Error::InvalidCertificate(CertificateError::Other(_))) => {
            remedy.into()
        }
        Some(remedy) => format!("{error}: {remedy}"),
        None => error.to_string(),
    }
}

/// The same, for the error of a stream.
pub fn explain_io(error: &std::io::Error) -> Option<String> {
    error.get_ref()?.downcast_ref().map(explain)
}

fn remedy(error: &Error) -> Option<&'static str> {
    use CertificateError::*;
    Some(match error {
        Error::InvalidCertificate(Other(other)) => match other.0.downcast_ref()? {
            webpki::Error::UnsupportedCertVersion => VERSION_1,
            webpki::Error::CaUsedAsEndEntity => AUTHORITY_AS_LEAF,
            webpki::Error::EndEntityUsedAsCa => NOT_AN_AUTHORITY,
            _ => return None,
        },
        Error::InvalidCertificate(NotValidForNameContext { presented, .. }) => {
            match presented.is_empty() {
                true => NO_NAMES,
                false => {
                    reissue!("connect by one of those names, or add this one (IP: for an address)")
                }
            }
        }
        Error::InvalidCertificate(
            UnsupportedSignatureAlgorithmContext { .. }
            | UnsupportedSignatureAlgorithmForPublicKeyContext { .. },
        ) => SIGNATURE,
        Error::InvalidCertificate(InvalidPurposeContext { .. }) => WRONG_PURPOSE,
        Error::InvalidCertificate(UnknownIssuer) => UNKNOWN_ISSUER,
        Error::NoCertificatesPresented => NONE_SHOWN,
        Error::AlertReceived(Alert::CertificateRequired) => "give --tls-cert and --tls-key",
        Error::AlertReceived(Alert::HandshakeFailure) => NOTHING_IN_COMMON,
        Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate
            | Alert::DecryptError,
        ) => OURS_REFUSED,
        _ => return None,
    })
}
