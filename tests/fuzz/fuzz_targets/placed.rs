//! A mirror's batches, which bring their own offsets.

#![no_main]

use whittle::internals::PLACED;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&PLACED), |input: &[u8]| {
    (PLACED.run)(input);
});
