//! One replica of one log: what it asks of the disk and the network after each step of Raft.
//!
//! Nothing that promises anything leaves before the promise is durable. A leader sends its
//! entries while it is still writing them, and counts itself only once it has.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use raft::eraftpb::{HardState, Message};
use raft::{Raft, RaftState};

use super::lead::Lead;
use super::receive::Follow;
use super::store::{self, RaftStore, Unwritten};
use super::timing::{BLANK_SILENCE, PROMISE};
use super::vote::{Found, Vote};
use super::{Assignment, CatchUp, Envelope, Fitness, Members, Note, Replication};
use super::{raft_id, raft_term};
use crate::model::{LeaderEpoch, LogIndex, NodeId, PartitionKey};
use crate::runtime::{AsyncMutex, Reservation};
use crate::storage::{Frame, Frames, Log, Seek, StorageError};

const MAX_APPEND_BYTES: u64 = 1 << 20;
const MAX_APPENDS_IN_FLIGHT: usize = 32;

/// Lives on its log's shard. The log's `progress` is notified of all that happens here too.
pub struct Group {
    pub(super) key: PartitionKey,
    pub(super) log: Rc<Log>,
    pub(super) host: Rc<Replication>,
    pub(super) core: RefCell<Core>,
    /// Moves when the answer to "may I serve, or acknowledge?" may have changed.
    pub(super) version: Cell<u64>,
    pub(super) own_fitness: Cell<Fitness>,
    pub(super) is_erasing: Cell<bool>,
    pub(super) has_diverged: Cell<bool>,
    saving: AsyncMutex,
}

pub(super) struct Core {
    pub raft: Raft<RaftStore>,
    pub assignment: Assignment,
    /// In force: the last that were committed.
    pub members: Members,
    members_index: u64,
    /// In the log, and not known to be committed.
    pub proposed_members: VecDeque<(u64, Members)>,
    pub lead: Option<Lead>,
    pub follow: Follow,
    /// What the vote file holds, if there is one.
    saved: Option<Vote>,
    /// Messages that wait for the disk.
    pub held: Vec<Message>,
    /// For the entries of a leader's that are not durable yet.
    received: Reservation,
    pub read_error: Option<StorageError>,
    is_saving: bool,
    is_cutting: bool,
    pub is_fetching: bool,
}

impl Group {
    /// `applied` is the last entry that the layer above has seen, and `members` the last of those
    /// entries. With `eager`, followers are told of each commit at once, not with the next message.
    pub async fn open(
        host: Rc<Replication>,
        log: Rc<Log>,
        (key, assignment): (PartitionKey, Assignment),
        (applied, members): (LogIndex, Option<Members>),
        eager: bool,
    ) -> Result<Rc<Self>, StorageError> {
        let saved = match Vote::read(&log).await? {
            Found::Vote(vote) => Some(vote),
            Found::Nothing if assignment.may_found => {
                Vote::default().write(&log, true).await?;
                Some(Vote::default())
            }
            Found::Nothing | Found::Damage => None,
        };
        let proposed_members = members_after(&log, applied).await?;
        // A change is proposed only once the one before it is committed.
        let implied = proposed_members
            .iter()
            .rev()
            .nth(1)
            .map(|&(index, _)| index);
        let (vote, last) = (saved.unwrap_or_default(), log.accepted().index);
        let term = vote.term.max(log.term_at(last).map_or(0, raft_term));
        let members = members.unwrap_or_else(|| Members {
            voters: assignment.founders.clone(),
            ..Members::default()
        });
        let hard_state = HardState {
            term,
            vote: if term == vote.term { vote.voted_for } else { 0 },
            commit: applied.0.max(implied.unwrap_or(0)),
            ..HardState::default()
        };
        let store = RaftStore {
            log: log.clone(),
            initial: RaftState::new(hard_state, members.conf_state()),
            unwritten: Unwritten::default(),
            fetched: Frames::default(),
            throttled_through: LogIndex(0),
            wanted: Cell::new(None),
            behind: RefCell::default(),
        };
        // The crate's own timers are never run. Those in `timing` go by the clock instead.
        let config = raft::Config {
            id: raft_id(host.node),
            pre_vote: true,
            max_size_per_msg: MAX_APPEND_BYTES,
            max_inflight_msgs: MAX_APPENDS_IN_FLIGHT,
            skip_bcast_commit: !eager,
            ..raft::Config::default()
        };
        let raft = Raft::new(
            &config,
            store,
            &slog::Logger::root(slog::Discard, slog::o!()),
        );
        let raft =
            raft.map_err(|_| StorageError::damaged(log.dir(), 0, "its members are impossible"))?;

        let now = host.scheduler.uptime();
        // One that has never been in a term has promised nothing.
        let is_fresh = saved.is_some() && vote.term == 0;
        let follow = Follow {
            is_blank: saved.is_none_or(|vote| vote.is_blank),
            silent_until: if saved.is_none() {
                now + BLANK_SILENCE
            } else {
                now
            },
            promised_until: if is_fresh { now } else { now + PROMISE },
            unled_since: now + PROMISE * u32::from(!is_fresh),
            ..Follow::default()
        };
        let core = Core {
            raft,
            assignment,
            members,
            members_index: applied.0,
            proposed_members,
            lead: None,
            follow,
            saved,
            held: Vec::new(),
            received: host.backlogs.received.charge(0),
            read_error: None,
            is_saving: false,
            is_cutting: false,
            is_fetching: false,
        };
        let group = Rc::new(Self {
            key,
            log,
            host,
            core: RefCell::new(core),
            version: Cell::new(0),
            own_fitness: Cell::default(),
            is_erasing: Cell::new(false),
            has_diverged: Cell::new(false),
            saving: AsyncMutex::default(),
        });
        group.host.register(&group);
        group.step(|core| group.plan_first_election(core, now, is_fresh));
        group.tick(now, false);
        group
            .host
            .scheduler
            .spawn(Box::pin(group.clone().watch_log()));
        Ok(group)
    }

