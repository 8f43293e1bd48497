//! The set of ACLs, and the decision that follows from it.
//!
//! What no entry allows is denied, and a denial beats any allowance.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound;

use rpds::{RedBlackTreeMapSync, RedBlackTreeSetSync};

use super::acl::{ANY_USER, WILDCARD};
use super::{
    Acl, AclFilter, Entry, Operation, Pattern, PatternType, Permission, Principal, Resource,
    ResourceType,
};

/// A principal, and the address that it connects from.
#[derive(Clone, Copy)]
pub struct Requester<'a> {
    pub principal: &'a Principal,
    pub address: IpAddr,
}

impl Requester<'_> {
    /// What `entry` says of this requester doing `asked`, if it says anything.
    fn verdict(self, entry: &Entry, asked: Operation) -> Option<Permission> {
        let (covered, named) = match entry.permission {
            Permission::Allow => (
                entry.operation.implies(asked),
                self.principal.is(&entry.principal),
            ),
            Permission::Deny => (
                [Operation::All, asked].contains(&entry.operation),
                self.principal.may_be(&entry.principal),
            ),
        };
        let here = |host: IpAddr| host.to_canonical() == self.address.to_canonical();
        let applies = covered
            && (named || entry.principal == ANY_USER)
            && (entry.host == WILDCARD || entry.host.parse().is_ok_and(here));
        applies.then_some(entry.permission)
    }
}

type Entries = RedBlackTreeSetSync<Entry>;
type ByName = RedBlackTreeMapSync<String, Entries>;

/// A clone shares all that it does not change, so a change costs the same however many there are.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Acls {
    patterns: BTreeMap<(ResourceType, PatternType), ByName>,
    count: usize,
}

