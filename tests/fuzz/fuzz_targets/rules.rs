//! Keep rules, and what they keep.

#![no_main]

use whittle::internals::RULES;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&RULES), |input: &[u8]| {
    (RULES.run)(input);
});
