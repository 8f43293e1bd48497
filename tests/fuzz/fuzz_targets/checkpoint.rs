//! A checkpoint, through recovery.

#![no_main]

use whittle::internals::CHECKPOINT;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&CHECKPOINT), |input: &[u8]| {
    (CHECKPOINT.run)(input);
});
