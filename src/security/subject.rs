//! A certificate's subject as Kafka spells it, which is by Java's `X500Principal.getName()`.
//!
//! Every spelling that can be allowed anything is an RFC 4514 string that gives back the subject's
//! attributes and their text, so two subjects share one only if they say the same.

use rustls::pki_types::CertificateDer;
use webpki::EndEntityCert;
use x509_cert::Certificate;
use x509_cert::der::{Decode, Length, Reader, SliceReader};

use super::Principal;

/// The attributes that have a name in RFC 2253, by their encoded OIDs. Others are spelt in hex.
const KEYWORDS: [(&[u8], &str); 9] = [
    (b"\x55\x04\x03", "CN"),
    (b"\x55\x04\x06", "C"),
    (b"\x55\x04\x07", "L"),
    (b"\x55\x04\x08", "ST"),
    (b"\x55\x04\x09", "STREET"),
    (b"\x55\x04\x0a", "O"),
    (b"\x55\x04\x0b", "OU"),
    (b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x01", "UID"),
    (b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x19", "DC"),
];

const UTF8_STRING: u8 = 12;
const BMP_STRING: u8 = 30;
/// PrintableString, TeletexString, IA5String and GeneralString.
const BYTE_STRINGS: [u8; 4] = [19, 20, 22, 27];

/// Names the holder of a verified certificate by its whole subject: `User:CN=orders,O=Acme`.
pub fn certificate_principal(certificate: &CertificateDer) -> Option<Principal> {
    let with_names = Certificate::from_der(certificate).ok();
    let with_names = with_names.map(|it| it.tbs_certificate().subject().to_string());
    principal(
        EndEntityCert::try_from(certificate).ok()?.subject(),
        with_names,
    )
}

/// `with_names` is the spelling that names every attribute, as in `EMAIL=a@example.com,CN=app`.
fn principal(subject: &[u8], with_names: Option<String>) -> Option<Principal> {
    let name = spell(subject, Element::exact_text).filter(|name| !name.is_empty())?;
    let lookalikes = [Element::java_17_text, Element::java_25_text];
    let lookalikes = lookalikes
        .into_iter()
        .filter_map(|text| spell(subject, text));
    Some(Principal::spelt(&name, with_names, lookalikes))
}

/// One DER value. The parser's own type refuses some strings, and sorts what Java leaves in order.
struct Element<'a> {
    tag: u8,
    content: &'a [u8],
    encoded: &'a [u8],
}

fn elements(mut bytes: &[u8]) -> Option<Vec<Element<'_>>> {
    let mut found = Vec::new();
    while !bytes.is_empty() {
        let mut reader = SliceReader::new(bytes).ok()?;
        let (tag, length) = (reader.read_byte().ok()?, Length::decode(&mut reader).ok()?);
        let content = reader.read_slice(length).ok()?;
        let (encoded, rest) = bytes.split_at(reader.position().try_into().ok()?);
        found.push(Element {
            tag,
            content,
            encoded,
        });
        bytes = rest;
    }
    Some(found)
}

impl<'a> Element<'a> {
    /// Java 17 reads every type of string as UTF-8.
    fn java_17_text(&self) -> Option<String> {
        let is_text =
            matches!(self.tag, UTF8_STRING | BMP_STRING) || BYTE_STRINGS.contains(&self.tag);
        is_text.then(|| String::from_utf8_lossy(self.content).into_owned())
    }

    /// Java 25 reads each by its type.
    fn java_25_text(&self) -> Option<String> {
        if self.tag == BMP_STRING {
            let units = self
                .content
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(u16::from_be_bytes);
            return Some(String::from_utf16_lossy(&Vec::from_iter(units)));
        }
        match BYTE_STRINGS.contains(&self.tag) {
            true => Some(self.content.iter().copied().map(char::from).collect()),
            false => self.java_17_text(),
        }
    }

