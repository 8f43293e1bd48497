//! Makes up a topic's settings, and what its clients write.

use std::collections::VecDeque;
use std::rc::Rc;

use bytes::Bytes;
use fastrand::Rng;

use super::model::{Keeps, Mark, Model, Rule, Sent};
use super::wire::{self, Sender, TYPE_HEADER};
use crate::model::{Codec, ErrorCode, KeepRules, LogConfig, Producer};

/// A topic's config, in the model's terms.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub rule: Option<Rule>,
    pub compact: bool,
    pub delete: bool,
    pub retention_ms: Option<i64>,
    pub retention_bytes: Option<u64>,
    pub delete_retention_ms: i64,
    pub lag_ms: i64,
    pub max_lag_ms: Option<i64>,
    segment_bytes: u64,
    segment_ms: i64,
    dirty_ratio: f64,
}

impl Settings {
    /// Whether Kafka's keep-latest rule is in force.
    pub fn is_compacted(&self) -> bool {
        self.compact && self.rule.is_none()
    }

    pub fn config(&self) -> LogConfig {
        LogConfig {
            delete: self.delete,
            compact: self.compact,
            retention_ms: self.retention_ms,
            retention_bytes: self.retention_bytes,
            segment_bytes: self.segment_bytes,
            segment_ms: self.segment_ms,
            delete_retention_ms: self.delete_retention_ms,
            min_cleanable_dirty_ratio: self.dirty_ratio,
            min_compaction_lag_ms: self.lag_ms,
            max_compaction_lag_ms: self.max_lag_ms.unwrap_or(i64::MAX),
            // Producers know the true time.
            timestamp_after_max_ms: i64::MAX,
            keep: self.rule.and_then(keep_rules),
            ..LogConfig::default()
        }
    }
}

fn keep_rules(rule: Rule) -> Option<KeepRules> {
    let [first, second, rest] = rule.keeps.map(|keeps| match keeps {
        Keeps::All => "all".to_owned(),
        Keeps::First => "first".to_owned(),
        Keeps::Newest(count) => count.to_string(),
    });
    let by = match (rule.by_key, rule.by_header) {
        (true, true) => format!("key,header:{TYPE_HEADER}"),
        (false, _) => format!("header:{TYPE_HEADER}"),
        (true, false) => "key".to_owned(),
    };
    let keep = format!("n0:{first},n1:{second},*:{rest}");
    KeepRules::parse(Some(&keep), Some(&by)).expect("a valid rule")
}

#[derive(Clone, Debug)]
pub enum Op {
    Produce(Rc<Payload>),
    /// The same bytes again, which must get their first offset and store nothing.
    Retry(Rc<Payload>),
    /// Must get this error and store nothing.
    Refused(Rc<Payload>, ErrorCode),
    Begin(Producer),
    End(Producer, bool),
    DeleteRecords(usize),
    ChangeRule(Option<Rule>),
    RaiseFormat,
}

pub struct Payload {
    pub base: usize,
    pub bytes: Bytes,
    records: Vec<Rc<Sent>>,
    sender: Option<Sender>,
}

impl std::fmt::Debug for Payload {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "from {:?}", self.sender)?;
        let mut placed = (self.base..).zip(&self.records);
        placed.try_for_each(|(offset, sent)| write!(f, "\n    {offset}: {sent:?}"))
    }
}

#[derive(Clone, Default)]
struct Client {
    epoch: i16,
    sequence: i32,
    in_transaction: bool,
    recent: VecDeque<Rc<Payload>>,
}

/// A partition and its producers, as some writes have left them.
#[derive(Clone, Default)]
pub struct Ledger {
    pub model: Model,
    /// By id. Those from [`FIRST_TRANSACTIONAL`] on write only in transactions.
    clients: [Client; 4],
}

const FIRST_TRANSACTIONAL: usize = 2;

impl Ledger {
    pub fn apply(&mut self, op: &Op, now_ms: i64) {
        self.model.now_ms = now_ms;
        match op {
            Op::Produce(payload) => {
                let transaction = payload.sender.filter(|s| s.2).map(|s| s.0.id);
                self.model.append(&payload.records, transaction);
                if let Some((producer, sequence, _)) = payload.sender {
                    let client = self.client(producer);
                    client.sequence = sequence + payload.records.len() as i32;
                    client.recent.push_front(payload.clone());
                    client.recent.truncate(5);
                }
            }
            Op::Retry(_) | Op::Refused(..) => {}
            Op::Begin(producer) => self.client(*producer).in_transaction = true,
            Op::End(producer, commit) => {
                self.client(*producer).in_transaction = false;
                self.model.end_transaction(producer.id, *commit);
            }
            Op::DeleteRecords(before) => self.model.delete_records(*before),
            Op::ChangeRule(rule) => self.model.change_rule(*rule),
            Op::RaiseFormat => self.model.raise_format(),
        }
    }

