//! Who a connection speaks for, as ACLs name it: `User:alice`.

use std::fmt;
use std::sync::Arc;

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Principal(Arc<Names>);

#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Names {
    own: String,
    /// Another spelling of a certificate's subject.
    alias: Option<String>,
    /// What Kafka may call this subject, and others too.
    lookalikes: Vec<String>,
}

impl Principal {
    pub fn user(name: &str) -> Self {
        Self::spelt(name, None, [])
    }

    pub(super) fn spelt(
        name: &str,
        alias: Option<String>,
        lookalikes: impl IntoIterator<Item = String>,
    ) -> Self {
        let other = |it: String| (it != name).then(|| format!("User:{it}"));
        Self(Arc::new(Names {
            own: format!("User:{name}"),
            alias: alias.and_then(other),
            lookalikes: lookalikes.into_iter().filter_map(other).collect(),
        }))
    }

    /// Every client of a listener that authenticates nobody.
    pub fn anonymous() -> Self {
        Self::user("ANONYMOUS")
    }

    /// As the audit trail has it.
    pub fn name(&self) -> &str {
        &self.0.own
    }

    /// Without `User:`, as a quota names it.
    pub fn user_name(&self) -> &str {
        &self.name()["User:".len()..]
    }

    pub(super) fn spellings(&self) -> impl Iterator<Item = &str> {
        [self.name()].into_iter().chain(self.0.alias.as_deref())
    }

    /// Whether what is allowed to `name` is allowed to this principal.
    pub fn is(&self, name: &str) -> bool {
        self.spellings().any(|it| it == name)
    }

    /// Whether what is denied to `name` is denied to this principal.
    pub(super) fn may_be(&self, name: &str) -> bool {
        self.is(name) || self.0.lookalikes.iter().any(|it| it == name)
    }
}

impl fmt::Debug for Principal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}
