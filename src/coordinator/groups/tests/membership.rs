use ErrorCode::{
    FencedInstanceId, GroupMaxSizeReached, IllegalGeneration, InconsistentGroupProtocol,
    MemberIdRequired, RebalanceInProgress, UnknownMemberId,
};

use super::*;
use crate::coordinator::groups::classic::MAX_MEMBERS;

fn offering(id: &str, names: &[&str]) -> Join {
    let mut join = newcomer(id);
    join.profile.protocols = protocols(names, "orders");
    join
}

fn static_member(id: &str, name: &str) -> Join {
    Join {
        identity: instance("", name),
        takes_id_first: true,
        ..newcomer(id)
    }
}

fn asking_for_id(id: &str) -> Join {
    Join {
        takes_id_first: true,
        ..newcomer(id)
    }
}

#[test]
fn members_that_start_together_share_the_first_generation() {
    let mut world = World::new();
    let mut first = world.join(newcomer("b"));
    world.pass(200);
    let second = world.join(newcomer("a"));
    world.pass(299);
    assert!(first.waits());
    world.pass(1);
    let (first, second) = (first.answer().unwrap(), second.answer().unwrap());
    assert_eq!((first.generation, second.generation), (1, 1));
    assert_eq!((&*first.leader, &*second.leader), ("b", "b"));
    assert_eq!((first.members.len(), second.members.len()), (2, 0));
}

#[test]
fn a_stream_of_newcomers_puts_the_first_generation_off_only_until_the_rebalance_timeout() {
    let mut world = World::new();
    for n in 0..REBALANCE_MS / 200 {
        assert_eq!(world.generation(), 0);
        world.join(newcomer(&n.to_string()));
        world.pass(200);
    }
    assert_eq!(world.generation(), 1);
}

#[test]
fn a_follower_waits_for_the_leaders_assignment() {
    let mut world = World::new();
    world.join(newcomer("a"));
    world.join(newcomer("b"));
    world.pass(300);
    let mut follower = world.sync("b", 1);
    assert!(follower.waits());
    assert_eq!(world.state(), "CompletingRebalance");
    assert_eq!(world.sync("a", 1).answer().unwrap().assignment, "a");
    assert_eq!(follower.answer().unwrap().assignment, "b");
    assert_eq!(world.state(), "Stable");
}

#[test]
fn a_newcomer_makes_the_others_join_again() {
    let mut world = World::stable(&["a"]);
    let mut second = world.join(newcomer("b"));
    assert!(second.waits());
    assert_eq!(world.heartbeat(dynamic("a"), 1), Err(RebalanceInProgress));
    assert_eq!(world.sync("a", 1).error(), Some(RebalanceInProgress));
    assert_eq!(world.join(returning("a")).answer().unwrap().generation, 2);
    assert_eq!(second.answer().unwrap().leader, "a");
    assert_eq!(world.heartbeat(dynamic("a"), 1), Err(IllegalGeneration));
    assert_eq!(world.heartbeat(dynamic("a"), 2), Ok(()));
}

#[test]
fn strangers_and_stale_generations_get_kafkas_errors() {
    let mut world = World::new();
    assert_eq!(world.join(returning("x")).error(), Some(UnknownMemberId));
    assert_eq!(world.heartbeat(dynamic("x"), 0), Err(UnknownMemberId));
    assert_eq!(world.state(), "Dead");

    let mut world = World::stable(&["a"]);
    assert_eq!(world.join(returning("x")).error(), Some(UnknownMemberId));
    assert_eq!(world.sync("x", 7).error(), Some(UnknownMemberId));
    assert_eq!(world.sync("a", 7).error(), Some(IllegalGeneration));
    assert_eq!(world.leave(dynamic("x")), Err(UnknownMemberId));
    assert_eq!(world.heartbeat(instance("a", "i"), 1), Err(UnknownMemberId));
    assert_eq!(world.state(), "Stable");
}

#[test]
fn a_refused_join_leaves_no_group_behind() {
    let mut world = World::new();
    let refusal = world.join(offering("a", &[])).error();
    assert_eq!(refusal, Some(InconsistentGroupProtocol));
    assert_eq!((world.state(), world.quota.used_bytes()), ("Dead", 0));
}

#[test]
fn the_protocol_is_voted_on_among_those_that_all_support() {
    let mut world = World::stable_of(vec![
        offering("a", &["own", "range", "sticky"]),
        offering("b", &["sticky", "range"]),
        offering("c", &["sticky", "range"]),
    ]);
    assert_eq!(world.sync("a", 1).answer().unwrap().protocol, "sticky");
    let refusal = world.join(offering("d", &["own"])).error();
    assert_eq!(refusal, Some(InconsistentGroupProtocol));
    let connector = Join {
        protocol_type: "connect".to_owned(),
        ..newcomer("d")
    };
    assert_eq!(
        world.join(connector).error(),
        Some(InconsistentGroupProtocol)
    );
    let confused = world.send_sync(Sync {
        identity: dynamic("b"),
        generation: 1,
        protocol_type: Some("consumer".to_owned()),
        protocol: Some("range".to_owned()),
        assignments: Vec::new(),
    });
    assert_eq!(confused.error(), Some(InconsistentGroupProtocol));
}

