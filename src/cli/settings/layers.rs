//! Turns the file and the variables into flags, placed before the real ones.
//!
//! A higher layer replaces a whole list, but only single names of a table.

use std::collections::BTreeMap;
use std::error::Error;
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, Args, Command, ValueHint};

use super::{Settings, file};
use crate::cli::paths::{Role, locate};

const PREFIX: &str = "WHITTLE_";

/// One value for the flag with this name.
pub type Assignment = (String, OsString);

/// Every setting, by the name of its flag.
pub struct Catalogue(BTreeMap<String, Arg>);

impl Catalogue {
    pub fn new() -> Self {
        let mut command = Settings::augment_args(Command::new("serve").disable_help_flag(true));
        command.build();
        let flags = command.get_arguments();
        let named = flags.filter_map(|flag| Some((flag.get_long()?.to_owned(), flag.clone())));
        Self(named.collect())
    }

    pub fn get(&self, name: &str) -> Option<&Arg> {
        self.0.get(name)
    }

    /// The setting whose name is most like `name`, and how alike they are, from 0 to 1.
    pub fn nearest(&self, name: &str) -> (&str, f64) {
        let name = name.to_ascii_lowercase();
        let likeness = |known: &str| strsim::normalized_damerau_levenshtein(&name, known);
        let scored = self.0.keys().map(|it| (it.as_str(), likeness(it)));
        scored
            .max_by(|a, b| a.1.total_cmp(&b.1))
            .unwrap_or(("", 0.0))
    }
}

/// Whether the setting's values are pairs that make up a table.
pub fn is_table(setting: &Arg) -> bool {
    let names = setting.get_value_names().unwrap_or_default();
    names.iter().any(|name| name == "NAME=VALUE")
}

/// Like [`assign`], for a value that may be a path. A relative one starts at `base`.
pub fn assign_from(base: &Path, setting: &Arg, value: &OsStr) -> Result<Assignment> {
    if setting.get_value_hint() != ValueHint::AnyPath || value.is_empty() {
        return assign(setting, value);
    }
    let path = locate(value.as_ref(), base, Role::of(setting));
    let path = path.map_err(|cause| anyhow!("{value:?} is not valid: {cause}"))?;
    assign(setting, path.as_ref())
}

/// Runs a value through its flag's parser, so that a refusal can say where the value came from.
pub fn assign(setting: &Arg, value: &OsStr) -> Result<Assignment> {
    let name = setting.get_long().unwrap_or_default().to_owned();
    let alone = Arg::new("value")
        .long(name.clone())
        .ignore_case(true)
        .value_parser(setting.get_value_parser().clone());
    let assignment = (name, value.to_owned());
    let command = Command::new("serve").no_binary_name(true).arg(alone);
    let Err(error) = command.try_get_matches_from([as_flag(&assignment)]) else {
        return Ok(assignment);
    };
    let choices = error.get(ContextKind::ValidValue).map(|it| it.to_string());
    let cause = match (error.source(), choices.filter(|it| !it.is_empty())) {
        (Some(cause), _) => cause.to_string(),
        (None, Some(choices)) => format!("write one of {choices}"),
        (None, None) if error.kind() == ErrorKind::InvalidValue => "it may not be empty".into(),
        (None, None) => error.kind().to_string(),
    };
    Err(anyhow!("{value:?} is not valid: {cause}"))
}

fn as_flag((name, value): &Assignment) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(value);
    flag
}

/// The arguments to parse in place of `flags`. A command without `--config` keeps its own.
pub fn layered(
    cli: Command,
    mut flags: Vec<OsString>,
    variables: &BTreeMap<OsString, OsString>,
) -> Result<Vec<OsString>> {
    // What is wrong with the flags is reported by the parse that follows.
    let matches = cli.clone().ignore_errors(true).try_get_matches_from(&flags);
    let Some((name, given)) = matches.as_ref().ok().and_then(|it| it.subcommand()) else {
        return Ok(flags);
    };
    let ("serve" | "inspect" | "check" | "tune", Some(command)) = (name, cli.find_subcommand(name))
    else {
        return Ok(flags);
    };
    let catalogue = Catalogue::new();
    let from_variables = read_variables(&catalogue, variables)?;
    let path = given.get_one::<PathBuf>("config").cloned().or_else(|| {
        let (_, path) = from_variables.iter().find(|(name, _)| name == "config")?;
        Some(path.into())
    });
    let mut from_file = match path {
        Some(path) => {
            let found = locate(&path, "".as_ref(), Role::Input);
            let found =
                found.map_err(|cause| anyhow!("cannot read the settings in {path:?}: {cause}"));
            file::read(&catalogue, &found?)?
        }
        None => Vec::new(),
    };
    from_file.retain(|(name, _)| {
        catalogue.get(name).is_some_and(is_table) || from_variables.iter().all(|it| it.0 != *name)
    });
    // The other flags of `inspect` are a client's, though some are named as a broker's are.
    let is_shared = |setting: &str| name != "inspect" || setting == "data-dir";
    let lower = from_file.iter().chain(&from_variables);
    let lower = lower
        .filter(|(name, _)| is_shared(name))
        .filter(|(name, _)| {
            let mut own = command.get_arguments();
            own.find(|it| it.get_long() == Some(name))
                .is_some_and(|flag| {
                    let source = given.value_source(flag.get_id().as_str());
                    is_table(flag) || source != Some(ValueSource::CommandLine)
                })
        });
    flags.splice(2..2, lower.map(as_flag));
    Ok(flags)
}

fn read_variables(
    catalogue: &Catalogue,
    variables: &BTreeMap<OsString, OsString>,
) -> Result<Vec<Assignment>> {
    let mut assignments = Vec::new();
    // Compose files and unit files often leave a variable empty to mean that it is unset.
    for (variable, value) in variables.iter().filter(|(_, value)| !value.is_empty()) {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(PREFIX) else {
            continue;
        };
        let name = name.to_ascii_lowercase().replace('_', "-");
        if let Some(setting) = catalogue.get(&name) {
            let assignment = assign_from("".as_ref(), setting, value);
            assignments.push(assignment.with_context(|| variable.into_owned())?);
        // Kubernetes sets many such variables for a service named whittle, so only near misses count.
        } else if let (nearest, 0.75..) = catalogue.nearest(&name) {
            let nearest = nearest.to_ascii_uppercase().replace('-', "_");
            let advice = format!("did you mean {PREFIX}{nearest}?");
            writeln!(io::stderr(), "warning: {variable:?} is ignored; {advice}")?;
        }
    }
    Ok(assignments)
}
