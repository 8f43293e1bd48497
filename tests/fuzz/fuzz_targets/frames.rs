//! A segment's frames, through recovery.

#![no_main]

use whittle::internals::FRAMES;

libfuzzer_sys::fuzz_target!(init: whittle_fuzz::plant(&FRAMES), |input: &[u8]| {
    (FRAMES.run)(input);
});
