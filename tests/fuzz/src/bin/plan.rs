#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| tg_fuzz::plan(bytes));
