//! `whittle quota`: limits on the rates of users and client ids.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::json;

use super::client::{Client, QuotaEntity};
use super::connect::{Connect, parse_assignment};
use super::output::{Outcome, confirm_plan, table};
use super::units::{format_size, parse_size};
use super::user::bare;

#[derive(Args)]
pub struct Quota {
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
    /// Set limits. Those that are not named stay as they are
    #[command(alias = "alter")]
    Create {
        /// Such as producer_byte_rate=10MiB, consumer_byte_rate=20MiB or request_percentage=50
        #[arg(required = true, value_name = "NAME=VALUE", value_parser = parse_limit)]
        limits: Vec<(String, f64)>,
        #[command(flatten)]
        entity: Entity,
    },
    /// List the quotas, or those of one user or client id
    List(Entity),
    /// Remove these limits, or all, of one user or client id
    Delete {
        #[arg(value_name = "NAME")]
        limits: Vec<String>,
        #[command(flatten)]
        entity: Entity,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

#[derive(Args)]
struct Entity {
    /// The user that the quota is for
    #[arg(long, value_name = "NAME")]
    principal: Option<String>,
    /// Every user that has no quota of its own
    #[arg(long, conflicts_with = "principal")]
    default_principal: bool,
    /// The client id that the quota is for
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Every client id that has no quota of its own
    #[arg(long, conflicts_with = "client_id")]
    default_client_id: bool,
}

type Quotas = BTreeMap<QuotaEntity, BTreeMap<String, f64>>;

impl Quota {
    pub fn run(self) -> Result<()> {
        let client = &mut self.connect.client()?;
        let outcome = match self.action {
            Action::Create { limits, entity } => {
                let entity = entity.exactly()?;
                client.alter_quota(
                    &entity,
                    &Vec::from_iter(limits.iter().map(|(name, value)| (&**name, Some(*value)))),
                )?;
                show(&Quotas::from([(entity, limits.into_iter().collect())]))
            }
            Action::List(entity) => {
                let (mut quotas, wanted) = (client.quotas()?, entity.parts());
                quotas.retain(|it, _| wanted.iter().all(|(kind, name)| it.get(kind) == Some(name)));
                show(&quotas)
            }
            Action::Delete {
                limits,
                entity,
                yes,
            } => delete(client, entity.exactly()?, &limits, yes)?,
        };
        outcome.print(self.json)
    }
}

impl Entity {
    fn parts(&self) -> QuotaEntity {
        let parts = [
            (
                "user",
                self.principal.as_deref().map(bare),
                self.default_principal,
            ),
            (
                "client-id",
                self.client_id.as_deref(),
                self.default_client_id,
            ),
        ];
        let given = parts
            .into_iter()
            .filter(|(_, name, is_default)| name.is_some() || *is_default);
        given
            .map(|(kind, name, _)| (kind.to_owned(), name.map(str::to_owned)))
            .collect()
    }

    fn exactly(&self) -> Result<QuotaEntity> {
        Some(self.parts()).filter(|it| !it.is_empty()).context(
            "say whose quota it is, with --principal, --default-principal, --client-id or --default-client-id",
        )
    }
}

fn delete(
    client: &mut Client,
    entity: QuotaEntity,
    names: &[String],
    yes: bool,
) -> Result<Outcome> {
    let limits = client.quotas()?.remove(&entity);
    let mut limits =
        limits.context("there is no such quota; `whittle quota list` shows them all")?;
    let names = Vec::from_iter(names.iter().map(|it| limit_name(it)));
    for name in &names {
        ensure!(
            limits.contains_key(name),
            "that quota has no limit {name:?}"
        );
    }
    limits.retain(|name, _| names.is_empty() || names.contains(name));
    let mut outcome = show(&Quotas::from([(entity.clone(), limits.clone())]));
    confirm_plan(&outcome.text, "Remove these limits?", yes)?;
    client.alter_quota(
        &entity,
        &Vec::from_iter(limits.keys().map(|name| (&**name, None))),
    )?;
    outcome.text = format!("Removed {} limit(s).\n", limits.len());
    Ok(outcome)
}

fn show(quotas: &Quotas) -> Outcome {
    let rows = quotas.iter().flat_map(|(entity, limits)| {
        let parts = entity.iter().rev();
        let parts =
            parts.map(|(kind, name)| format!("{kind}={}", name.as_deref().unwrap_or("<default>")));
        let entity = Vec::from_iter(parts).join(" ");
        limits.iter().map(move |(name, value)| {
            let value = match name.ends_with("byte_rate") {
                true => format!("{}/s", format_size(*value as u64)),
                false => value.to_string(),
            };
            [entity.clone(), name.clone(), value]
        })
    });
    Outcome {
        text: table(["for", "limit", "value"], rows),
        json: quotas
            .iter()
            .map(|(entity, limits)| json!({ "entity": entity, "limits": limits }))
            .collect(),
    }
}

fn limit_name(text: &str) -> String {
    text.to_ascii_lowercase().replace(['-', '.'], "_")
}

fn parse_limit(text: &str) -> Result<(String, f64), String> {
    let (name, value) = parse_assignment(text)?;
    let (name, value) = (
        limit_name(&name),
        value.trim_end_matches("/s").trim_end_matches('%'),
    );
    let number = match name.ends_with("byte_rate") {
        true => Some(parse_size(value)? as f64),
        false => value.parse().ok(),
    };
    let number = number.filter(|it| it.is_finite() && *it > 0.0);
    Ok((name, number.ok_or("write a number above zero")?))
}
