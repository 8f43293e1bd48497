//! Copies the groups' committed offsets, which mean the same on both sides.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::copy::Track;
use crate::model::{ErrorCode, PartitionName};
use crate::tools::client::Client;
use crate::tools::output::note;

#[derive(Default)]
pub struct Groups {
    copied: BTreeSet<String>,
    /// Each is spoken of once.
    passed_over: BTreeSet<String>,
}

impl Groups {
    pub fn count(&self) -> usize {
        self.copied.len()
    }

    /// No offset passes its partition's end on the target, and none there is lowered.
    pub fn copy(
        &mut self,
        source: &mut Client,
        target: &mut Client,
        tracks: &BTreeMap<PartitionName, Track>,
    ) -> Result<()> {
        for group in source.groups().context("cannot list the source's groups")? {
            let name = group.name;
            if group.kind.eq_ignore_ascii_case("share") {
                self.pass_over(name, "it is a share group, which has no committed offsets");
                continue;
            }
            let mut offsets = source.committed(&name)?;
            offsets.retain(|partition, _| tracks.contains_key(partition));
            if offsets.is_empty() {
                continue;
            }
            let own = target.committed(&name)?;
            offsets.retain(|partition, it| {
                it.offset = it.offset.min(tracks[partition].end);
                own.get(partition).is_none_or(|own| own.offset < it.offset)
            });
            let committed = (!offsets.is_empty()).then(|| target.commit(&name, &offsets));
            match committed.transpose() {
                Err(error)
                    if matches!(
                        error.code(),
                        Some(
                            ErrorCode::UnknownMemberId
                                | ErrorCode::IllegalGeneration
                                | ErrorCode::RebalanceInProgress
                        )
                    ) =>
                {
                    self.pass_over(name, "it has members on the target");
                }
                committed => {
                    committed?;
                    self.copied.insert(name);
                }
            }
        }
        Ok(())
    }

    fn pass_over(&mut self, name: String, cause: &str) {
        let line = format!("The offsets of the group {name:?} are not copied: {cause}.");
        if self.passed_over.insert(name) {
            note(line);
        }
    }
}