impl Acls {
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let by_name = self.patterns.get(&(acl.pattern.resource, acl.pattern.kind));
        let entries = by_name.and_then(|by_name| by_name.get(&acl.pattern.name));
        entries.is_some_and(|entries| entries.contains(&acl.entry))
    }

    pub fn insert(&mut self, acl: Acl) {
        self.count += usize::from(!self.contains(&acl));
        let Acl { pattern, entry } = acl;
        let by_name = self.patterns.entry((pattern.resource, pattern.kind));
        let by_name = by_name.or_default();
        match by_name.get_mut(&pattern.name) {
            Some(entries) => entries.insert_mut(entry),
            None => by_name.insert_mut(pattern.name, Entries::from_iter([entry])),
        }
    }

    pub fn remove(&mut self, Acl { pattern, entry }: &Acl) {
        if let Some(by_name) = self.patterns.get_mut(&(pattern.resource, pattern.kind))
            && let Some(entries) = by_name.get_mut(&pattern.name)
        {
            self.count -= usize::from(entries.remove_mut(entry));
            if entries.is_empty() {
                by_name.remove_mut(&pattern.name);
            }
        }
    }

    /// Has an item for each ACL, so that the caller can yield between them: the ACL if `filter`
    /// selects it. Those of one pattern are adjacent.
    pub fn select(&self, filter: &AclFilter) -> impl Iterator<Item = Option<Acl>> {
        let patterns = self.patterns.iter();
        let named = patterns.flat_map(|(kind, by_name)| by_name.iter().map(move |it| (*kind, it)));
        named.flat_map(move |((resource, kind), (name, entries))| {
            let pattern = Pattern {
                resource,
                kind,
                name: name.clone(),
            };
            entries.iter().map(move |entry| {
                filter.matches(&pattern, entry).then(|| Acl {
                    pattern: pattern.clone(),
                    entry: entry.clone(),
                })
            })
        })
    }

    pub fn allows(&self, requester: Requester, operation: Operation, resource: Resource) -> bool {
        let (kind, name) = (resource.kind(), resource.name());
        let literal = [name, WILDCARD].map(|name| self.literal(kind, name));
        let covering = literal.into_iter().flatten();
        let entries = covering.chain(self.prefixes_of(kind, name)).flatten();
        let verdicts = entries.filter_map(|entry| requester.verdict(entry, operation));
        verdicts.min() == Some(Permission::Allow)
    }

    /// Whether there is any resource of this type on which the requester may do `operation`.
    pub fn allows_any(
        &self,
        requester: Requester,
        operation: Operation,
        kind: ResourceType,
    ) -> bool {
        let says = |entries: &Entries, permission| {
            let mut verdicts = entries
                .iter()
                .map(|entry| requester.verdict(entry, operation));
            verdicts.any(|verdict| verdict == Some(permission))
        };
        let denies = |entries| says(entries, Permission::Deny);
        if self.literal(kind, WILDCARD).is_some_and(denies) {
            return false;
        }
        PatternType::ALL.iter().any(|&pattern| {
            let mut named = self.patterns.get(&(kind, pattern)).into_iter().flatten();
            named.any(|(name, entries)| {
                says(entries, Permission::Allow)
                    && !denies(entries)
                    && !self.prefixes_of(kind, name).any(denies)
            })
        })
    }

    fn literal(&self, kind: ResourceType, name: &str) -> Option<&Entries> {
        self.patterns.get(&(kind, PatternType::Literal))?.get(name)
    }

    /// The entries of each prefixed pattern that covers `name`, longest first.
    fn prefixes_of<'a>(
        &'a self,
        kind: ResourceType,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Entries> {
        let by_name = self.patterns.get(&(kind, PatternType::Prefixed));
        let mut below = Bound::Included(name);
        std::iter::from_fn(move || {
            loop {
                let mut candidates = by_name?.range::<str, _>((Bound::Unbounded, below));
                let (prefix, entries) = candidates.next_back()?;
                if name.starts_with(prefix) {
                    below = Bound::Excluded(prefix);
                    return Some(entries);
                }
                // Whatever sorts between this one and what it shares with the name is no prefix.
                let pairs = name.chars().zip(prefix.chars());
                let shared = pairs.take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8());
                below = Bound::Included(&name[..shared.sum()]);
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Operation::*;
    use super::PatternType::*;
    use super::Permission::*;
    use super::*;

    fn acl(permission: Permission, operation: Operation, kind: PatternType, name: &str) -> Acl {
        Acl {
            pattern: Pattern {
                resource: ResourceType::Topic,
                kind,
                name: name.into(),
            },
            entry: Entry {
                principal: "User:ann".into(),
                host: "*".into(),
                operation,
                permission,
            },
        }
    }

    fn set(acls: &[Acl]) -> Acls {
        let mut set = Acls::default();
        acls.iter().for_each(|acl| set.insert(acl.clone()));
        set
    }

    fn as_requester<T>(user: &str, address: &str, ask: impl Fn(Requester) -> T) -> T {
        ask(Requester {
            principal: &Principal::user(user),
            address: address.parse().unwrap(),
        })
    }

    fn ann_may(acls: &Acls, operation: Operation, topic: &str) -> bool {
        as_requester("ann", "::1", |ann| {
            acls.allows(ann, operation, Resource::Topic(topic))
        })
    }

    #[test]
    fn an_allowance_implies_describe_and_a_denial_implies_nothing() {
        let acls = set(&[
            acl(Allow, Write, Literal, "t"),
            acl(Deny, Read, Literal, "t"),
        ]);
        let found =
            [Write, Describe, Read, Delete, DescribeConfigs].map(|it| ann_may(&acls, it, "t"));
        assert_eq!(found, [true, true, false, false, false]);
    }

    #[test]
    fn an_entry_binds_only_its_principal_host_and_resource_type() {
        let mut local = acl(Allow, All, Literal, "*");
        local.entry.host = "127.0.0.2".into();
        let acls = set(&[local]);
        let may = |user, address, resource| {
            as_requester(user, address, |requester| {
                acls.allows(requester, Read, resource)
            })
        };
        assert!(may("ann", "127.0.0.2", Resource::Topic("t")));
        assert!(may("ann", "::ffff:127.0.0.2", Resource::Topic("t")));
        assert!(!may("ann", "127.0.0.3", Resource::Topic("t")));
        assert!(!may("bob", "127.0.0.2", Resource::Topic("t")));
        assert!(!may("ann", "127.0.0.2", Resource::Group("t")));
    }

    #[test]
    fn an_allowance_that_a_denial_covers_opens_no_topic_at_all() {
        let any = |acls: &[Acl]| {
            as_requester("ann", "::1", |ann| {
                set(acls).allows_any(ann, Write, ResourceType::Topic)
            })
        };
        let allowed = || acl(Allow, Write, Prefixed, "ab");
        assert!(any(&[allowed(), acl(Deny, All, Prefixed, "abc")]));
        assert!(any(&[allowed(), acl(Deny, All, Literal, "ab")]));
        assert!(!any(&[allowed(), acl(Deny, All, Prefixed, "a")]));
        assert!(!any(&[allowed(), acl(Deny, Write, Literal, "*")]));
        assert!(!any(&[acl(Allow, Read, Literal, "*")]));
    }

    #[test]
    fn the_index_decides_as_a_plain_list_does() {
        let mut rng = fastrand::Rng::with_seed(7);
        let name = |rng: &mut fastrand::Rng| -> String {
            let letters = 0..rng.usize(1..5);
            letters.map(|_| ['a', 'é', 'è'][rng.usize(..3)]).collect()
        };
        for _ in 0..200 {
            let (mut list, mut acls) = (Vec::<Acl>::new(), Acls::default());
            for _ in 0..rng.usize(..30) {
                let permission = [Allow, Allow, Allow, Deny][rng.usize(..4)];
                let kind = [Literal, Prefixed][rng.usize(..2)];
                let next = acl(permission, Read, kind, &name(&mut rng));
                assert_eq!(acls.contains(&next), list.contains(&next));
                if list.contains(&next) {
                    acls.remove(&next);
                    list.retain(|other| *other != next);
                } else {
                    acls.insert(next.clone());
                    list.push(next);
                }
            }
            assert_eq!(acls.count(), list.len());
            for _ in 0..30 {
                let topic = name(&mut rng);
                let covering = list.iter().filter(|acl| match acl.pattern.kind {
                    Literal => acl.pattern.name == topic,
                    Prefixed => topic.starts_with(&acl.pattern.name),
                });
                let said: Vec<_> = covering.map(|acl| acl.entry.permission).collect();
                let expected = said.contains(&Allow) && !said.contains(&Deny);
                assert_eq!(ann_may(&acls, Read, &topic), expected, "{topic} {list:?}");
            }
        }
    }
}
