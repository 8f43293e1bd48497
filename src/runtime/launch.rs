//! Starts one pinned executor for each shard. They all end together.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::mpsc;

use glommio::{LocalExecutorBuilder, Placement};

use super::mesh::Ends;
use super::stall::{Culprit, Timed};
use super::{IoPool, Shard};
use crate::model::ShardId;

/// The process stays within the default memlock limit of 8 MiB. Half is left for the rings, and
/// glommio registers each executor's buffer with three of them.
const REGISTERED_BYTES: usize = (4 << 20) / 3;

thread_local! {
    static IS_SHARD: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn is_shard_thread() -> bool {
    IS_SHARD.get()
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error(
        "cannot start io_uring on core {core}: {cause}. whittle needs Linux 5.8 or later, \
         kernel.io_uring_disabled=0, `ulimit -l` of 8192 or more, and in a container a seccomp \
         profile that allows io_uring"
    )]
    Executor { core: usize, cause: String },
    #[error("cannot start a thread for shard {0}: {1}; raise the limit on tasks or lower --shards")]
    Thread(ShardId, std::io::Error),
    #[error("shard {0} died, so the process stops")]
    Died(ShardId),
}

/// The cores that this process may run on.
pub fn allowed_cores() -> Vec<usize> {
    let cores = core_affinity::get_core_ids().unwrap_or_default();
    cores.into_iter().map(|core| core.id).collect()
}

/// Starts `count` shards, dealt round `cores`, and runs `main` on shard 0.
///
/// Returns when `main` does, or as soon as any shard dies. The caller must then end the process,
/// since calls to a dead shard are never answered.
pub fn run_shards<T: Send + 'static>(
    cores: &[usize],
    count: usize,
    main: impl AsyncFnOnce(Rc<Shard>) -> T + Send + 'static,
) -> Result<T, LaunchError> {
    assert!(count > 0 && !cores.is_empty());
    let (report, outcomes) = mpsc::channel();
    let mut main = Some(main);
    for (index, ends) in Ends::for_shards(count).into_iter().enumerate() {
        let (id, core) = (ShardId(index), cores[index % cores.len()]);
        let (main, report) = (main.take(), report.clone());
        let serve = async move || {
            IoPool::attach(id);
            let shard = Shard::connect(id, count, ends).await;
            let Some(main) = main else {
                shard.halted().await;
                return None;
            };
            let value = main(shard.clone()).await;
            for to in shard.all() {
                shard.post(to, |shard: Rc<Shard>| shard.halt());
            }
            Some(value)
        };
        std::thread::Builder::new()
            .name(format!("shard-{id}"))
            .spawn(move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| execute(core, count, serve())));
                // Nobody listens once another shard has failed.
                let _ = report.send(outcome.unwrap_or(Err(LaunchError::Died(id))));
            })
            .map_err(|error| LaunchError::Thread(id, error))?;
    }
    drop(report);
    let first = outcomes.into_iter().find_map(Result::transpose);
    first.unwrap_or(Err(LaunchError::Died(ShardId(0))))
}

fn execute<F: Future>(core: usize, count: usize, work: F) -> Result<F::Output, LaunchError> {
    let refuse = |cause: String| LaunchError::Executor { core, cause };
    probe_io_uring().map_err(|error| refuse(error.to_string()))?;
    let executor = LocalExecutorBuilder::new(Placement::Fixed(core))
        .io_memory(REGISTERED_BYTES / count)
        .make()
        .map_err(|error| refuse(error.to_string()))?;
    IS_SHARD.set(true);
    Ok(executor.run(Timed::new(Culprit::Named("main"), work)))
}

/// Asks the kernel for a ring, so that its refusal is reported as it gave it.
pub fn probe_io_uring() -> std::io::Result<()> {
    // SAFETY: the default parameters name no other ring's descriptor.
    unsafe { rustix::io_uring::io_uring_setup(1, &mut Default::default()) }?;
    Ok(())
}

/// Runs a test's body on shard 0 of `count` shards.
#[cfg(test)]
pub fn on_shards<T: Send + 'static>(
    count: usize,
    main: impl AsyncFnOnce(Rc<Shard>) -> T + Send + 'static,
) -> T {
    run_shards(&allowed_cores(), count, main).unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_shard_is_pinned_and_there_may_be_more_shards_than_cores() {
        let cores = allowed_cores();
        let count = cores.len().min(4) + 1;
        let pinned = on_shards(count, async |shard| {
            shard.call_all(async |_: Rc<Shard>| allowed_cores()).await
        });
        let expected: Vec<_> = cores.iter().cycle().take(count).map(|c| vec![*c]).collect();
        assert_eq!(pinned, expected);
    }

    #[test]
    fn a_panic_in_a_detached_task_ends_the_run() {
        let outcome = run_shards(&allowed_cores(), 2, async |shard| {
            shard.post(ShardId(1), |shard: Rc<Shard>| {
                shard.spawn(async { panic!("a fault on shard 1") });
            });
            std::future::pending::<()>().await
        });
        assert!(matches!(outcome, Err(LaunchError::Died(ShardId(1)))));
    }
}
