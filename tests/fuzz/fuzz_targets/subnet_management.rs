#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    ehca_fuzz::subnet_management(bytes);
});
