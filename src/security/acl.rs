//! Kafka's access control entries, and the filters that select them.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::model::{ApiError, ErrorCode};

/// The only name that the cluster resource has.
pub const CLUSTER_NAME: &str = "kafka-cluster";
pub const WILDCARD: &str = "*";
pub const ANY_USER: &str = "User:*";
const MAX_NAME_BYTES: usize = 1024;

/// An enum whose discriminants are the protocol's codes, and whose names are stored.
macro_rules! coded {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $code:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum $name {
            $($variant = $code,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn from_code(code: i8) -> Option<Self> {
                Self::ALL.iter().copied().find(|each| *each as i8 == code)
            }
        }
    };
}

coded! {
    Operation {
        All = 2,
        Read = 3,
        Write = 4,
        Create = 5,
        Delete = 6,
        Alter = 7,
        Describe = 8,
        ClusterAction = 9,
        DescribeConfigs = 10,
        AlterConfigs = 11,
        IdempotentWrite = 12,
        CreateTokens = 13,
        DescribeTokens = 14,
        TwoPhaseCommit = 15,
    }
}
coded! {
    /// No API asks about the last two, but tools that copy a Kafka cluster's ACLs send them.
    ResourceType {
        Topic = 2,
        Group = 3,
        Cluster = 4,
        TransactionalId = 5,
        DelegationToken = 6,
        User = 7,
    }
}
coded! {
    PatternType {
        Literal = 3,
        Prefixed = 4,
    }
}
coded! {
    Permission {
        Deny = 2,
        Allow = 3,
    }
}

impl Operation {
    /// Whether an entry that allows `self` allows `asked` too.
    pub(super) fn implies(self, asked: Self) -> bool {
        match (self, asked) {
            (Self::All, _) | (Self::AlterConfigs, Self::DescribeConfigs) => true,
            (Self::Read | Self::Write | Self::Delete | Self::Alter, Self::Describe) => true,
            _ => self == asked,
        }
    }
}

/// What a request acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    Cluster,
}

impl<'a> Resource<'a> {
    pub fn kind(self) -> ResourceType {
        match self {
            Self::Topic(_) => ResourceType::Topic,
            Self::Group(_) => ResourceType::Group,
            Self::TransactionalId(_) => ResourceType::TransactionalId,
            Self::Cluster => ResourceType::Cluster,
        }
    }

    pub fn name(self) -> &'a str {
        match self {
            Self::Topic(name) | Self::Group(name) | Self::TransactionalId(name) => name,
            Self::Cluster => CLUSTER_NAME,
        }
    }

    /// What a client gets when it may not do `operation` here.
    pub fn refusal(self, operation: Operation) -> ApiError {
        let code = match self {
            Self::Topic(_) => ErrorCode::TopicAuthorizationFailed,
            Self::Group(_) => ErrorCode::GroupAuthorizationFailed,
            Self::TransactionalId(_) => ErrorCode::TransactionalIdAuthorizationFailed,
            Self::Cluster => ErrorCode::ClusterAuthorizationFailed,
        };
        // Without the name, which a request by topic id must not learn.
        let message = format!("No ACL allows {operation:?} on this {:?}", self.kind());
        ApiError::new(code, message)
    }
}

/// The resources that an entry applies to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub resource: ResourceType,
    pub kind: PatternType,
    pub name: String,
}

/// Who may, or may not, do what from where.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub principal: String,
    pub host: String,
    pub operation: Operation,
    pub permission: Permission,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "super::stored::StoredAcl", into = "super::stored::StoredAcl")]
pub struct Acl {
    pub pattern: Pattern,
    pub entry: Entry,
}

/// An ACL or a filter as the protocol carries it. Only a filter may leave a name out.
#[derive(Clone, Copy, Debug)]
pub struct AclFields<'a> {
    pub resource: i8,
    pub name: Option<&'a str>,
    pub pattern: i8,
    pub principal: Option<&'a str>,
    pub host: Option<&'a str>,
    pub operation: i8,
    pub permission: i8,
}

fn invalid(message: String) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, message)
}

fn known<T>(what: &str, code: i8, parse: fn(i8) -> Option<T>) -> Result<T, ApiError> {
    parse(code).ok_or_else(|| invalid(format!("{code} is not a valid {what} here")))
}

impl Acl {
    /// Refuses an entry that could never match, since a denial that is inert is a hole.
    pub fn parse(fields: AclFields) -> Result<Self, ApiError> {
        let text = |what: &str, text: Option<&str>| match text {
            Some(text) if (1..=MAX_NAME_BYTES).contains(&text.len()) => Ok(text.to_owned()),
            _ => Err(invalid(format!(
                "the {what} must have 1 to {MAX_NAME_BYTES} bytes"
            ))),
        };
        let pattern = Pattern {
            resource: known("resource type", fields.resource, ResourceType::from_code)?,
            kind: known("pattern type", fields.pattern, PatternType::from_code)?,
            name: text("resource name", fields.name)?,
        };
        let entry = Entry {
            principal: text("principal", fields.principal)?,
            host: text("host", fields.host)?,
            operation: known("operation", fields.operation, Operation::from_code)?,
            permission: known("permission", fields.permission, Permission::from_code)?,
        };
        let (principal, host) = (&entry.principal, &entry.host);
        if pattern.resource == ResourceType::Cluster && pattern.name != CLUSTER_NAME {
            Err(invalid(format!("the cluster's name is {CLUSTER_NAME}")))
        } else if principal.strip_prefix("User:").is_none_or(str::is_empty) {
            Err(invalid(format!(
                "write the principal {principal:?} as User:NAME"
            )))
        } else if host != WILDCARD && host.parse::<IpAddr>().is_err() {
            Err(invalid(format!(
                "the host {host:?} is neither an IP address nor *"
            )))
        } else {
            Ok(Self { pattern, entry })
        }
    }
}