#[test]
fn a_promised_id_holds_a_rebalance_until_it_joins_or_lapses() {
    let mut world = World::stable(&["a"]);
    assert_eq!(
        world.join(asking_for_id("b")).error(),
        Some(MemberIdRequired)
    );
    assert_eq!(
        world.join(asking_for_id("c")).error(),
        Some(MemberIdRequired)
    );
    assert_eq!(world.state(), "Stable");
    world.join(returning("b"));
    let mut leader = world.join(returning("a"));
    world.pass(SESSION_MS - 1);
    assert!(leader.waits());
    world.pass(1);
    assert_eq!(leader.answer().unwrap().members.len(), 2);
    assert_eq!(world.join(returning("c")).error(), Some(UnknownMemberId));
}

#[test]
fn only_a_leader_or_new_metadata_starts_a_rebalance_by_joining_again() {
    let mut world = World::stable(&["a", "b"]);
    assert_eq!(world.join(returning("b")).answer().unwrap().generation, 1);
    assert!(world.join(returning("a")).waits());

    let mut world = World::stable(&["a", "b"]);
    let mut resubscribed = returning("b");
    resubscribed.profile.protocols = protocols(&["range"], "users");
    assert!(world.join(resubscribed).waits());
}

#[test]
fn a_silent_member_is_removed_when_its_session_ends() {
    let mut world = World::stable(&["a", "b"]);
    world.pass(SESSION_MS - 1);
    assert_eq!(world.heartbeat(dynamic("b"), 1), Ok(()));
    world.pass(1);
    assert_eq!(world.members(), ["b"]);
    assert_eq!(world.join(returning("b")).answer().unwrap().leader, "b");
}

#[test]
fn a_member_that_beats_but_does_not_join_is_removed_at_the_rebalance_timeout() {
    let mut world = World::stable(&["a", "b"]);
    let mut patient = world.join(returning("a"));
    for _ in 0..REBALANCE_MS / 5_000 {
        assert!(patient.waits());
        assert_eq!(world.heartbeat(dynamic("b"), 1), Err(RebalanceInProgress));
        world.pass(5_000);
    }
    assert_eq!(patient.answer().unwrap().generation, 2);
    assert_eq!(world.members(), ["a"]);
}

#[test]
fn a_leader_that_beats_but_never_assigns_is_removed() {
    let mut world = World::new();
    world.join(newcomer("a"));
    world.join(newcomer("b"));
    world.pass(300);
    let follower = world.sync("b", 1);
    for _ in 0..REBALANCE_MS / 5_000 {
        assert_eq!(world.heartbeat(dynamic("a"), 1), Ok(()));
        world.pass(5_000);
    }
    assert_eq!(follower.error(), Some(RebalanceInProgress));
    assert_eq!(world.members(), ["b"]);
}

#[test]
fn the_last_to_leave_empties_the_group_for_good() {
    let mut world = World::stable(&["a"]);
    assert_eq!(world.leave(dynamic("a")), Ok(()));
    world.restart();
    assert_eq!((world.state(), world.generation()), ("Empty", 2));
}

#[test]
fn members_carry_on_after_a_restart_and_still_time_out() {
    let mut world = World::stable_of(vec![newcomer("a"), static_member("b", "i")]);
    let before = world.classic().unwrap().describe();
    world.pass(SESSION_MS - 1);
    world.restart();
    assert_eq!(world.classic().unwrap().describe(), before);
    world.pass(SESSION_MS - 1);
    assert_eq!(world.heartbeat(instance("b", "i"), 1), Ok(()));
    world.pass(1);
    assert_eq!(world.members(), ["b"]);
}

#[test]
fn a_restarted_static_member_keeps_its_assignment_and_fences_its_old_self() {
    let mut world = World::stable_of(vec![newcomer("a"), static_member("b", "i")]);
    let joined = world.join(static_member("b2", "i")).answer().unwrap();
    assert_eq!((&*joined.member, joined.generation), ("b2", 1));
    world.restart();
    assert_eq!(world.sync("b2", 1).answer().unwrap().assignment, "b");
    assert_eq!(
        world.heartbeat(instance("b", "i"), 1),
        Err(FencedInstanceId)
    );
    assert_eq!(world.heartbeat(dynamic("a"), 1), Ok(()));
}

#[test]
fn a_restarted_static_leader_is_kept_from_assigning() {
    let mut world = World::stable_of(vec![static_member("a", "i")]);
    let told = world.join(static_member("a2", "i")).answer().unwrap();
    assert!(told.skip_assignment);
    assert_eq!((&*told.leader, told.members.len()), ("a2", 1));
    let old_client = Join {
        can_skip_assignment: false,
        ..static_member("a3", "i")
    };
    let misled = world.join(old_client).answer().unwrap();
    assert!(!misled.skip_assignment);
    assert_eq!((&*misled.leader, misled.members.len()), ("a2", 0));
}