    fn client(&mut self, producer: Producer) -> &mut Client {
        let client = &mut self.clients[producer.id as usize];
        if client.epoch != producer.epoch {
            *client = Client::default();
            client.epoch = producer.epoch;
        }
        client
    }
}

/// One topic's habits. Each leaves some features out, so that others get further.
pub struct Script {
    rng: Rng,
    last_id: u64,
    keys: usize,
    max_padding: usize,
    /// One record in this many carries a marker.
    marker_odds: u32,
    has_key_markers: bool,
    has_transactions: bool,
    has_codecs: bool,
    delete_retention_ms: i64,
    /// When a lagged count takes effect is up to the engine. So such a topic never uses what
    /// would depend on that moment: `first`, a count of a key, or a change of grouping.
    lag_ms: i64,
    lagged_by: (bool, bool),
}

const GROUPINGS: [(bool, bool); 4] = [(true, false), (true, false), (true, true), (false, true)];

impl Script {
    /// Its records get ids from `first_id` on.
    pub fn new(mut rng: Rng, first_id: u64) -> Self {
        Self {
            last_id: first_id,
            keys: pick(&mut rng, [3, 12, 60, 400]),
            max_padding: pick(&mut rng, [10, 10, 100, 300, 20_000]),
            marker_odds: pick(&mut rng, [4, 15, 60, u32::MAX]),
            has_key_markers: rng.bool(),
            has_transactions: rng.bool(),
            has_codecs: rng.u8(..4) == 0,
            delete_retention_ms: pick(&mut rng, [1_000, 6_000, 100_000_000]),
            lag_ms: pick(&mut rng, [0, 0, 0, 0, 3_000]),
            lagged_by: pick(&mut rng, GROUPINGS),
            rng,
        }
    }

    pub fn settings(&mut self) -> Settings {
        let rule = (self.rng.u8(..5) < 3).then(|| self.rule());
        let rng = &mut self.rng;
        let compact = rng.u8(..if rule.is_some() { 6 } else { 2 }) == 0;
        let delete = !compact || rng.bool();
        let max_batch_bytes = 9 * self.max_padding as u64 + 2_000;
        let segment_bytes = max_batch_bytes * pick(rng, [1, 1, 3, 100]);
        Settings {
            rule,
            compact,
            delete,
            retention_ms: (delete && rng.u8(..5) == 0).then(|| rng.i64(2_000..30_000)),
            retention_bytes: (delete && rng.u8(..8) == 0).then_some(max_batch_bytes * 3),
            delete_retention_ms: self.delete_retention_ms,
            lag_ms: self.lag_ms,
            max_lag_ms: (rng.u8(..3) > 0).then(|| self.lag_ms + rng.i64(1..5_000)),
            segment_bytes,
            segment_ms: pick(rng, [1_000, 10_000, 100_000_000]),
            dirty_ratio: pick(rng, [0.0, 0.2, 0.5, 1.0]),
        }
    }

    fn rule(&mut self) -> Rule {
        let (rng, is_lagged) = (&mut self.rng, self.lag_ms > 0);
        let mut one = || match rng.u8(..8) {
            0 => Keeps::All,
            1..4 if !is_lagged => Keeps::First,
            _ => Keeps::Newest(rng.usize(1..=4)),
        };
        let choices = [[one(); 3], [one(), one(), one()]];
        let keeps = pick(&mut self.rng, choices);
        let (by_key, by_header) = match is_lagged {
            true => self.lagged_by,
            false => pick(&mut self.rng, GROUPINGS),
        };
        Rule {
            by_key,
            by_header,
            keeps,
            is_lagged: is_lagged && keeps != [Keeps::All; 3],
        }
    }

