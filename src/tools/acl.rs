//! `whittle acl`: who may do what.

use anyhow::{Result, ensure};
use clap::{Args, Subcommand, ValueEnum};
use serde_json::json;

use super::client::{Acl, Client};
use super::connect::Connect;
use super::lists::{List, all, list_of};
use super::output::{Outcome, confirm_plan, table};

// Each name's position is its code in the protocol.
const RESOURCE_TYPES: &[&str] = &[
    "",
    "",
    "topic",
    "group",
    "cluster",
    "transactional-id",
    "delegation-token",
    "user",
];
const PATTERNS: &[&str] = &["", "", "", "literal", "prefixed"];
const PERMISSIONS: &[&str] = &["", "", "deny", "allow"];
#[rustfmt::skip]
const OPERATIONS: &[&str] = &[
    "", "", "all", "read", "write", "create", "delete", "alter", "describe", "cluster-action",
    "describe-configs", "alter-configs", "idempotent-write", "create-tokens", "describe-tokens", "two-phase-commit",
];
const CLUSTER_NAME: &str = "kafka-cluster";

#[derive(Args)]
pub struct Acls {
    #[command(subcommand)]
    action: Action,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    connect: Connect,
}

#[derive(Subcommand)]
enum Action {
    /// Create an ACL for each combination of principal, operation, resource and host
    Create(Selection),
    /// List the ACLs, or those that match all of the flags
    List(Selection),
    /// Delete the ACLs that `list` shows with the same flags
    Delete {
        #[command(flatten)]
        selection: Selection,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
struct Selection {
    /// A user's name, a certificate's subject or *, with or without `User:`; repeat it for more
    #[arg(long = "principal", value_name = "NAME", value_parser = parse_principal)]
    principals: Vec<String>,
    /// Such as read,write,describe-configs, or all
    #[arg(long = "operation", short, value_name = "LIST", value_parser = list_of(parse_operation))]
    operations: Vec<List<i8>>,
    /// A topic, or * for all; repeat it for more
    #[arg(long = "topic", value_name = "NAME", value_delimiter = ',')]
    topics: Vec<String>,
    /// A group, or * for all; repeat it for more
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<String>,
    /// A transactional id, or * for all; repeat it for more
    #[arg(long = "transactional-id", value_name = "NAME")]
    transactional_ids: Vec<String>,
    /// The cluster itself
    #[arg(long)]
    cluster: bool,
    /// The names are prefixes
    #[arg(long, conflicts_with = "cluster")]
    prefixed: bool,
    /// The client's IP address; repeat it for more [default: * to create]
    #[arg(long = "host", value_name = "ADDRESS", value_delimiter = ',')]
    hosts: Vec<String>,
    /// [default: allow to create]
    #[arg(long, ignore_case = true)]
    permission: Option<Permission>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Permission {
    Deny = 2,
    Allow = 3,
}

impl Acls {
    pub fn run(self) -> Result<()> {
        let client = &mut self.connect.client()?;
        let outcome = match self.action {
            Action::Create(selection) => {
                let acls = selection.combinations()?;
                client.create_acls(&acls)?;
                show(&acls)
            }
            Action::List(selection) => show(&selection.matching(client)?),
            Action::Delete { selection, yes } => {
                let acls = selection.matching(client)?;
                ensure!(
                    !acls.is_empty(),
                    "no ACL matches; `whittle acl list` shows them all"
                );
                let (mut outcome, count) = (show(&acls), acls.len());
                confirm_plan(&outcome.text, &format!("Delete these {count} ACL(s)?"), yes)?;
                client.delete_acls(&acls)?;
                outcome.text = format!("Deleted {count} ACL(s).\n");
                outcome
            }
        };
        outcome.print(self.json)
    }
}

impl Selection {
    /// Each one's type, name and pattern.
    fn resources(&self) -> Vec<(i8, &str, i8)> {
        let pattern = code(PATTERNS, if self.prefixed { "prefixed" } else { "literal" });
        let named = [
            ("topic", &self.topics),
            ("group", &self.groups),
            ("transactional-id", &self.transactional_ids),
        ];
        let named = named
            .into_iter()
            .flat_map(|(kind, names)| names.iter().map(move |name| (kind, &**name)));
        let all = named.chain(self.cluster.then_some(("cluster", CLUSTER_NAME)));
        // A topic's name has no spaces, so those are from a list.
        all.map(|(kind, name)| {
            (
                code(RESOURCE_TYPES, kind),
                if kind == "topic" { name.trim() } else { name },
                pattern,
            )
        })
        .collect()
    }

    fn combinations(&self) -> Result<Vec<Acl>> {
        let resources = self.resources();
        ensure!(
            !self.principals.is_empty() && !self.operations.is_empty() && !resources.is_empty(),
            "an ACL needs --principal, --operation, and --topic, --group, --transactional-id or --cluster"
        );
        for (_, name, _) in &resources {
            ensure!(
                !name.ends_with('*') || (*name == "*" && !self.prefixed),
                "in {name:?} the * would stand for itself; for a prefix, leave it out and give --prefixed"
            );
        }
        let any_host = ["*".to_owned()];
        let hosts = if self.hosts.is_empty() {
            &any_host
        } else {
            &self.hosts[..]
        };
        let mut acls = Vec::new();
        for principal in &self.principals {
            for &(resource_type, name, pattern) in &resources {
                for &operation in all(&self.operations) {
                    acls.extend(hosts.iter().map(|host| Acl {
                        principal: principal.clone(),
                        resource_type,
                        resource_name: name.to_owned(),
                        pattern,
                        operation,
                        permission: self.permission.unwrap_or(Permission::Allow) as i8,
                        host: host.trim().to_owned(),
                    }));
                }
            }
        }
        Ok(acls)
    }

    fn matching(&self, client: &mut Client) -> Result<Vec<Acl>> {
        fn admits<T: PartialEq>(given: &[T], value: &T) -> bool {
            given.is_empty() || given.contains(value)
        }
        let (resources, operations) = (
            self.resources(),
            Vec::from_iter(all(&self.operations).copied()),
        );
        let mut acls = client.acls()?;
        acls.retain(|acl| {
            admits(&self.principals, &acl.principal)
                && admits(&operations, &acl.operation)
                && admits(
                    &resources,
                    &(acl.resource_type, &acl.resource_name, acl.pattern),
                )
                && admits(&self.hosts, &acl.host)
                && (!self.prefixed || acl.pattern == code(PATTERNS, "prefixed"))
                && self.permission.is_none_or(|it| it as i8 == acl.permission)
        });
        Ok(acls)
    }
}

fn show(acls: &[Acl]) -> Outcome {
    let titles = [
        "principal",
        "permission",
        "operation",
        "resource",
        "name",
        "pattern",
        "host",
    ];
    let rows = acls.iter().map(|acl| {
        [
            acl.principal.clone(),
            name(PERMISSIONS, acl.permission),
            name(OPERATIONS, acl.operation),
            name(RESOURCE_TYPES, acl.resource_type),
            acl.resource_name.clone(),
            name(PATTERNS, acl.pattern),
            acl.host.clone(),
        ]
    });
    let object = |row: [String; 7]| {
        json!(serde_json::Map::from_iter(
            titles
                .map(String::from)
                .into_iter()
                .zip(row.map(Into::into))
        ))
    };
    Outcome {
        json: rows.clone().map(object).collect(),
        text: table(titles, rows),
    }
}

fn code(names: &[&str], name: &str) -> i8 {
    names
        .iter()
        .position(|it| *it == name)
        .expect("a name from the table") as i8
}

fn name(names: &[&str], code: i8) -> String {
    let known = names.get(code as usize).filter(|it| !it.is_empty());
    known.map_or(code.to_string(), |it| it.to_string())
}

/// Takes `DescribeConfigs`, `DESCRIBE_CONFIGS` and `describe-configs`.
fn parse_operation(text: &str) -> Result<i8, String> {
    let letters = |text: &str| text.replace(['-', '_'], "").to_ascii_lowercase();
    let found = OPERATIONS
        .iter()
        .position(|it| !it.is_empty() && letters(it) == letters(text));
    found
        .map(|it| it as i8)
        .ok_or_else(|| format!("write one of {}", OPERATIONS[2..].join(", ")))
}

fn parse_principal(text: &str) -> Result<String, String> {
    match text.trim().split_once(':') {
        _ if text.trim().is_empty() => Err("it may not be empty".into()),
        Some((kind, name)) if kind.eq_ignore_ascii_case("user") => Ok(format!("User:{name}")),
        // Another broker may know other types, such as Group.
        Some((kind, _)) if kind.chars().all(char::is_alphabetic) => Ok(text.trim().to_owned()),
        _ => Ok(format!("User:{}", text.trim())),
    }
}
