//! Telling formats apart, the check for a cut JPEG, TIFF pages, fax strips and palettes, and PDF streams.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vlft_data::fuzzing::pages(bytes);
});
