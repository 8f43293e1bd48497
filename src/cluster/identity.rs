//! The file that says whose a data directory is. This is a stored format.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;
use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use uuid::Uuid;

use crate::model::{FormatLevel, NodeId, Offset};
use crate::peer::Origin;

const MAGIC: &str = "whittle data directory, format ";

#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    /// A whittle that knows less must keep out. It rises just before the cluster's level does.
    pub format: FormatLevel,
    pub cluster_id: String,
    pub node: NodeId,
    /// `None` on a single node.
    pub member: Option<Membership>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub founder: NodeId,
    pub founder_disk: Uuid,
    /// Tells this directory from any other that has served under the node's id.
    pub disk: Uuid,
    /// Each replica that this version of the metadata placed here has been opened, so one that is
    /// missing now was lost. `None` until the metadata log itself has been.
    pub opened_through: Option<Offset>,
}

impl Identity {
    pub const FILE_NAME: &str = "identity";

    /// Of a single node, with a new cluster id.
    pub fn new(node: NodeId) -> Self {
        Self {
            format: FormatLevel::LATEST,
            cluster_id: new_cluster_id(Uuid::new_v4),
            node,
            member: None,
        }
    }

    pub(super) fn origin(&self) -> Option<Origin> {
        self.member.as_ref().map(|member| Origin {
            cluster_id: self.cluster_id.clone(),
            founder: member.founder,
            founder_disk: member.founder_disk,
        })
    }

    /// An error is a phrase that follows the file's name.
    pub fn parse(text: &str) -> Result<Self> {
        let format = FormatLevel(required(text, MAGIC)?);
        ensure!(format >= FormatLevel::FIRST, damaged());
        ensure!(
            format <= FormatLevel::LATEST,
            "has format {format}, and this whittle reads formats up to {}; run a newer one",
            FormatLevel::LATEST
        );
        let member = field(text, "disk.id=")?.map(|disk| {
            anyhow::Ok(Membership {
                founder: NodeId(required(text, "founder.id=")?),
                founder_disk: required(text, "founder.disk=")?,
                disk,
                opened_through: field(text, "opened.through=")?.map(Offset),
            })
        });
        Ok(Self {
            format,
            cluster_id: required(text, "cluster.id=")?,
            node: NodeId(required(text, "node.id=")?),
            member: member.transpose()?,
        })
    }

    fn print(&self) -> String {
        let (format, cluster, node) = (self.format, &self.cluster_id, self.node);
        let mut text = format!("{MAGIC}{format}\ncluster.id={cluster}\nnode.id={node}\n");
        if let Some(member) = &self.member {
            text += &format!(
                "founder.id={}\nfounder.disk={}\ndisk.id={}\n",
                member.founder, member.founder_disk, member.disk
            );
            text.extend((member.opened_through).map(|it| format!("opened.through={it}\n")));
        }
        text
    }

    /// Replaces the file, durably. It blocks.
    pub fn write(&self, data_dir: &Path) -> io::Result<()> {
        let path = data_dir.join(Self::FILE_NAME);
        let temporary = path.with_extension("new");
        let mut file = File::create(&temporary)?;
        file.write_all(self.print().as_bytes())?;
        file.sync_all()?;
        fs::rename(temporary, path)?;
        File::open(data_dir)?.sync_all()
    }
}

pub(super) fn new_cluster_id(new_uuid: impl Fn() -> Uuid) -> String {
    loop {
        let id = BASE64_URL_SAFE_NO_PAD.encode(new_uuid());
        // A tool would take it for a flag.
        if !id.starts_with('-') {
            return id;
        }
    }
}

fn field<T: FromStr>(text: &str, prefix: &str) -> Result<Option<T>> {
    let value = text.lines().find_map(|line| line.strip_prefix(prefix));
    let parse = |value: &str| value.parse().map_err(|_| damaged());
    value.map(parse).transpose()
}

fn required<T: FromStr>(text: &str, prefix: &str) -> Result<T> {
    field(text, prefix)?.ok_or_else(damaged)
}

fn damaged() -> anyhow::Error {
    anyhow!("is damaged, or is not whittle's; restore it from a backup")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SINGLE: &str = "whittle data directory, format 1\ncluster.id=abc\nnode.id=7\n";
    const MEMBER: &str = "founder.id=1\nfounder.disk=00000000-0000-0000-0000-000000000001\n\
                          disk.id=00000000-0000-0000-0000-000000000002\nopened.through=9\n";

    #[test]
    fn it_reads_and_writes_as_it_always_did() {
        let member = Identity {
            format: FormatLevel::FIRST,
            cluster_id: "abc".into(),
            node: NodeId(7),
            member: Some(Membership {
                founder: NodeId(1),
                founder_disk: Uuid::from_u128(1),
                disk: Uuid::from_u128(2),
                opened_through: Some(Offset(9)),
            }),
        };
        assert_eq!(member.print(), format!("{SINGLE}{MEMBER}"));
        for text in [
            SINGLE.to_owned(),
            SINGLE.replace("format 1", "format 2"),
            format!("{SINGLE}{MEMBER}"),
        ] {
            assert_eq!(Identity::parse(&text).unwrap().print(), text);
        }
    }

    #[test]
    fn a_newer_or_damaged_one_is_refused() {
        let member = format!("{SINGLE}{MEMBER}");
        for (text, expected) in [
            (SINGLE.replace("format 1", "format 99"), "run a newer one"),
            (SINGLE.replace("format 1", "format 0"), "is damaged"),
            (member.replace("through=9", "through=x"), "is damaged"),
            (member.replace("founder.id", "x"), "is damaged"),
            (String::new(), "is damaged"),
        ] {
            let error = Identity::parse(&text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
