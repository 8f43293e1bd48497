//! Request framing and the decode guard. Give it `-malloc_limit_mb=64`.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    whittle::internals::request(input);
    // Again behind a true size field, which a mutation would nearly always break.
    let size = (input.len() as u32).to_be_bytes();
    whittle::internals::request(&[&size, input].concat());
});
