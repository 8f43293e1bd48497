//! `whittle cluster`: a cluster's state, and moving its replicas and leaders, internal topics included.

mod election;
mod moves;
mod plan;
mod status;

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};

use self::moves::{Moves, elect};
use super::client::{Client, partition_name};
use super::connect::Connect;
use super::output::{Outcome, confirm};
use crate::model::{ErrorCode, NodeId, PartitionName};

#[derive(Args)]
pub struct Cluster {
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
    /// Show the nodes, their leaders and disks, and the replicas that are out of sync
    Status,
    /// Even out replicas and leaders over the nodes
    Rebalance(Caution),
    /// Hand a node's partitions to other leaders, for maintenance. It keeps its replicas
    Drain {
        node: i32,
        #[command(flatten)]
        caution: Caution,
    },
    /// Move all replicas off a node, and once it is stopped, remove it from the cluster
    Decommission {
        node: i32,
        #[command(flatten)]
        caution: Caution,
    },
    /// Put one partition's replicas on these nodes
    Move {
        topic: String,
        partition: i32,
        /// Such as 4,2,3. The first is the preferred leader
        #[arg(long, required = true, value_name = "NODES", value_delimiter = ',')]
        to: Vec<i32>,
        #[command(flatten)]
        caution: Caution,
    },
    /// Have partitions led by their preferred leaders, or by whichever replica is left
    Elect(election::Elect),
}

#[derive(Args)]
struct Caution {
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

impl Cluster {
    pub fn run(self) -> Result<()> {
        let client = &mut self.connect.client()?;
        let outcome = match self.action {
            Action::Status => status::status(client)?,
            Action::Rebalance(caution) => rebalance(client, caution)?,
            Action::Drain { node, caution } => drain(client, NodeId(node), caution)?,
            Action::Decommission { node, caution } => decommission(client, NodeId(node), caution)?,
            Action::Move {
                topic,
                partition,
                to,
                caution,
            } => move_one(client, partition_name(&topic, partition), &to, caution)?,
            Action::Elect(elect) => elect.run(client)?,
        };
        outcome.print(self.json)
    }
}

impl Caution {
    /// Shows the plan, asks `question` if there is one, and runs `work`, which says what came of it.
    fn carry_out(
        &self,
        moves: &Moves,
        question: Option<&str>,
        work: impl FnOnce() -> Result<String>,
    ) -> Result<Outcome> {
        let mut outcome = moves.describe();
        outcome.json["done"] = (!self.dry_run).into();
        if !self.dry_run {
            write!(io::stderr(), "{}", outcome.text)?;
            // A script needs no --yes for what loses nothing.
            let is_watched = io::stdin().is_terminal() && moves.changes().next().is_some();
            if let Some(question) = question.or(is_watched.then_some("Go on?")) {
                confirm(question, self.yes)?;
            }
            outcome.text = work()? + "\n";
        }
        Ok(outcome)
    }
}

fn rebalance(client: &mut Client, caution: Caution) -> Result<Outcome> {
    let mut moves = Moves::new(client)?;
    let layout = &mut moves.after;
    let mut holders = layout.partitions.values().flat_map(|it| &it.replicas);
    if let Some(down) = holders.find(|node| !layout.nodes.contains_key(node)) {
        bail!(
            "node {down} has replicas and is down; start it, or run `whittle cluster decommission {down}`"
        );
    }
    layout.rebalance();
    caution.carry_out(&moves, None, || {
        moves.make(client, |_| true)?;
        elect(client, |_, leader, replicas| {
            leader.as_ref() != replicas.first()
        })?;
        Ok("The cluster is balanced.".into())
    })
}

fn drain(client: &mut Client, node: NodeId, caution: Caution) -> Result<Outcome> {
    let mut moves = Moves::new(client)?;
    let is_known = moves
        .after
        .partitions
        .values()
        .any(|it| it.replicas.contains(&node));
    ensure!(
        is_known || moves.after.nodes.contains_key(&node),
        "the cluster has no node {node}"
    );
    let stuck = moves.after.drain(node);
    let warning = stuck.first().map(|first| {
        format!(
            "{first} and {} more have no other replica in sync, and would be away with node {node}; \
             wait for their replicas, or add some with `whittle topic alter --replication-factor`",
            stuck.len() - 1
        )
    });
    let mut outcome = caution.carry_out(&moves, None, || {
        moves.make(client, |_| false)?;
        elect(client, |name, leader, _| {
            leader == Some(node) && stuck.binary_search(name).is_err()
        })?;
        match &warning {
            Some(warning) => bail!("the other leaders have moved, but {warning}"),
            None => Ok(format!(
                "Node {node} leads no partition. `whittle cluster rebalance` undoes that."
            )),
        }
    })?;
    outcome
        .text
        .extend(warning.iter().map(|it| format!("{it}\n")));
    outcome.json["warning"] = warning.into();
    Ok(outcome)
}

fn decommission(client: &mut Client, node: NodeId, caution: Caution) -> Result<Outcome> {
    let mut moves = Moves::new(client)?;
    let is_up = moves.after.nodes.contains_key(&node);
    moves.after.evacuate(node)?;
    let (question, mut is_removed) = (format!("Take node {node} out of the cluster?"), false);
    let mut outcome = caution.carry_out(&moves, Some(&question), || {
        moves.make(client, |_| true)?;
        if is_up {
            return Ok(format!(
                "Node {node} holds no replica. Stop it, and run this again to remove it."
            ));
        }
        // The others take a moment to miss a node that has just stopped.
        let deadline = Instant::now() + client.timeout();
        while let Err(error) = client.unregister(node) {
            let is_early = error.code() == Some(ErrorCode::InvalidRequest);
            ensure!(is_early && Instant::now() < deadline, error);
            std::thread::sleep(Duration::from_millis(250));
        }
        is_removed = true;
        Ok(format!(
            "Removed node {node}. Take it out of the other nodes' peers."
        ))
    })?;
    outcome.json["removed"] = is_removed.into();
    Ok(outcome)
}

fn move_one(
    client: &mut Client,
    name: PartitionName,
    to: &[i32],
    caution: Caution,
) -> Result<Outcome> {
    let mut moves = Moves::new(client)?;
    let placed = moves.after.partitions.get_mut(&name);
    let placed =
        placed.with_context(|| format!("{:?} has no partition {}", name.topic, name.index))?;
    let question = (to.len() < placed.replicas.len()).then_some("Leave it with fewer replicas?");
    placed.replicas = to.iter().copied().map(NodeId).collect();
    caution.carry_out(&moves, question, || {
        moves.make(client, |it| *it == name)?;
        Ok(format!("Moved {name}."))
    })
}

/// Gives each of a topic's partitions this many replicas, and waits for them. Says whether any has more now.
pub fn set_replication_factor(
    client: &mut Client,
    topic: &str,
    count: usize,
    validate_only: bool,
) -> Result<bool> {
    let mut moves = Moves::new(client)?;
    moves.after.resize(topic, count)?;
    if !validate_only {
        write!(io::stderr(), "{}", moves.describe().text)?;
        moves.make(client, |name| *name.topic == *topic)?;
    }
    Ok(moves
        .changes()
        .any(|(_, before, after)| before.len() > after.len()))
}
