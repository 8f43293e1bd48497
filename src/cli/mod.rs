//! The command line, and the settings of a broker. What the other subcommands do is in `tools`.

mod logging;
mod paths;
mod serve;
mod settings;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::tools::{acl, backup, cluster, consume, group, key, mirror, produce, quota, user};
use crate::tools::{bench, check, inspect, topic, tune};

#[derive(Parser)]
#[command(version, about, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker
    Serve(Box<serve::Serve>),
    /// Create, alter, describe, list or delete topics
    Topic(Box<topic::Topic>),
    /// Write lines or JSON from standard input to a topic
    Produce(Box<produce::Produce>),
    /// Print a topic's records
    Consume(Box<consume::Consume>),
    /// Print the records of one key
    Get(Box<key::Get>),
    /// End every record of one key, and erase them if asked
    Forget(Box<key::Forget>),
    /// List, describe, reset or delete consumer groups
    Group(Box<group::Group>),
    /// Create, list or delete users
    User(Box<user::User>),
    /// Create, list or delete ACLs
    Acl(Box<acl::Acls>),
    /// Create, list or delete the quotas of users and clients
    Quota(Box<quota::Quota>),
    /// Show a cluster's state, rebalance it, or take a node out
    Cluster(Box<cluster::Cluster>),
    /// Copy topics and groups' offsets from any Kafka broker, and keep every offset
    Mirror(Box<mirror::Mirror>),
    /// Keep a copy of a running cluster in a directory
    Backup(Box<backup::Backup>),
    /// Make a data directory of a backup
    Restore(backup::Restore),
    /// Load any Kafka broker, time it, and check what comes back
    Bench(Box<bench::Bench>),
    /// Verify, print or repair the data directory of a broker that is stopped, or ask why a record has ended
    Inspect(Box<inspect::Inspect>),
    /// Compare this machine with what a broker wants
    Check(check::Check),
    /// Show, make or undo the kernel settings that suit a broker
    Tune(tune::Tune),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match dispatch() {
        Ok(()) => ExitCode::SUCCESS,
        // A reader such as `head` has seen enough.
        Err(error) if error.downcast_ref().is_some_and(closed_pipe) => ExitCode::FAILURE,
        Err(error) => {
            logging::report_fatal(&error);
            ExitCode::FAILURE
        }
    }
}

fn dispatch() -> Result<()> {
    let (flags, variables) = (std::env::args_os().collect(), std::env::vars_os().collect());
    let arguments = settings::layered(Cli::command(), flags, &variables)?;
    let matches = paths::located(Cli::command()).get_matches_from(arguments);
    match Cli::from_arg_matches(&matches)?.command {
        Command::Serve(serve) => serve.run(),
        Command::Topic(topic) => topic.run(),
        Command::Produce(produce) => produce.run(),
        Command::Consume(consume) => consume.run(),
        Command::Get(get) => get.run(),
        Command::Forget(forget) => forget.run(),
        Command::Group(group) => group.run(),
        Command::User(user) => user.run(),
        Command::Acl(acl) => acl.run(),
        Command::Quota(quota) => quota.run(),
        Command::Cluster(cluster) => cluster.run(),
        Command::Mirror(mirror) => mirror.run(),
        Command::Backup(backup) => backup.run(),
        Command::Restore(restore) => restore.run(),
        Command::Bench(bench) => bench.run(),
        Command::Inspect(inspect) => inspect.run(),
        Command::Check(check) => check.run(),
        Command::Tune(tune) => tune.run(),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "whittle", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
    }
}