#[test]
fn a_static_member_replaced_in_a_rebalance_has_its_waiting_join_fenced() {
    let mut world = World::stable(&["a"]);
    let first = world.join(static_member("b", "i"));
    let second = world.join(static_member("b2", "i"));
    assert_eq!(first.error(), Some(FencedInstanceId));
    world.join(returning("a"));
    assert_eq!(second.answer().unwrap().generation, 2);
}

#[test]
fn a_static_member_outlasts_a_rebalance_and_can_be_removed_by_name() {
    let mut away = static_member("a", "i");
    away.profile.session_timeout = Duration::from_secs(600);
    let mut world = World::stable_of(vec![away]);
    let newcomer = world.join(newcomer("b"));
    world.pass(REBALANCE_MS);
    let joined = newcomer.answer().unwrap();
    assert_eq!((&*joined.leader, joined.members.len()), ("b", 2));
    assert_eq!(world.leave(instance("x", "i")), Err(FencedInstanceId));
    assert_eq!(world.leave(instance("", "i")), Ok(()));
    assert_eq!(world.members(), ["b"]);
}

#[test]
fn a_full_group_refuses_newcomers_only() {
    let mut world = World::stable(&["a"]);
    for n in 1..MAX_MEMBERS {
        let refusal = world.join(asking_for_id(&n.to_string())).error();
        assert_eq!(refusal, Some(MemberIdRequired));
    }
    assert_eq!(world.join(newcomer("x")).error(), Some(GroupMaxSizeReached));
    assert!(world.join(returning("1")).waits());
}

#[test]
fn a_full_quota_refuses_newcomers_and_lets_members_rebalance() {
    let mut world = World::stable(&["a"]);
    let _rest = world.quota.charge(world.quota.limit_bytes());
    assert_eq!(world.join(newcomer("b")).error(), Some(GroupMaxSizeReached));
    assert_eq!(world.join(returning("a")).answer().unwrap().generation, 2);
    assert_eq!(world.sync("a", 2).answer().unwrap().assignment, "a");
}

#[test]
fn long_names_count_against_the_quota() {
    let long = "x".repeat(30_000);
    let typed = Join {
        protocol_type: long.clone(),
        ..newcomer("a")
    };
    for join in [typed, static_member("a", &long)] {
        let refusal = World::with_quota(20_000).join(join).error();
        assert_eq!(refusal, Some(GroupMaxSizeReached));
    }
}

#[test]
fn groups_that_time_out_together_are_attended_to_a_few_at_a_time() {
    let mut world = World::new();
    for id in 0..1000 {
        let (waiter, _) = oneshot::channel();
        world
            .table
            .join(&id.to_string(), newcomer("a"), waiter, world.now);
    }
    let gathering = |world: &World| {
        let states = world.table.iter().map(|(_, group)| group.state());
        states
            .filter(|state| *state == "PreparingRebalance")
            .count()
    };
    world.set_clock(Duration::from_secs(1));
    world.table.expire_members(&world.topics, world.now);
    assert!((1..1000).contains(&gathering(&world)));
    world.pass(0);
    assert_eq!(gathering(&world), 0);
}

#[test]
fn whatever_members_do_each_request_is_answered_and_an_abandoned_group_empties() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut world = World::new();
        let (mut joins, mut syncs) = (Vec::new(), Vec::new());
        for step in 0..80 {
            let (fresh, generation) = (step.to_string(), world.generation());
            let known = rng.choice(world.members()).unwrap_or_default();
            match rng.u8(..10) {
                0 => joins.push(world.join(newcomer(&fresh))),
                1 => joins.push(world.join(asking_for_id(&fresh))),
                2 => joins.push(world.join(static_member(&fresh, &rng.u8(..2).to_string()))),
                3..=5 => joins.push(world.join(returning(&known))),
                6 | 7 => syncs.push(world.sync(&known, generation)),
                8 => _ = world.leave(dynamic(&known)),
                _ => world.pass(rng.u64(..SESSION_MS)),
            }
            assert!(world.generation() >= generation, "seed {seed}");
        }
        world.pass(10 * REBALANCE_MS);
        assert_eq!(world.state(), "Empty", "seed {seed}");
        assert_eq!(world.table.deadline(), None, "seed {seed}");
        let mut leaders = std::collections::HashMap::new();
        for joined in joins.into_iter().filter_map(|join| join.answer().ok()) {
            if !joined.members.is_empty() && !joined.skip_assignment {
                let leader = leaders.entry(joined.generation).or_insert(joined.leader);
                assert_eq!(*leader, joined.member, "seed {seed}");
            }
        }
        assert!(!syncs.iter_mut().any(Pending::waits), "seed {seed}");
    }
}