    /// The write after those in `ledger`, of which the first `applied` records are acknowledged.
    pub fn op(&mut self, ledger: &Ledger, settings: &Settings, applied: usize) -> Op {
        let id = self.rng.usize(..if self.has_transactions { 4 } else { 2 });
        let (client, is_transactional) = (&ledger.clients[id], id >= FIRST_TRANSACTIONAL);
        let (id, epoch) = (id as i64, client.epoch);
        let (producer, successor) = (
            Producer { id, epoch },
            Producer {
                id,
                epoch: epoch + 1,
            },
        );
        let sender = (producer, client.sequence, is_transactional);
        let (roll, model) = (self.rng.u8(..100), &ledger.model);
        // As in Kafka, a topic that has become compacted refuses a keyless batch before it knows it.
        let is_valid =
            |it: &&Rc<Payload>| !settings.compact || it.records.iter().all(|it| it.key.is_some());
        let retried = client
            .recent
            .get(usize::from(roll) % client.recent.len().max(1))
            .filter(is_valid);
        let mut payload = |sender| self.payload(model, settings, sender);
        if let Some(retried) = retried.filter(|_| roll < 8) {
            return Op::Retry(retried.clone());
        }
        match roll {
            8 if settings.delete => {
                let before = self.offset_near_start(model, applied);
                Op::DeleteRecords(before)
            }
            _ if is_transactional && !client.in_transaction => Op::Begin(producer),
            9 if !client.recent.is_empty() => {
                let skips = (producer, client.sequence + 1, is_transactional);
                Op::Refused(payload(Some(skips)), ErrorCode::OutOfOrderSequenceNumber)
            }
            10 if epoch > 0 => {
                let fenced = (Producer { id, epoch: 0 }, 0, is_transactional);
                Op::Refused(payload(Some(fenced)), ErrorCode::InvalidProducerEpoch)
            }
            11..14 if is_transactional => Op::End(successor, false),
            14..50 if is_transactional => Op::End(producer, roll % 3 > 0),
            11 => Op::Produce(payload(Some((successor, 0, false)))),
            12..50 => Op::Produce(payload(None)),
            _ => Op::Produce(payload(Some(sender))),
        }
    }

    fn payload(
        &mut self,
        model: &Model,
        settings: &Settings,
        sender: Option<Sender>,
    ) -> Rc<Payload> {
        let base = model.records.len();
        let count = pick(&mut self.rng, [1, 1, 2, 4, 8]);
        let records = (base..base + count).map(|own| Rc::new(self.record(model, settings, own)));
        let records: Vec<_> = records.collect();
        let codec = match self.has_codecs {
            true => pick(&mut self.rng, Codec::ALL),
            false => Codec::None,
        };
        Rc::new(Payload {
            base,
            bytes: wire::encode(&records, base, codec, sender),
            records,
            sender,
        })
    }

    fn record(&mut self, model: &Model, settings: &Settings, own: usize) -> Sent {
        self.last_id += 1;
        let rng = &mut self.rng;
        let has_key = settings.compact || rng.u8(..20) > 0;
        let age_ms = if rng.u8(..100) == 0 {
            -3_000_000
        } else {
            rng.i64(0..3_000)
        };
        let mut sent = Sent {
            id: self.last_id,
            timestamp: model.now_ms - age_ms,
            key: has_key.then(|| rng.usize(..self.keys)),
            padding: (rng.u8(..10) > 0).then(|| rng.usize(..=self.max_padding)),
            kind: (rng.u8(..6) > 0).then(|| rng.usize(..4)),
            ..Sent::default()
        };
        if rng.u32(..self.marker_odds) == 0 {
            for _ in 0..pick(rng, [1, 1, 1, 2, 3]) {
                sent.marks.push(self.mark(model, own, has_key));
            }
        }
        sent
    }

    fn mark(&mut self, model: &Model, own: usize, has_key: bool) -> Mark {
        let of_key = self.has_key_markers && has_key;
        let anywhere = self.rng.usize(model.log_start.saturating_sub(3)..=own);
        match self.rng.u8(..12) {
            0 => Mark::PurgeBefore(self.offset_near_start(model, own)),
            1..3 if of_key => Mark::PurgeKeyBefore(pick(&mut self.rng, [anywhere, own])),
            3..6 if of_key && self.lag_ms == 0 => Mark::KeepOfKey(self.rng.usize(1..=3)),
            6..8 => Mark::Delete(own, own),
            _ => Mark::Delete(
                anywhere,
                own.min(anywhere + pick(&mut self.rng, [0, 0, 3, 15])),
            ),
        }
    }

    /// Mostly, so that the log gets to grow.
    fn offset_near_start(&mut self, model: &Model, limit: usize) -> usize {
        let reach = pick(&mut self.rng, [5, 20, 20, 100_000]);
        limit.min(model.log_start.saturating_sub(2) + self.rng.usize(..reach))
    }
}

pub fn pick<T: Copy, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    choices[rng.usize(..N)]
}
