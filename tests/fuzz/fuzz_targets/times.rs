//! Times to live, as a config gives them.

#![no_main]

use whittle::internals::TIMES;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&TIMES), |input: &[u8]| {
    (TIMES.run)(input);
});
