//! Reads the TOML file of settings.
//!
//! A key is a flag's name, with `-` or `_`. A table's name goes before its keys, so `cert` under
//! `[tls]` is `tls-cert`. A relative path starts at the file's own directory.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Arg, ArgAction, ValueHint};
use toml::de::{DeTable, DeValue};

use super::layers::{Assignment, Catalogue, assign, assign_from, is_table};
use crate::model::TextFile;

pub fn read(catalogue: &Catalogue, path: &Path) -> Result<Vec<Assignment>> {
    let text = TextFile::read(path).and_then(TextFile::exact);
    let text = text.with_context(|| format!("cannot read the settings in {path:?}"))?;
    let mut reader = Reader {
        catalogue,
        path,
        text: &text,
        seen: Vec::new(),
        assignments: Vec::new(),
    };
    let table = DeTable::parse(&text).map_err(|error| {
        let at = error.span().unwrap_or_default().start;
        let place = reader.place(at);
        match text.lines().nth(reader.line(at) - 1).and_then(lookalike) {
            Some(found) => anyhow!("{place}: {}; {found}", error.message()),
            None => anyhow!("{place}: {}", error.message()),
        }
    })?;
    reader.table("", table.get_ref())?;
    Ok(reader.assignments)
}

/// Names a character that pasting from a web page brings, and that the eye does not catch.
fn lookalike(line: &str) -> Option<String> {
    line.chars().find_map(|character| {
        let plain = match character {
            '\u{a0}' | '\u{2000}'..='\u{200b}' | '\u{202f}' | '\u{3000}' => "space",
            '\u{2018}'..='\u{201f}' => "quote",
            _ => return None,
        };
        let code = u32::from(character);
        Some(format!(
            "the line has U+{code:04X}, which is not a plain {plain}"
        ))
    })
}

struct Reader<'a> {
    catalogue: &'a Catalogue,
    path: &'a Path,
    text: &'a str,
    seen: Vec<String>,
    assignments: Vec<Assignment>,
}

impl Reader<'_> {
    fn line(&self, offset: usize) -> usize {
        let before = self.text.bytes().take(offset);
        1 + before.filter(|byte| *byte == b'\n').count()
    }

    fn place(&self, offset: usize) -> String {
        format!("{:?}, line {}", self.path, self.line(offset))
    }

    fn table(&mut self, prefix: &str, table: &DeTable) -> Result<()> {
        for (key, value) in table {
            let place = self.place(key.span().start);
            let own = key.get_ref().replace('_', "-");
            let name = format!("{prefix}{own}");
            let setting = self.catalogue.get(&name).filter(|_| name != "config");
            match (setting, value.get_ref()) {
                (Some(setting), DeValue::Table(pairs)) if is_table(setting) => {
                    self.pairs(setting, "", pairs)?;
                }
                (None, DeValue::Table(inner)) if !inner.is_empty() => {
                    self.table(&format!("{name}-"), inner)?;
                }
                // A heading whose keys are all commented out.
                (None, DeValue::Table(_)) => {}
                (Some(setting), value) => {
                    self.claim(&name)
                        .and_then(|()| self.setting(setting, value))
                        .with_context(|| format!("{place}: {name}"))?;
                }
                (None, _) if name == "config" => bail!("{place}: one file cannot name another"),
                (None, _) if self.catalogue.get(&own).is_some() => {
                    bail!("{place}: {own} belongs above the first [heading]")
                }
                (None, _) => {
                    let (nearest, _) = self.catalogue.nearest(&name);
                    bail!("{place}: there is no setting {name:?}; the nearest is {nearest:?}")
                }
            }
        }
        Ok(())
    }

    /// TOML itself does not see that `a-b`, `a_b` and `a.b` are one key here.
    fn claim(&mut self, name: &str) -> Result<()> {
        ensure!(self.seen.iter().all(|it| it != name), "it is set twice");
        self.seen.push(name.to_owned());
        Ok(())
    }

    fn setting(&mut self, setting: &Arg, value: &DeValue) -> Result<()> {
        let base = self.path.parent().unwrap_or(self.path);
        let values = match (setting.get_action(), value) {
            (ArgAction::Append, DeValue::Array(items)) => {
                let items = items.iter().map(|item| plain(item.get_ref()));
                items.collect::<Result<_>>()?
            }
            (_, DeValue::Array(items)) if items.len() > 1 && !takes_commas(setting) => {
                // A directory with all the names in its own may hold a broker's data.
                let joined = plain(value)?;
                let is_path = setting.get_value_hint() == ValueHint::AnyPath;
                ensure!(
                    is_path && base.join(&joined).exists(),
                    "it takes one value, not a list"
                );
                vec![joined]
            }
            _ => vec![plain(value)?],
        };
        for value in values {
            self.assignments
                .push(assign_from(base, setting, value.as_ref())?);
        }
        Ok(())
    }

    /// The names in such a table have dots, which TOML reads as nesting unless they are quoted.
    fn pairs(&mut self, setting: &Arg, prefix: &str, table: &DeTable) -> Result<()> {
        for (key, value) in table {
            let (name, place) = (format!("{prefix}{key}"), self.place(key.span().start));
            match value.get_ref() {
                DeValue::Table(inner) => self.pairs(setting, &format!("{name}."), inner)?,
                _ if self.catalogue.get(&name.replace('_', "-")).is_some() => {
                    bail!("{place}: {name} belongs above the first [heading]")
                }
                value => {
                    let pair = self.claim(&name).and_then(|()| plain(value));
                    let pair = pair.and_then(|it| assign(setting, format!("{name}={it}").as_ref()));
                    self.assignments.push(pair.context(place)?);
                }
            }
        }
        Ok(())
    }
}

/// Whether the setting's one value is a list.
fn takes_commas(setting: &Arg) -> bool {
    matches!(setting.get_value_names(), Some([name]) if name == "LIST" || name == "FILTER")
}

/// A value as it would be written after its flag.
fn plain(value: &DeValue) -> Result<String> {
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(it) => i128::from_str_radix(it.as_str(), it.radix())?.to_string(),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(switch) => switch.to_string(),
        DeValue::Array(items) => {
            let items = items.iter().map(|item| plain(item.get_ref()));
            items.collect::<Result<Vec<_>>>()?.join(",")
        }
        DeValue::Datetime(_) | DeValue::Table(_) => bail!("write text, a number or a list"),
    })
}
