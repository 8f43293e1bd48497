//! The path, the query and the body of a request to the HTTP API.

#![no_main]

use whittle::internals::POSTED;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&POSTED), |input: &[u8]| {
    (POSTED.run)(input);
});
