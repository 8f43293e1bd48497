//! Checks a produced batch and takes its markers out. This runs on the connection's shard.

use std::sync::Arc;

use bytes::Bytes;

use super::WriteError;
use crate::lifetime::{
    HeaderScope, Instructions, MAX_FORECAST_RECORDS, Marker, is_marker_header, markers_of,
};
use crate::model::{ApiError, Codec, ErrorCode, LogConfig, MarkerPolicy, Offset, PartitionName};
use crate::record::{Batch, BatchError, BatchHeader, BatchLimits, Edit, Record};

/// How many records at fault the answer to a request names, beyond the first of each batch.
pub const MAX_NAMED_RECORDS: usize = 1000;
/// Two offsets of middling size, with their tags.
const STORED_MARKER_BYTES: usize = 12;

/// Where a batch is going, and who sends it.
pub struct BatchValidator<'a> {
    pub name: &'a PartitionName,
    pub partition_count: usize,
    pub config: &'a LogConfig,
    pub internal: bool,
    /// Whether the sender may use markers.
    pub may_delete: bool,
    pub now_ms: i64,
    pub limits: BatchLimits,
}

/// A batch as it will be stored, but for its offset and epoch.
#[derive(Clone)]
pub struct Prepared {
    batch: Batch,
    instructions: Option<Arc<Instructions>>,
    /// Records that are acceptable only if they turn out to delete themselves.
    keyless: Vec<u32>,
    /// Whether an earlier batch of its producer may be missing, so that it cannot be the first here.
    pub is_follower: bool,
}

impl Prepared {
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    pub fn header(&self) -> &BatchHeader {
        &self.batch.header
    }

    pub fn size_bytes(&self) -> usize {
        self.batch.bytes.len()
    }

    pub fn markers(&self) -> &[Marker] {
        &self.instructions().markers
    }

    pub fn instructions(&self) -> &Instructions {
        self.instructions.as_deref().unwrap_or(Instructions::NONE)
    }

    /// Uncopied, if it has any.
    pub fn shared_instructions(&self) -> Option<Arc<Instructions>> {
        self.instructions.clone()
    }

    /// About what it takes in the log.
    pub(super) fn stored_bytes(&self) -> usize {
        self.size_bytes() + self.instructions().len() * STORED_MARKER_BYTES
    }

    /// The memory that it takes until it is durable. Its markers are there twice by then.
    pub fn held_bytes(&self) -> usize {
        self.size_bytes() + 2 * self.instructions().size_bytes() + size_of_val(&self.keyless[..])
    }

    /// A batch that the broker made itself.
    pub(super) fn own(bytes: Result<Bytes, BatchError>) -> Result<Self, WriteError> {
        Ok(Self {
            batch: bytes.and_then(Batch::parse)?,
            instructions: None,
            keyless: Vec::new(),
            is_follower: false,
        })
    }

    /// Checks what depends on where the batch lands.
    pub fn check_at(&self, base: Offset, name: &PartitionName) -> Result<(), WriteError> {
        self.markers()
            .iter()
            .try_for_each(|m| m.check(base, name))?;
        let is_command = |record: u32| {
            let own = base + i64::from(record);
            let markers = markers_of(self.markers(), record);
            markers.iter().any(|marker| marker.deletes_carrier(own))
        };
        match self.keyless.iter().find(|&&record| !is_command(record)) {
            Some(&record) => Err(needs_key(name, record)),
            None => Ok(()),
        }
    }
}

