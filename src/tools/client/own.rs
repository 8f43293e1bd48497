//! The requests that only whittle serves.

use std::collections::BTreeMap;

use super::{Client, Result, check};
use crate::model::{Offset, PartitionName};
use crate::protocol::{CountLiveRequest, DescribePartitionsRequest, MAX_COUNTED};

impl Client {
    pub fn is_whittle(&mut self) -> Result<bool> {
        self.retry(|client| {
            let mut outcome = Ok(false);
            for node in client.nodes()? {
                outcome = client.offers::<DescribePartitionsRequest>(node.id);
                if outcome.is_ok() {
                    break;
                }
            }
            outcome
        })
    }

    /// How many records a consumer at each of these offsets has yet to be given. It leaves out the
    /// partitions whose leader is missing, or is a broker that does not count them.
    pub fn live_records_from(
        &mut self,
        offsets: &BTreeMap<PartitionName, Offset>,
    ) -> Result<BTreeMap<PartitionName, u64>> {
        let mut counts = BTreeMap::new();
        for (node, led) in self.by_leader(offsets.keys())? {
            if !self.offers::<CountLiveRequest>(node)? {
                continue;
            }
            for names in led
                .chunk_by(|a, b| a.topic == b.topic)
                .flat_map(|it| it.chunks(MAX_COUNTED))
            {
                let request = CountLiveRequest {
                    topic: names[0].topic.to_string(),
                    from: names
                        .iter()
                        .map(|name| (name.index, offsets[name].0))
                        .collect(),
                };
                let answer = self.call_node(node, &request)?;
                check(answer.error_code, answer.error_message.as_deref(), || {
                    "cannot count records".into()
                })?;
                let found = names.iter().zip(answer.counts);
                counts.extend(found.filter_map(|(name, count)| Some((name.clone(), count?))));
            }
        }
        Ok(counts)
    }
}
