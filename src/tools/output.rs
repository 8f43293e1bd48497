//! How commands speak: results on standard output, and questions and progress on standard error.

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::client::printable;
pub use crate::record::json_line;

/// What a command has to say, to people and to scripts.
pub struct Outcome {
    pub text: String,
    pub json: Value,
}

impl Outcome {
    pub fn print(self, as_json: bool) -> Result<()> {
        match as_json {
            true => writeln!(io::stdout(), "{}", json_line(&self.json))?,
            false => write!(io::stdout(), "{}", self.text)?,
        }
        Ok(())
    }
}

/// Bytes as text that is safe on a terminal.
pub fn escaped(bytes: &[u8]) -> String {
    let escape = |it: std::str::Utf8Chunk| {
        format!("{}{}", printable(it.valid()), it.invalid().escape_ascii())
    };
    bytes.utf8_chunks().map(escape).collect()
}

/// A line on standard error. A command does not fail because nobody reads it.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", printable(&text.to_string()));
}

pub fn confirm(question: &str, yes: bool) -> Result<()> {
    if yes {
        return Ok(());
    }
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    if io::stdin().lock().read_line(&mut answer)? == 0 {
        writeln!(io::stderr())?;
        bail!("there was no answer, so nothing was changed; a script can give --yes");
    }
    let agreed = matches!(answer.trim().to_lowercase().as_str(), "y" | "yes");
    ensure!(agreed, "nothing was changed");
    Ok(())
}

/// Shows what is about to change, and asks.
pub fn confirm_plan(plan: &str, question: &str, yes: bool) -> Result<()> {
    if !yes {
        write!(io::stderr(), "{plan}")?;
    }
    confirm(question, yes)
}

/// A figure that may be unknown.
pub fn cell(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn comma_list(items: impl IntoIterator<Item: ToString>) -> String {
    Vec::from_iter(items.into_iter().map(|it| it.to_string())).join(",")
}

/// Aligns columns under their titles, and escapes what is in them.
pub fn table<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut lines = vec![titles.map(str::to_owned)];
    lines.extend(rows.into_iter().map(|row| row.map(|it| printable(&it))));
    let width = |column: usize| lines.iter().map(|it| it[column].chars().count()).max();
    let widths = Vec::from_iter((0..N).filter_map(width));
    let lay_out = |line: &[String; N]| {
        let cells = line.iter().zip(&widths);
        let line = String::from_iter(cells.map(|(cell, width)| format!("{cell:width$}  ")));
        format!("{}\n", line.trim_end())
    };
    lines.iter().map(lay_out).collect()
}

/// Says how far long work has come: in place on a terminal, and in a line now and then elsewhere.
pub struct Progress {
    is_terminal: bool,
    shown_at: Instant,
}

impl Progress {
    pub fn start() -> Self {
        Self {
            is_terminal: io::stderr().is_terminal(),
            shown_at: Instant::now(),
        }
    }

    pub fn show(&mut self, line: impl FnOnce() -> String) {
        let interval = Duration::from_millis(if self.is_terminal { 250 } else { 5000 });
        if self.shown_at.elapsed() < interval {
            return;
        }
        self.shown_at = Instant::now();
        match self.is_terminal {
            true => _ = write!(io::stderr(), "\r\x1b[K{}\r", printable(&line())),
            false => note(line()),
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_terminal {
            let _ = write!(io::stderr(), "\x1b[K");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_control_character_gets_through_a_table_or_json() {
        let name = "a\x1b[2J\u{9b}\n";
        let laid_out = table(["name", "n"], [[name.into(), "1".into()]]);
        assert_eq!(
            laid_out,
            "name                n\na\\u{1b}[2J\\u{9b}\\n  1\n"
        );
        assert_eq!(json_line(&name), r#""a\u001b[2J\u009b\n""#);
    }
}