    /// Java 17's reading, unless it could be another subject's: it has lost bytes, or has made
    /// plain letters out of the halves of wide ones, with no NUL left to show it.
    fn exact_text(&self) -> Option<String> {
        let text = self.java_17_text()?;
        let is_disguised = self.tag == BMP_STRING && !text.is_empty() && !text.contains('\0');
        (text.as_bytes() == self.content && !is_disguised).then_some(text)
    }
}

fn spell<'a>(subject: &'a [u8], text: fn(&Element<'a>) -> Option<String>) -> Option<String> {
    let attribute = |pair: &Element<'a>| {
        let [kind, value] = &elements(pair.content)?[..] else {
            return None;
        };
        let hex = || String::from_iter(value.encoded.iter().map(|byte| format!("{byte:02x}")));
        Some(
            match KEYWORDS.iter().find(|(oid, _)| *oid == kind.content) {
                Some((_, keyword)) => match text(value) {
                    Some(text) => format!("{keyword}={}", escape(&text)),
                    None => format!("{keyword}=#{}", hex()),
                },
                None => format!("{}=#{}", dotted(kind.content)?, hex()),
            },
        )
    };
    let relative_name = |set: &Element<'a>| {
        let attributes: Option<Vec<_>> = elements(set.content)?.iter().map(attribute).collect();
        Some(attributes?.join("+"))
    };
    let names: Option<Vec<_>> = elements(subject)?.iter().rev().map(relative_name).collect();
    Some(names?.join(","))
}

/// An arc may be a whole UUID.
fn dotted(oid: &[u8]) -> Option<String> {
    let mut arcs = oid.split_inclusive(|byte| *byte < 0x80).map(|digits| {
        let is_canonical = digits[0] != 0x80 && digits[digits.len() - 1] < 0x80;
        let add = |arc: u128, digit: &u8| Some(arc.checked_mul(128)? | u128::from(digit & 0x7f));
        digits.iter().try_fold(0, add).filter(|_| is_canonical)
    });
    let both = arcs.next()??;
    let root = (both / 40).min(2);
    let start = format!("{root}.{}", both - 40 * root);
    arcs.try_fold(start, |text, arc| Some(format!("{text}.{}", arc?)))
}