    /// Once its log is closed, waits until no file is being changed.
    pub async fn close(&self) {
        self.saving.lock().await;
    }

    pub(super) fn is_open(&self) -> bool {
        self.log.failure().is_none()
    }

    pub fn host(&self) -> &Replication {
        &self.host
    }

    pub fn version(&self) -> u64 {
        self.version.get()
    }

    pub fn assignment_version(&self) -> u64 {
        self.core.borrow().assignment.version
    }

    pub fn assign(self: &Rc<Self>, assignment: Assignment) {
        self.step(|core| core.assignment = assignment);
    }

    /// The last entry that is durable here and on a majority.
    pub fn committed(&self) -> LogIndex {
        LogIndex(self.core.borrow().certain_index())
    }

    /// Takes another replica's word that this entry is committed.
    pub fn learn_commit(self: &Rc<Self>, index: LogIndex, term: LeaderEpoch) {
        self.step(|core| {
            core.raft.raft_log.maybe_commit(index.0, raft_term(term));
            self.note_progress(core);
        });
    }

    /// Sends a note of the catch-up protocol to the partition's replica on another node.
    pub fn send_catch_up(&self, to: NodeId, note: CatchUp, frames: Vec<Frame>) {
        self.send_to(&self.core.borrow(), to, Note::CatchUp(note), frames);
    }

    pub(super) fn send_to(&self, core: &Core, to: NodeId, note: Note, frames: Vec<Frame>) -> bool {
        let key = self.key;
        let envelope = Envelope { key, note, frames };
        self.host.transport.send(to, core.assignment.slot, envelope)
    }

    /// Changes the Raft state, and then does all that follows from it.
    pub(super) fn step<T>(self: &Rc<Self>, change: impl FnOnce(&mut Core) -> T) -> T {
        let core = &mut *self.core.borrow_mut();
        let before = (core.certain_index(), self.version.get());
        let term_before = core.raft.term;
        let outcome = change(core);
        assert!(core.raft.term >= term_before, "a replica's term falls");
        assert!(
            core.certain_index() >= before.0,
            "a committed entry is taken back"
        );
        if self.is_open() {
            self.note_role(core);
            self.store_entries(core);
            self.apply_members(core);
            self.save_vote(core);
            self.send_messages(core);
            self.fetch_wanted(core);
        } else {
            core.raft.mut_store().unwritten = Unwritten::default();
        }
        // A leader's own entries are charged to the requests that brought them.
        let unwritten_bytes = core.raft.store().unwritten.size_bytes();
        (core.received).resize(unwritten_bytes * usize::from(core.lead.is_none()));
        if before != (core.certain_index(), self.version.get()) {
            self.log.progress.notify();
        }
        outcome
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.host.scheduler.spawn(Box::pin(task));
    }

    async fn watch_log(self: Rc<Self>) {
        // An entry that replaces one that was cut off may differ from it in nothing but its term.
        let tip = || {
            let index = self.log.durable().index;
            (index, self.log.term_at(index))
        };
        let mut seen = tip();
        while self.is_open() {
            let is_news = || (tip() != seen || !self.is_open()).then_some(());
            self.log.progress.until(is_news).await;
            seen = tip();
            self.step(|core| self.note_durable(core));
        }
        self.step(|core| self.end_lead(core));
    }

    fn note_durable(&self, core: &mut Core) {
        let durable = self.log.durable().index;
        core.raft.mut_store().unwritten.drop_through(durable);
        // What lies past the first unstored entry is about to be cut off.
        let index = durable.min(LogIndex(core.raft.raft_log.unstable.offset).previous());
        if let Some(term) = self.log.term_at(index) {
            core.raft.on_persist_entries(index.0, raft_term(term));
        }
        self.note_progress(core);
    }

