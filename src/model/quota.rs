//! Whom a quota is set for, and what it limits.

use std::fmt;

use super::{ConfigScope, DynamicConfigs};

/// It names a user, a client id or both.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QuotaEntity {
    pub user: Option<QuotaName>,
    pub client_id: Option<QuotaName>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum QuotaName {
    /// Each that has no quota under its own name.
    Default,
    Named(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QuotaKind {
    ProducedBytes,
    FetchedBytes,
    /// In hundredths of a second, so that the rate is a percentage of one core.
    RequestTime,
}

/// The quota of one kind that applies to a client.
#[derive(Debug, PartialEq)]
pub struct Quota<'a> {
    pub per_second: f64,
    /// The clients that agree in these share it.
    pub user: Option<&'a str>,
    pub client_id: Option<&'a str>,
}

impl QuotaKind {
    pub const ALL: [Self; 3] = [Self::ProducedBytes, Self::FetchedBytes, Self::RequestTime];

    pub fn name(self) -> &'static str {
        match self {
            Self::ProducedBytes => "producer_byte_rate",
            Self::FetchedBytes => "consumer_byte_rate",
            Self::RequestTime => "request_percentage",
        }
    }
}

impl DynamicConfigs {
    /// In Kafka's order: the user counts before the client id, and a name before the default.
    pub fn quota<'a>(
        &self,
        kind: QuotaKind,
        user: &'a str,
        client_id: &'a str,
    ) -> Option<Quota<'a>> {
        let forms = |name: &str| {
            [
                Some(QuotaName::Named(name.into())),
                Some(QuotaName::Default),
                None,
            ]
        };
        let of_user = |user: Option<QuotaName>| {
            forms(client_id).map(|client_id| QuotaEntity {
                user: user.clone(),
                client_id,
            })
        };
        forms(user)
            .into_iter()
            .flat_map(of_user)
            .find_map(|entity| {
                Some(Quota {
                    user: entity.user.as_ref().map(|_| user),
                    client_id: entity.client_id.as_ref().map(|_| client_id),
                    per_second: self
                        .get(&ConfigScope::Quota(entity), kind.name())?
                        .parse()
                        .ok()?,
                })
            })
    }
}

impl QuotaEntity {
    pub const USER: &str = "user";
    pub const CLIENT_ID: &str = "client-id";

    /// Each part's type and name, as Kafka's protocol has them. The default has no name.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, Option<&str>)> {
        let parts = [(Self::USER, &self.user), (Self::CLIENT_ID, &self.client_id)];
        parts
            .into_iter()
            .filter_map(|(kind, name)| match name.as_ref()? {
                QuotaName::Default => Some((kind, None)),
                QuotaName::Named(name) => Some((kind, Some(name.as_str()))),
            })
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts();
        let parts = parts.map(|(kind, name)| format!("{kind}={}", name.unwrap_or("<default>")));
        f.write_str(&Vec::from_iter(parts).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_specific_quota_applies_and_says_who_shares_it() {
        let (named, default) = (
            |it: &str| Some(QuotaName::Named(it.into())),
            || Some(QuotaName::Default),
        );
        let least_specific_first = [
            (None, default()),
            (None, named("app")),
            (default(), None),
            (default(), default()),
            (default(), named("app")),
            (named("ann"), None),
            (named("ann"), default()),
            (named("ann"), named("app")),
        ];
        let (mut configs, kind) = (DynamicConfigs::default(), QuotaKind::FetchedBytes);
        for (rate, (user, client_id)) in (1..).zip(least_specific_first) {
            let expected = Quota {
                per_second: rate.into(),
                user: user.as_ref().and(Some("ann")),
                client_id: client_id.as_ref().and(Some("app")),
            };
            let scope = ConfigScope::Quota(QuotaEntity { user, client_id });
            configs = configs.with(scope, &[(kind.name(), &rate.to_string())]);
            assert_eq!(configs.quota(kind, "ann", "app"), Some(expected));
        }
        assert_eq!(configs.quota(kind, "bob", "x").unwrap().per_second, 4.0);
        assert_eq!(configs.quota(QuotaKind::ProducedBytes, "ann", "app"), None);
    }
}