pub fn prepare(bytes: Bytes, validator: &BatchValidator) -> Result<Prepared, ApiError> {
    let config = validator.config;
    check_size(bytes.len(), validator)?;
    let mut batch = Batch::parse(bytes)?;
    batch.verify_crc()?;
    check_header(&batch.header)?;
    // Only the broker may say that the records' own timestamps do not count.
    let sent = batch.header;
    batch.header.log_append_time = false;
    batch.header.base_offset = Offset(0);
    let records = batch.produced_records(validator.limits)?;

    let scope = HeaderScope {
        name: validator.name,
        partition_count: validator.partition_count,
        is_internal: validator.internal,
        policy: config.markers,
    };
    let (mut found, mut keyless) = (Instructions::default(), Vec::new());
    let mut max_timestamp = i64::MIN;
    let mut take = |record: &Record, index| {
        check_record(record, index, validator)?;
        max_timestamp = max_timestamp.max(record.timestamp);
        let known = found.markers.len();
        found.collect(record, index, &scope)?;
        if config.compact && record.key.is_none() {
            if found.markers.len() == known {
                return Err(ApiError::from(needs_key(validator.name, index)));
            }
            keyless.push(index);
        }
        Ok(())
    };
    // Clients tell the records at fault from those that only shared their batch.
    let mut fault: Option<ApiError> = None;
    for (index, record) in (0..).zip(records.iter()) {
        let Err(error) = take(&record?, index) else {
            continue;
        };
        match &mut fault {
            None => fault = Some(error),
            Some(first) if first.records.len() < MAX_NAMED_RECORDS => {
                first.records.push(index as i32);
            }
            Some(_) => break,
        }
    }
    fault.map_or(Ok(()), Err)?;
    if let Some(condition) = found.conditions.first()
        && sent.record_count as usize > MAX_FORECAST_RECORDS
    {
        let header = condition.header();
        let message = format!(
            "{header}: a batch with a condition may hold {MAX_FORECAST_RECORDS} records at most"
        );
        return Err(ApiError::new(ErrorCode::InvalidRecord, message));
    }
    let may_mark = validator.may_delete || config.markers == MarkerPolicy::Key;
    if let Some(marker) = found.markers.first().filter(|_| !may_mark) {
        let message = format!(
            "{marker}: a marker needs DELETE on {}",
            validator.name.topic
        );
        return Err(ApiError::new(ErrorCode::TopicAuthorizationFailed, message));
    }

    let codec = config.compression.unwrap_or(sent.codec);
    let mut stored = sent;
    if !found.is_empty() || codec != sent.codec {
        let edit = |record: &Record| match record.headers().any(|(n, _)| is_marker_header(n)) {
            true => Edit::DropHeaders(is_marker_header),
            false => Edit::Keep,
        };
        if codec == Codec::None && sent.codec != Codec::None {
            check_size(records.size_after(edit)?, validator)?;
        }
        batch = records.rewrite(codec, edit)?.unwrap_or(batch);
        stored = batch.header;
        if codec != sent.codec {
            check_size(batch.bytes.len(), validator)?;
        }
    }
    let stamp = config.log_append_time.then_some(validator.now_ms);
    let wanted = BatchHeader {
        log_append_time: stamp.is_some(),
        max_timestamp: stamp.unwrap_or(max_timestamp),
        ..stored
    };
    if wanted != stored {
        batch = batch.with_header(wanted)?;
    }
    Ok(Prepared {
        batch,
        instructions: (!found.is_empty()).then(|| found.into()),
        keyless,
        is_follower: false,
    })
}

fn check_size(size: usize, validator: &BatchValidator) -> Result<(), ApiError> {
    let (name, limit) = (validator.name, validator.config.max_message_bytes);
    if size > limit {
        let message =
            format!("the batch has {size} bytes, and max.message.bytes of {name} is {limit}");
        return Err(ApiError::new(ErrorCode::MessageTooLarge, message));
    }
    if size as u64 > validator.config.segment_bytes {
        let message = format!("the batch has {size} bytes, more than segment.bytes of {name}");
        return Err(ApiError::new(ErrorCode::RecordListTooLarge, message));
    }
    Ok(validator.limits.check_whole("the batch", size)?)
}

fn check_header(header: &BatchHeader) -> Result<(), ApiError> {
    let has_producer = header.producer().is_some();
    let cause = match () {
        () if header.control => "only the broker may write control records",
        () if header.record_count < 1 => "the batch holds no record",
        () if header.last_offset_delta != header.record_count - 1 => {
            "the batch's last offset does not match its count of records"
        }
        () if has_producer && (header.base_sequence < 0 || header.producer_epoch < 0) => {
            "a batch with a producer id needs an epoch and a sequence number"
        }
        () if header.transactional && !has_producer => "a transactional batch needs a producer id",
        () => return Ok(()),
    };
    Err(ApiError::new(ErrorCode::InvalidRecord, cause))
}

#[inline]
fn check_record(record: &Record, index: u32, validator: &BatchValidator) -> Result<(), ApiError> {
    if record.offset != Offset(i64::from(index)) {
        let cause = "the records of a batch must have consecutive offsets";
        return Err(ApiError::new(ErrorCode::InvalidRecord, cause).at_record(index as i32));
    }
    let (config, timestamp) = (validator.config, record.timestamp);
    let earliest = validator
        .now_ms
        .saturating_sub(config.timestamp_before_max_ms);
    let latest = validator
        .now_ms
        .saturating_add(config.timestamp_after_max_ms);
    if (earliest..=latest).contains(&timestamp) || timestamp == -1 || config.log_append_time {
        return Ok(());
    }
    let side = if timestamp > latest {
        "after"
    } else {
        "before"
    };
    let message = format!(
        "the timestamp {timestamp} is further from the broker's clock ({}) than \
         message.timestamp.{side}.max.ms of {} allows",
        validator.now_ms, validator.name
    );
    Err(ApiError::new(ErrorCode::InvalidTimestamp, message).at_record(index as i32))
}

fn needs_key(name: &PartitionName, record: u32) -> WriteError {
    let name = name.clone();
    WriteError::NoKey { name, record }
}
