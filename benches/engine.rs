//! The engine's hot loops, without a disk or a network: `cargo bench --features internals`.

use std::time::Duration;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use whittle::internals::benches::{BATCH_RECORDS, Log, validations};

#[global_allocator]
static ALLOCATOR: whittle::Allocator = whittle::Allocator;

/// As many as the partition's cache holds.
const FEW: u64 = 5_000;
/// Enough distinct keys to spill the key table several times.
const MANY: u64 = 500_000;

fn validation(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("validate");
    group.throughput(Throughput::Elements(BATCH_RECORDS));
    for (codec, validate) in validations() {
        group.bench_function(codec, |bencher| bencher.iter(&validate));
    }
}

/// Under `whittle.keep=1`, one record in `run` survives.
fn thinned(records: u64, run: u64) -> Log {
    let log = Log::new(Some("1"), records, |n| n / run);
    assert_eq!(log.replay().live_records(), records / run);
    log
}

fn fetch_filter(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fetch");
    group.throughput(Throughput::Elements(FEW));
    for (name, run) in [("all live", 1), ("half ended", 2), ("1 in 1000 live", 1000)] {
        let partition = thinned(FEW, run).replay();
        group.bench_function(name, |bencher| bencher.iter(|| partition.fetch_all()));
    }
}

fn key_index(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("fold");
    group.throughput(Throughput::Elements(MANY)).sample_size(10);
    for (name, keep, keys, live) in [
        ("no rule", None, MANY, MANY),
        ("first, distinct keys", Some("first"), MANY, MANY),
        ("keep 2, busy keys", Some("2"), 10_000, 20_000),
    ] {
        let log = Log::new(keep, MANY, |n| n % keys);
        let fold = || assert_eq!(log.replay().live_records(), live);
        group.bench_function(name, |bencher| bencher.iter(fold));
    }
}

fn sweep(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("sweep");
    group
        .throughput(Throughput::Elements(20 * FEW))
        .sample_size(10);
    for (name, run) in [("half ended", 2), ("1 in 1000 live", 1000)] {
        let log = thinned(20 * FEW, run);
        group.bench_function(name, |bencher| {
            bencher.iter_batched_ref(|| log.replay(), |it| it.sweep(), BatchSize::PerIteration);
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().warm_up_time(Duration::from_secs(1)).measurement_time(Duration::from_secs(2));
    targets = validation, fetch_filter, key_index, sweep
}
criterion_main!(benches);
