//! One partition's files while no broker has them: what they hold, and what is wrong with them.

mod print;
mod repair;

use std::rc::Rc;
use std::sync::Arc;

use super::handle::directory_name;
use super::shared::Shared;
use super::{Partition, PartitionSpec, Resources};
use crate::model::{PartitionKey, PartitionName};
use crate::storage::{StorageError, Survey};

pub struct Inspection {
    spec: PartitionSpec,
    pub survey: Survey,
    /// As a single node would recover it, so on a follower with entries that may not be committed.
    pub partition: Option<Rc<Partition>>,
}

impl Inspection {
    /// The disk of `resources` should be read-only, since recovery tidies up.
    pub async fn take(
        resources: Resources,
        key: PartitionKey,
        name: PartitionName,
    ) -> Result<Self, StorageError> {
        let shared = Shared::new(resources);
        let dir = shared.store.root.join(directory_name(key));
        let mut survey = Survey::take(shared.store.clone(), dir).await?;
        let spec = PartitionSpec {
            key,
            name,
            config: Arc::default(),
            internal: true,
        };
        let partition = match Partition::open(shared, &spec, None).await {
            Ok(partition) => Some(partition),
            Err(error @ StorageError::Damaged { .. }) => {
                if survey.damage.is_empty() {
                    survey.damage.push(error);
                }
                None
            }
            Err(error) => return Err(error),
        };
        Ok(Self {
            spec,
            survey,
            partition,
        })
    }

    /// Reads the whole key index. Its damage loses nothing, since the broker makes it again.
    pub async fn key_index_damage(&self) -> Option<StorageError> {
        self.partition.as_ref()?.keys().verify().await.err()
    }

    pub async fn close(self) {
        if let Some(partition) = self.partition {
            partition.close().await;
        }
    }
}
