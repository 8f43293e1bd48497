//! A member of a consumer group, and a worker of a share group. Both begin at format level 2.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::broker::Node;
use super::client::{Addressee, Client};
use super::pipeline::{DATA, PARTITIONS, data_key};
use crate::coordinator::groups::delivery::{
    Acknowledgement, Allowance, Deliveries, Delivery, Verdict, Worker,
};
use crate::coordinator::groups::modern::{Heartbeat, Kind, Partitions};
use crate::coordinator::groups::{Beat, Groups};
use crate::model::{ErrorCode, FormatLevel, OFFSETS_TOPIC, Offset, OffsetReset};
use crate::record::{Batch, MAX_INFLATED_BYTES};
use crate::runtime::within;
use crate::testing::simulation::wire;

const CONSUMERS: &str = "consumers";
const WORKERS: &str = "workers";
const LOCK: Duration = Duration::from_secs(3);

/// What the worker has been given and told, by record id.
#[derive(Default)]
pub struct Work {
    pub seen: BTreeSet<u64>,
    accepted: BTreeSet<u64>,
}

pub async fn run(client: &mut Client) {
    let mut epochs = [0, 0];
    while client.goes_on().await {
        let has_risen =
            |node: &Rc<Node>| node.cluster.metadata().format_level >= FormatLevel::SECOND;
        if client.site.ready_nodes().iter().any(has_risen) {
            epochs[0] = heartbeat(client, (Kind::Consumer, CONSUMERS), epochs[0]).await;
            epochs[1] = heartbeat(client, (Kind::Share, WORKERS), epochs[1]).await;
            let (index, releases) = (client.rng.i32(0..PARTITIONS), client.rng.u8(..4) == 0);
            work(
                client,
                index,
                if releases {
                    Verdict::Release
                } else {
                    Verdict::Accept
                },
            )
            .await;
        }
    }
}

/// With no fault left, accepts all that there is.
pub async fn drain(client: &mut Client) {
    heartbeat(client, (Kind::Share, WORKERS), 0).await;
    for index in 0..PARTITIONS {
        while work(client, index, Verdict::Accept).await {}
    }
}

/// Each one changes the subscription, so each raises the epoch. Gives the member's next.
async fn heartbeat(client: &mut Client, (kind, group): (Kind, &'static str), epoch: i32) -> i32 {
    let beat = Heartbeat {
        kind,
        member: "member".into(),
        epoch,
        instance: None,
        rack: None,
        client_id: String::new(),
        client_host: String::new(),
        session_timeout: Duration::from_secs(45),
        rebalance_timeout: Some(Duration::from_secs(300)),
        topics: Some(Arc::new(
            [DATA.into(), client.site.number().to_string()].into(),
        )),
        pattern: None,
        assignor: None,
        owned: Some(Partitions::new()),
    };
    let send = async move |node: Rc<Node>| {
        let metadata = node.cluster.metadata();
        if metadata.format_level < FormatLevel::SECOND {
            return Err(ErrorCode::CoordinatorNotAvailable);
        }
        let version = metadata.version.0;
        let asked = Groups::ask(&node.shard, group, async move |at, id| {
            (at.modern_heartbeat(id, &beat, version).await).map_err(|error| error.code)
        });
        asked.await
    };
    match client
        .ask(Addressee::Coordinator(OFFSETS_TOPIC, group), send)
        .await
    {
        Ok(Beat::Answered(assigned)) => {
            assert!(assigned.epoch > epoch, "a group's epoch falls back");
            assigned.epoch
        }
        // Its session has timed out.
        Err(ErrorCode::UnknownMemberId | ErrorCode::GroupIdNotFound) if epoch > 0 => 0,
        Err(code) => panic!("a member that was answered is refused: {code:?}"),
        Ok(Beat::Unresolved(_)) => unreachable!("it has no pattern"),
    }
}

fn worker() -> Worker {
    let (group, member) = (WORKERS.into(), "member".into());
    Worker { group, member }
}

/// Says whether it was given anything, after a wait that outlasts any lock.
async fn work(client: &mut Client, index: i32, verdict: Verdict) -> bool {
    let fetch = async move |node: Rc<Node>| {
        let (key, deliveries) = (data_key(&node, index)?, node.shard.service::<Deliveries>());
        let mut config = node.cluster.metadata().configs.group(WORKERS);
        (config.share_auto_offset_reset, config.share_committed_only) =
            (OffsetReset::Earliest, true);
        (
            config.share_record_lock_duration,
            config.share_delivery_count_limit,
        ) = (LOCK, u16::MAX);
        let poll = async {
            loop {
                let mut allowance = Allowance {
                    records: 9,
                    bytes: 1 << 20,
                    is_untouched: true,
                };
                let who = (&worker(), &config);
                match deliveries
                    .acquire(who, [key].into_iter(), &mut allowance)
                    .await
                    .pop()
                {
                    Some((_, outcome)) => return outcome.map_err(|error| error.code),
                    None => deliveries.await_records(WORKERS, &[key]).await,
                }
            }
        };
        within(node.shard.scheduler(), 2 * LOCK, poll)
            .await
            .transpose()
    };
    let outcome = client.ask(Addressee::Leader(DATA, index), fetch).await;
    let Some(delivery) = outcome.expect("a worker is never refused for good") else {
        return false;
    };
    let (ids, site) = (ids_in(&delivery), client.site.clone());
    for id in &ids {
        let work = &mut site.promises.borrow_mut().work;
        assert!(
            !work.accepted.contains(id),
            "an accepted record is delivered again: {id}"
        );
        work.seen.insert(*id);
    }
    let all = delivery.acquired.into_iter().map(|it| Acknowledgement {
        offsets: it.offsets,
        verdict,
    });
    let all = Vec::from_iter(all);
    let acknowledge = async move |node: Rc<Node>| {
        let deliveries = node.shard.service::<Deliveries>();
        let stored = deliveries.acknowledge(&worker(), data_key(&node, index)?, &all);
        Ok(stored.await.is_ok())
    };
    let is_stored = client
        .ask(Addressee::Leader(DATA, index), acknowledge)
        .await;
    if is_stored == Ok(true) && verdict == Verdict::Accept {
        site.promises.borrow_mut().work.accepted.extend(ids);
    }
    true
}

fn ids_in(delivery: &Delivery) -> Vec<u64> {
    let is_acquired = |offset: Offset| {
        delivery
            .acquired
            .iter()
            .any(|it| it.offsets.contains(&offset))
    };
    let mut ids = Vec::new();
    for bytes in &delivery.batches {
        let records = Batch::parse(bytes.clone()).and_then(|it| it.records(MAX_INFLATED_BYTES));
        for record in records
            .expect("a batch")
            .iter()
            .flatten()
            .filter(|it| is_acquired(it.offset))
        {
            ids.extend(record.value.into_iter().flat_map(wire::ids_in));
        }
    }
    ids
}
