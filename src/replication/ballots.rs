//! When the vote of a blank replica counts.
//!
//! Any half of an even number of voters shares a member with every majority. So a candidate that
//! has the votes of half, none of them blank, holds all that was committed and has no rival in its
//! term, whatever the blank ones have forgotten. They may then make up its majority. That is how
//! two replicas outlive the loss of one disk, and four the loss of two.

use raft::StateRole;

use super::group::Core;

impl Core {
    /// Whether it knows the voters for sure, and their number is even.
    pub(super) fn counts_blank_votes(&self) -> bool {
        let voters = &self.members.voters;
        let mut proposed = self.proposed_members.iter().map(|(_, members)| members);
        let last = proposed.clone().next_back().unwrap_or(&self.members);
        // Just after a voter has left, an entry may have been committed with its help.
        let is_settled = last.is_final || last.version == 0 || !last.learners.is_empty();
        voters.len().is_multiple_of(2) && is_settled && proposed.all(|it| it.voters == *voters)
    }

    /// Whether this many voters that are not blank are enough for an election.
    pub(super) fn can_elect_with(&self, count: usize) -> bool {
        2 * count + usize::from(self.counts_blank_votes()) > self.members.voters.len()
    }

    /// Gives Raft the votes of blank replicas that were held back, once enough others are in.
    pub(super) fn count_blank_votes(&mut self) {
        let is_standing = matches!(
            self.raft.state,
            StateRole::PreCandidate | StateRole::Candidate
        );
        if !is_standing {
            self.follow.blank_votes.clear();
        } else if self.can_elect_with(self.raft.prs().tally_votes().0) {
            for vote in std::mem::take(&mut self.follow.blank_votes).into_values() {
                self.raft.step(vote).ok();
            }
        }
    }
}
