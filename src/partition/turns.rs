//! What a partition's tasks take turns at, and in which order.
//!
//! A task that needs several takes them from the top down, so none can wait in a circle:
//!
//! 1. [`Turns::checkpoint`]: one checkpoint is written, or one snapshot installed, at a time.
//! 2. [`Turns::fold`]: one task changes the fold, or needs it to stand between two entries.
//! 3. [`Turns::save_keys`]: pairs are on their way from the key table to a run.
//!
//! The shard's budgets come after the turn to fold, in the order that [`Shared`](super::shared::Shared) gives.

use futures_util::FutureExt;

use crate::runtime::{AsyncMutex, AsyncMutexGuard};

#[derive(Default)]
pub struct Turns {
    checkpoint: AsyncMutex,
    fold: AsyncMutex,
    save_keys: AsyncMutex,
}

/// A method that needs the turn to fold asks for this as proof.
pub struct FoldTurn<'a> {
    _guard: AsyncMutexGuard<'a>,
}

/// As [`FoldTurn`], for saving keys.
pub struct SaveKeysTurn<'a> {
    _guard: AsyncMutexGuard<'a>,
}

impl Turns {
    pub async fn checkpoint(&self) -> AsyncMutexGuard<'_> {
        self.checkpoint.lock().await
    }

    pub async fn fold(&self) -> FoldTurn<'_> {
        let _guard = self.fold.lock().await;
        FoldTurn { _guard }
    }

    /// The caller has the turn to fold, and may give that up first.
    pub async fn save_keys(&self) -> SaveKeysTurn<'_> {
        assert!(
            self.is_folding(),
            "keys are taken out between two steps of the fold"
        );
        let _guard = self.save_keys.lock().await;
        SaveKeysTurn { _guard }
    }

    pub fn is_folding(&self) -> bool {
        self.fold.lock().now_or_never().is_none()
    }
}