/// Selects ACLs for DescribeAcls and DeleteAcls. `None` matches anything.
#[derive(Debug)]
pub struct AclFilter<'a> {
    resource: Option<ResourceType>,
    name: Option<&'a str>,
    pattern: PatternFilter,
    principal: Option<&'a str>,
    host: Option<&'a str>,
    operation: Option<Operation>,
    permission: Option<Permission>,
}

#[derive(Debug)]
enum PatternFilter {
    Any,
    /// Every pattern that covers the resource with the filter's name.
    Covering,
    Only(PatternType),
}

impl<'a> AclFilter<'a> {
    pub fn parse(fields: AclFields<'a>) -> Result<Self, ApiError> {
        const ANY: i8 = 1;
        const MATCH: i8 = 2;
        fn any_or<T>(
            what: &str,
            code: i8,
            parse: fn(i8) -> Option<T>,
        ) -> Result<Option<T>, ApiError> {
            (code != ANY).then(|| known(what, code, parse)).transpose()
        }
        Ok(Self {
            resource: any_or("resource type", fields.resource, ResourceType::from_code)?,
            name: fields.name,
            pattern: match fields.pattern {
                ANY => PatternFilter::Any,
                MATCH => PatternFilter::Covering,
                code => PatternFilter::Only(known("pattern type", code, PatternType::from_code)?),
            },
            principal: fields.principal,
            host: fields.host,
            operation: any_or("operation", fields.operation, Operation::from_code)?,
            permission: any_or("permission", fields.permission, Permission::from_code)?,
        })
    }

    pub fn matches(&self, pattern: &Pattern, entry: &Entry) -> bool {
        let named = self.name.is_none_or(|name| name == pattern.name);
        let selected = match self.pattern {
            PatternFilter::Any => named,
            PatternFilter::Only(kind) => named && kind == pattern.kind,
            PatternFilter::Covering => self.name.is_none_or(|name| match pattern.kind {
                PatternType::Literal => named || pattern.name == WILDCARD,
                PatternType::Prefixed => name.starts_with(&pattern.name),
            }),
        };
        selected
            && self.resource.is_none_or(|it| it == pattern.resource)
            && self.principal.is_none_or(|it| it == entry.principal)
            && self.host.is_none_or(|it| it == entry.host)
            && self.operation.is_none_or(|it| it == entry.operation)
            && self.permission.is_none_or(|it| it == entry.permission)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READ_ORDERS: AclFields = AclFields {
        resource: ResourceType::Topic as i8,
        name: Some("orders"),
        pattern: PatternType::Literal as i8,
        principal: Some("User:ann"),
        host: Some("*"),
        operation: Operation::Read as i8,
        permission: Permission::Allow as i8,
    };

    fn changed(change: impl Fn(&mut AclFields<'static>)) -> AclFields<'static> {
        let mut fields = READ_ORDERS;
        change(&mut fields);
        fields
    }

    #[test]
    fn an_entry_that_could_never_match_is_refused() {
        for (fields, expected) in [
            (changed(|f| f.principal = Some("ann")), "as User:NAME"),
            (changed(|f| f.principal = Some("User:")), "as User:NAME"),
            (changed(|f| f.host = Some("app1")), "IP address"),
            (changed(|f| f.name = Some("")), "resource name"),
            (changed(|f| f.resource = 4), "kafka-cluster"),
            (changed(|f| f.operation = 1), "valid operation"),
            (changed(|f| f.pattern = 2), "valid pattern type"),
        ] {
            let error = Acl::parse(fields).unwrap_err();
            assert_eq!(error.code, ErrorCode::InvalidRequest);
            assert!(error.message.contains(expected), "{error}");
        }
    }

    #[test]
    fn a_match_filter_finds_every_pattern_that_covers_the_name() {
        let acls = [
            ("orders", 3),
            ("*", 3),
            ("ord", 4),
            ("ord", 3),
            ("orders", 4),
        ]
        .map(|(name, kind)| changed(|f| (f.name, f.pattern) = (Some(name), kind)))
        .map(|fields| Acl::parse(fields).unwrap());
        let found = |kind| {
            let filter = AclFilter::parse(changed(|f| f.pattern = kind)).unwrap();
            let each = acls.each_ref();
            each.map(|acl| filter.matches(&acl.pattern, &acl.entry))
        };
        assert_eq!(found(1), [true, false, false, false, true]);
        assert_eq!(found(2), [true, true, true, false, true]);
        assert_eq!(found(3), [true, false, false, false, false]);
    }
}
