//! Produced batches, in each codec.

#![no_main]

use whittle::internals::BATCH;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&BATCH), |input: &[u8]| {
    (BATCH.run)(input);
});
