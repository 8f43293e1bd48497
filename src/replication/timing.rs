//! The times that elections and leases go by. They assume that clocks run at about the same rate.

use std::time::Duration;

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub const TICK: Duration = ms(100);
pub const TICKS_PER_HEARTBEAT: u64 = 3;
/// A replica that has heard from a leader, or has just started, votes for nobody for this long.
pub const PROMISE: Duration = ms(1500);
/// It then stands for election within this much more.
pub const ELECTION_SPREAD: Duration = ms(500);
/// An election that nobody won is held again after this long, or up to twice that.
pub const ELECTION_RETRY: Duration = ms(400);
/// A leader serves reads for this long after sending a heartbeat that a majority answered.
pub const LEASE: Duration = ms(1400);
/// A leader whose lease has been over for this long steps down.
pub const ABDICATION: Duration = ms(1600);
/// A replica without its disk may have voted for a leader that it has forgotten. It answers
/// nobody until every leader before that one has stepped down.
pub const BLANK_SILENCE: Duration = ms(4000);
/// A follower is in sync while it answers this often,
pub const SYNC_SILENCE: Duration = ms(2500);
/// and has had all that was committed no longer ago than this.
pub const SYNC_LAG: Duration = ms(10_000);
/// The preferred replica is given the lead once it has been in sync and fit for this long.
pub const REBALANCE: Duration = ms(5000);
/// A handover is given up after this long.
pub const HANDOVER: Duration = ms(2000);
/// A replica that is not fit leaves the others this long to elect a leader, or a multiple of it.
pub const RELUCTANCE: Duration = ms(4000);
/// A leader that has let one damaged follower start again lets no other do so for this long.
pub const MEND_TURN: Duration = ms(10_000);

const _: () = assert!(LEASE.as_millis() < PROMISE.as_millis());
const _: () = assert!(LEASE.as_millis() + ABDICATION.as_millis() < BLANK_SILENCE.as_millis());