    fn store_entries(self: &Rc<Self>, core: &mut Core) {
        let unstable = &core.raft.raft_log.unstable;
        let Some((index, term)) = unstable.entries.last().map(|last| (last.index, last.term))
        else {
            return;
        };
        core.proposed_members
            .retain(|&(index, _)| index < unstable.offset);
        for entry in unstable
            .entries
            .iter()
            .filter(|entry| entry.index > core.members_index)
        {
            let head = entry.context.get(crate::storage::FrameHeader::SIZE..);
            let members = head.and_then(Members::decode);
            core.proposed_members
                .extend(members.map(|members| (entry.index, members)));
        }
        let keep = LogIndex(unstable.offset).previous();
        if !core.is_cutting && keep < self.log.accepted().index {
            assert!(
                keep.0 >= core.raft.raft_log.applied,
                "an applied entry is cut off"
            );
            core.is_cutting = true;
            core.raft.mut_store().unwritten = Unwritten::default();
            return self.spawn(self.clone().cut_after(keep));
        }
        if core.is_cutting {
            return;
        }
        let raft_log = &mut core.raft.raft_log;
        for entry in &raft_log.unstable.entries {
            let tip = self.log.accepted();
            let frame =
                store::frame_of(entry).unwrap_or_else(|| store::opening_frame(entry.term, tip));
            if frame.header.base_offset != tip.end_offset {
                let cause = "the leader's next entry does not follow its last offset";
                return self
                    .log
                    .fail(StorageError::damaged(self.log.dir(), 0, cause));
            }
            raft_log.store.unwritten.push(frame.clone());
            self.log.append(frame);
        }
        raft_log.stable_entries(index, term);
    }

    /// Drops the entries of a deposed leader that were never committed.
    async fn cut_after(self: Rc<Self>, keep: LogIndex) {
        tracing::debug!(dir = ?self.log.dir(), %keep, "cutting off a deposed leader's entries");
        if let Err(error) = self.log.cut_after(keep).await {
            self.log.fail(error);
        }
        self.step(|core| {
            core.is_cutting = false;
            self.note_durable(core);
        });
    }

    fn apply_members(&self, core: &mut Core) {
        let certain = core.certain_index();
        if certain > core.raft.raft_log.applied {
            core.raft.commit_apply(certain);
        }
        while let Some((index, _)) = core.proposed_members.front()
            && *index <= core.raft.raft_log.committed
            && let Some((index, members)) = core.proposed_members.pop_front()
        {
            self.adopt_members(core, index, members);
        }
        // It was elected while its own removal was in its log, and has now committed that.
        if core.lead.is_some() && !core.members.voters.contains(&self.host.node) {
            core.raft.bcast_heartbeat();
            core.raft.become_follower(core.raft.term, 0);
            self.end_lead(core);
        }
    }

    /// Puts in force the members as of this entry.
    pub(super) fn adopt_members(&self, core: &mut Core, index: u64, members: Members) {
        let changes = core.members.changes_to(&members);
        if changes
            .iter()
            .any(|it| core.raft.apply_conf_change(it).is_err())
        {
            let cause = "it holds an impossible change of members";
            return self
                .log
                .fail(StorageError::damaged(self.log.dir(), 0, cause));
        }
        // One that is added again has deleted its replica meanwhile.
        if let Some(lead) = &mut core.lead {
            (lead.followers).retain(|node, _| members.all().any(|it| it == *node));
        }
        assert!(
            index >= core.members_index,
            "older members are put in force"
        );
        (core.members, core.members_index) = (members, index);
    }

    fn save_vote(self: &Rc<Self>, core: &mut Core) {
        let vote = core.vote();
        let has_news = core
            .saved
            .map_or(core.follow.has_heard, |saved| saved != vote);
        if !has_news || std::mem::replace(&mut core.is_saving, true) {
            return;
        }
        assert!(
            core.saved.is_none_or(|saved| saved.allows(vote)),
            "a vote is taken back"
        );
        let (group, is_first) = (self.clone(), core.saved.is_none());
        self.spawn(async move {
            let _turn = group.saving.lock().await;
            if !group.is_open() {
                return;
            }
            match vote.write(&group.log, is_first).await {
                Ok(()) => group.step(|core| (core.saved, core.is_saving) = (Some(vote), false)),
                Err(error) => group.log.fail(error),
            }
        });
    }
}

impl Core {
    pub fn certain_index(&self) -> u64 {
        let log = &self.raft.raft_log;
        log.committed.min(log.persisted)
    }

    pub fn is_vote_saved(&self) -> bool {
        self.saved == Some(self.vote())
    }

    fn vote(&self) -> Vote {
        Vote {
            term: self.raft.term,
            voted_for: self.raft.vote,
            is_blank: self.follow.is_blank,
        }
    }
}

async fn members_after(
    log: &Log,
    mut index: LogIndex,
) -> Result<VecDeque<(u64, Members)>, StorageError> {
    let mut found = VecDeque::new();
    loop {
        let frames = log.read(Seek::Index(index.next()), usize::MAX).await?;
        if frames.is_empty() {
            return Ok(found);
        }
        for frame in frames {
            index = frame.header.index;
            found.extend(Members::decode(&frame.payload).map(|members| (index.0, members)));
        }
    }
}
