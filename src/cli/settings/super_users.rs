//! The list of super users. Semicolons part it, since a certificate's subject has commas.

use crate::tools::lists::List;

pub fn parse(text: &str) -> Result<List<String>, String> {
    let mut principals = Vec::new();
    for item in split(text, &[';', '\n']).filter(|item| !item.is_empty()) {
        let name = item.strip_prefix("User:").unwrap_or(item).trim_start();
        let parts: Vec<_> = split(name, &[',']).collect();
        if matches!(name, "" | "*") {
            return Err("write one user's name".into());
        } else if name.starts_with(['"', '\'', '[']) {
            return Err("write names without quotes or brackets, parted by a semicolon".into());
        } else if parts.iter().all(|part| is_attribute(part)) {
            principals.push(format!("User:{name}"));
            // keytool prints a space after each comma, which no certificate's principal has.
            if parts.join(",") != name {
                principals.push(format!("User:{}", parts.join(",")));
            }
        } else if parts.len() > 1 || name.contains(" User:") {
            return Err(
                r"part users with a semicolon, as in admin;bob, and write a comma within a name as \,"
                    .into(),
            );
        } else {
            principals.push(format!("User:{}", name.replace(r"\,", ",")));
        }
    }
    Ok(List(principals))
}

/// `CN=app`, or `2.5.4.5=#13023432`.
fn is_attribute(text: &str) -> bool {
    let fits = |it: char| it.is_ascii_alphanumeric() || ".-".contains(it);
    let kind = text.split_once('=').map(|(kind, _)| kind.trim_end());
    kind.is_some_and(|kind| !kind.is_empty() && kind.chars().all(fits))
}

/// Splits and trims, but leaves alone what a backslash escapes.
fn split<'a>(text: &'a str, separators: &[char]) -> impl Iterator<Item = &'a str> {
    let mut is_escaped = false;
    let parts = text.split(move |character| {
        let parts = !is_escaped && separators.contains(&character);
        is_escaped = !is_escaped && character == '\\';
        parts
    });
    parts.map(|part| {
        let (part, kept) = (part.trim_start(), part.trim());
        let backslashes = kept.len() - kept.trim_end_matches('\\').len();
        part.get(..kept.len() + backslashes % 2).unwrap_or(kept)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_one_user_and_semicolons_part_several() {
        for (text, expected) in [
            ("User:admin;", &["admin"][..]),
            (" admin ; User: bob\r\nann", &["admin", "bob", "ann"]),
            ("", &[]),
            ("CN=app,O=Acme", &["CN=app,O=Acme"]),
            ("CN=app, O=Acme", &["CN=app, O=Acme", "CN=app,O=Acme"]),
            (
                r"CN=a\;b,O=Acme\, Inc\ ;c",
                &[r"CN=a\;b,O=Acme\, Inc\ ", "c"],
            ),
            (r"CN=a\\;b", &[r"CN=a\\", "b"]),
            (
                "CN=a+OU=b,2.5.4.5=#13023432",
                &["CN=a+OU=b,2.5.4.5=#13023432"],
            ),
            (r"Doe\, Jo", &["Doe, Jo"]),
        ] {
            let expected = Vec::from_iter(expected.iter().map(|name| format!("User:{name}")));
            assert_eq!(parse(text).unwrap().0, expected);
        }
    }

    #[test]
    fn users_parted_otherwise_are_not_taken_for_one() {
        for text in [
            "admin,bob",
            "admin,",
            "\"a;b\"",
            "User:a, User:b",
            "User:a User:b",
            "User:CN=a,User:CN=b",
            "CN=a,bob",
        ] {
            assert!(
                parse(text).is_err_and(|it| it.contains("semicolon")),
                "{text}"
            );
        }
    }
}
