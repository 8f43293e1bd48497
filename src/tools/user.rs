//! `whittle user`: SCRAM credentials. A password never appears among the arguments.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use rustix::termios::{LocalModes, OptionalActions, tcgetattr, tcsetattr};
use serde_json::json;

use super::client::Client;
use super::connect::{Connect, read_password};
use super::interrupt::{catch_interrupts, is_interrupted};
use super::output::{Outcome, comma_list, confirm, table};

#[derive(Args)]
pub struct User {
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
    /// Create a user, or give one a new password. It is asked for, or read from standard input
    Create {
        name: String,
        /// A file whose first line is the new password
        #[arg(long, value_name = "FILE")]
        new_password_file: Option<PathBuf>,
        /// Replace the password if the user exists
        #[arg(long)]
        replace: bool,
    },
    /// List the users
    List,
    /// Delete a user. Its ACLs stay
    Delete {
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
    },
}

impl User {
    pub fn run(self) -> Result<()> {
        let client = &mut self.connect.client()?;
        let outcome = match self.action {
            Action::Create {
                name,
                new_password_file,
                replace,
            } => create(client, bare(&name), new_password_file.as_deref(), replace)?,
            Action::List => list(client)?,
            Action::Delete { name, yes } => delete(client, bare(&name), yes)?,
        };
        outcome.print(self.json)
    }
}

/// ACLs and the audit trail write a user as `User:NAME`.
pub fn bare(name: &str) -> &str {
    name.strip_prefix("User:").unwrap_or(name)
}

fn create(client: &mut Client, name: &str, file: Option<&Path>, replace: bool) -> Result<Outcome> {
    let exists = client.users()?.contains_key(name);
    ensure!(
        replace || !exists,
        "the user {name:?} exists; to change its password, give --replace"
    );
    let password = match file {
        Some(file) => read_password(file)?,
        None if io::stdin().is_terminal() => ask_password()?,
        None => read_password("/dev/stdin".as_ref())?,
    };
    client.set_password(name, &password)?;
    Ok(Outcome {
        text: match exists {
            true => format!("Changed the password of {name:?}.\n"),
            false => format!("Created {name:?}.\n"),
        },
        json: json!({ "name": name, "created": !exists }),
    })
}

/// Asks twice, and does not show what is typed.
fn ask_password() -> Result<String> {
    let (input, usual) = (io::stdin(), tcgetattr(io::stdin())?);
    let mut silent = usual.clone();
    silent.local_modes.remove(LocalModes::ECHO);
    silent.local_modes.insert(LocalModes::ECHONL);
    let ask = |prompt: &str| {
        write!(io::stderr(), "{prompt}")?;
        // A signal ends this wait, but would not end a read.
        let mut typed = [rustix::event::PollFd::new(
            &input,
            rustix::event::PollFlags::IN,
        )];
        let _ = rustix::event::poll(&mut typed, None);
        ensure!(!is_interrupted(), "nothing was changed");
        let mut line = [0; 4096];
        let length = rustix::io::read(&input, &mut line)?;
        let line = str::from_utf8(&line[..length]).context("the password is not UTF-8")?;
        Ok(line.trim_end_matches('\n').to_owned())
    };
    // Ctrl-C must not leave the terminal without its echo.
    catch_interrupts();
    tcsetattr(&input, OptionalActions::Now, &silent)?;
    let answers = ask("New password: ").and_then(|first| Ok((first, ask("Again: ")?)));
    tcsetattr(&input, OptionalActions::Now, &usual)?;
    let (first, second) = answers?;
    ensure!(
        first == second,
        "the two passwords differ, so nothing was changed"
    );
    ensure!(!first.is_empty(), "the password may not be empty");
    Ok(first)
}

fn list(client: &mut Client) -> Result<Outcome> {
    let users = client.users()?.into_iter();
    let users = Vec::from_iter(
        users.map(|(name, all)| (name, Vec::from_iter(all.iter().map(|it| it.name())))),
    );
    Ok(Outcome {
        text: table(
            ["user", "mechanisms"],
            users
                .iter()
                .map(|(name, all)| [name.clone(), comma_list(all)]),
        ),
        json: users
            .iter()
            .map(|(name, all)| json!({ "name": name, "mechanisms": all }))
            .collect(),
    })
}

fn delete(client: &mut Client, name: &str, yes: bool) -> Result<Outcome> {
    let mechanisms = client.users()?.remove(name);
    let mechanisms = mechanisms.with_context(|| format!("there is no user {name:?}"))?;
    confirm(&format!("Delete the user {name:?}?"), yes)?;
    client.delete_user(name, &mechanisms)?;
    Ok(Outcome {
        text: format!("Deleted {name:?}.\n"),
        json: json!({ "name": name, "deleted": true }),
    })
}
