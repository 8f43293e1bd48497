//! Paths that no shell has read: in the file, in a variable, or after `--flag=`.
//!
//! A path that exists is taken as it is written, however odd, since it may hold a broker's data.

use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use clap::{Arg, Command, ValueHint};

/// Has every path of a command and of its subcommands read by [`locate`].
pub fn located(command: Command) -> Command {
    let command = command.mut_args(|flag| match flag.get_value_hint() {
        hint @ (ValueHint::AnyPath | ValueHint::FilePath) => {
            let role = Role::of(&flag);
            let parser =
                PathBufValueParser::new().try_map(move |it| locate(&it, "".as_ref(), role));
            flag.value_parser(parser).value_hint(hint)
        }
        _ => flag,
    });
    command.mut_subcommands(located)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Directory,
    Input,
    /// A file to write, which may have any name.
    Output,
}

impl Role {
    pub fn of(flag: &Arg) -> Self {
        match flag.get_value_names() {
            Some([name]) if name == "DIR" => Self::Directory,
            _ if flag.get_value_hint() == ValueHint::FilePath => Self::Output,
            _ => Self::Input,
        }
    }
}

/// What `written` means, if a relative path starts at `base`.
pub fn locate(written: &Path, base: &Path, role: Role) -> Result<PathBuf, String> {
    let literal = base.join(written);
    if literal.exists() {
        return Ok(literal);
    }
    let meant = match written.strip_prefix("~") {
        Err(_) => literal,
        Ok(rest) => {
            let home = std::env::home_dir().filter(|home| home.is_absolute());
            match home.map(|home| home.join(rest)) {
                Some(at_home) if at_home.exists() => return Ok(at_home),
                _ if base.join("~").exists() => literal,
                Some(at_home) => at_home,
                None => return Err("this user has no home for ~; write the whole path".into()),
            }
        }
    };
    // The name of a directory that exists is no mistake.
    let existing = meant.ancestors().find(|it| it.exists());
    let new = existing.and_then(|it| meant.strip_prefix(it).ok());
    match mistake(written, new.unwrap_or(&meant), role) {
        Some(cause) if role == Role::Directory => Err(format!(
            "{cause}. If that is the directory's name, create it first"
        )),
        Some(cause) if role == Role::Input => Err(format!("there is no such file, and {cause}")),
        _ => Ok(meant),
    }
}

/// `new` is the end of the path, which does not exist.
fn mistake(written: &Path, new: &Path, role: Role) -> Option<&'static str> {
    let (whole, new) = (written.to_string_lossy(), new.to_string_lossy());
    let starts_a_path = |rest: &str| {
        ["/", "~/", "./", "../"]
            .iter()
            .any(|it| rest.starts_with(it))
    };
    let is_list = new
        .split([',', ';', ':', ' ', '\n'])
        .skip(1)
        .any(starts_a_path)
        || (role == Role::Directory
            && written.is_relative()
            && !starts_a_path(&whole)
            && new.contains([',', ';']));
    if is_list || new.ends_with([',', ';']) || new.starts_with("[\"") {
        Some("this is a list, but the setting takes one path")
    } else if new.starts_with('$') || new.contains("/$") || new.contains("${") {
        Some("variables are not expanded here; write the whole path")
    } else if whole.starts_with('~') && new.starts_with('~') {
        Some("only ~/ is expanded; write the whole path")
    } else if new.starts_with(['"', '\'']) {
        Some("the quotes are part of the value; take them out")
    } else if new.trim() != new {
        Some("the path starts or ends with white space; take it out")
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_shell_or_kafka_would_read_otherwise_is_refused_unless_it_exists() {
        let base = tempfile::tempdir().unwrap();
        let locate = |text: &str| locate(text.as_ref(), base.path(), Role::Directory);
        for (text, cause) in [
            ("a,b", "a list"),
            ("./c, ./d", "a list"),
            ("e:/f", "a list"),
            ("./i,", "a list"),
            ("[\"j\"]", "a list"),
            ("g /h", "a list"),
            ("$HOME/data", "variables"),
            ("data-${ID}", "variables"),
            ("~ann/data", "only ~/"),
            ("\"/data\"", "quotes"),
            ("data\r", "white space"),
        ] {
            assert!(locate(text).unwrap_err().contains(cause), "{text}");
            std::fs::create_dir_all(base.path().join(text)).unwrap();
            assert_eq!(locate(text), Ok(base.path().join(text)));
        }
        for text in [
            "fast data",
            "/no/such/a,b",
            "a,b/new",
            "10:30",
            "x~",
            "./~x",
        ] {
            assert_eq!(locate(text), Ok(base.path().join(text)));
        }
    }
}
