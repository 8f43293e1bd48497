//! Messages between replicas.

#![no_main]

use whittle::internals::ENVELOPE;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&ENVELOPE), |input: &[u8]| {
    (ENVELOPE.run)(input);
});