fn escape(text: &str) -> String {
    let blank = [' ', '\r'];
    let inner =
        text.len() - text.trim_start_matches(blank).len()..text.trim_end_matches(blank).len();
    let mut escaped = String::new();
    for (at, character) in text.char_indices() {
        match character {
            '\0' => escaped.push_str("\\00"),
            _ if ",=+<>#;\"\\".contains(character) || !inner.contains(&at) => {
                escaped.extend(['\\', character]);
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use x509_cert::name::Name;

    use super::*;

    type Attribute<'a> = (&'a [u8], u8, &'a [u8]);

    const CN: &[u8] = b"\x55\x04\x03";
    const O: &[u8] = b"\x55\x04\x0a";
    const SERIAL: &[u8] = b"\x55\x04\x05";
    const EMAIL: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x01";

    fn holder(subject: &[&[Attribute]]) -> Principal {
        let der = |tag, content: &[u8]| [&[tag, content.len() as u8], content].concat();
        let pair =
            |(oid, tag, value): &Attribute| der(0x30, &[der(6, oid), der(*tag, value)].concat());
        let set = |pairs: &&[Attribute]| der(0x31, &Vec::from_iter(pairs.iter().flat_map(pair)));
        let content = Vec::from_iter(subject.iter().flat_map(set));
        let with_names = Name::from_der(&der(0x30, &content)).ok();
        principal(&content, with_names.map(|it| it.to_string())).unwrap()
    }

    /// What OpenJDK 17 prints for each.
    #[test]
    fn a_subject_is_spelt_as_java_spells_it() {
        let uuid =
            b"\x69\x83\xf0\x9d\xa7\xeb\xcf\xde\xe0\xc7\xa1\xa7\xb2\xc0\x94\x8c\xc8\xf9\xd7\x76";
        let cases: [(&[&[Attribute]], &str); 12] = [
            (
                &[&[(CN, 12, b"app")], &[(EMAIL, 22, b"a@b")]],
                "1.2.840.113549.1.9.1=#1603614062,CN=app",
            ),
            (
                &[&[(SERIAL, 19, b"42")], &[(CN, 19, b"app")]],
                "CN=app,2.5.4.5=#13023432",
            ),
            (
                &[&[(CN, 12, br#"a=b#,+<>;"\"#)]],
                r#"CN=a\=b\#\,\+\<\>\;\"\\"#,
            ),
            (&[&[(CN, 12, b"  a \n\r ")]], "CN=\\ \\ a \n\\\r\\ "),
            (&[&[(CN, 12, b"  ")]], r"CN=\ \ "),
            (&[&[(O, 12, b"zz"), (CN, 12, b"a")]], "O=zz+CN=a"),
            (&[&[(CN, 12, b"a")], &[], &[(CN, 12, b"")]], "CN=,,CN=a"),
            (&[&[(CN, 20, "Müller".as_bytes())]], "CN=Müller"),
            (&[&[(CN, 30, b"\0a\0b")]], r"CN=\00a\00b"),
            (&[&[(CN, 28, b"\0\0\0a")]], "CN=#1c0400000061"),
            (&[&[(b"\x88\x37\x03", 12, b"x")]], "2.999.3=#0c0178"),
            (
                &[&[(uuid, 12, b"x")]],
                "2.25.329800735698586629295641978511506172918=#0c0178",
            ),
        ];
        for (subject, expected) in cases {
            assert_eq!(holder(subject).name(), format!("User:{expected}"));
        }
    }

    #[test]
    fn the_spelling_with_names_is_the_same_principal() {
        let holder = holder(&[&[(CN, 12, b"a=b")], &[(EMAIL, 22, b"a@b")]]);
        assert!(holder.is("User:EMAIL=a@b,CN=a=b"));
        assert!(!holder.may_be("User:EMAIL=a@b,CN=a"));
    }

    #[test]
    fn a_reading_that_another_subject_shares_can_only_be_denied() {
        for (tag, value, shared) in [
            (20, &b"M\xfcller"[..], "User:CN=M\u{fffd}ller"),
            (20, b"M\xfcller", "User:CN=Müller"),
            (30, b"root", "User:CN=root"),
            (30, b"\0r\0o\0o\0t", "User:CN=root"),
        ] {
            let holder = holder(&[&[(CN, tag, value)]]);
            assert!(holder.may_be(shared) && !holder.is(shared), "{shared}");
        }
    }

    #[test]
    fn no_subject_is_allowed_what_another_is() {
        let pieces = [
            "a", "=", "\\", "#", ",", "+", " ", "\n", "\r", "\0", "0a", "00", "CN=", "#0c0161",
        ];
        let (mut rng, mut owners) = (fastrand::Rng::with_seed(11), HashMap::new());
        for _ in 0..20_000 {
            let attribute = |_| {
                let text = String::from_iter(
                    (0..rng.usize(..4)).map(|_| pieces[rng.usize(..pieces.len())]),
                );
                (
                    [CN, CN, EMAIL][rng.usize(..3)],
                    [12, 22, 28, 30][rng.usize(..4)],
                    text,
                )
            };
            let mut said = Vec::from_iter((0..2).map(attribute));
            said.truncate(rng.usize(1..3));
            let sets = Vec::from_iter(
                said.iter()
                    .map(|(oid, tag, text)| [(*oid, *tag, text.as_bytes())]),
            );
            let holder = holder(&Vec::from_iter(sets.iter().map(|set| &set[..])));
            let said = Vec::from_iter(said.iter().map(|(oid, _, text)| (*oid, text.clone())));
            for name in holder.spellings() {
                assert_eq!(
                    *owners.entry(name.to_owned()).or_insert(said.clone()),
                    said,
                    "{name}"
                );
            }
        }
    }
}
