//! Marker headers, and what they end.

#![no_main]

use whittle::internals::MARKERS;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&MARKERS), |input: &[u8]| {
    (MARKERS.run)(input);
});
