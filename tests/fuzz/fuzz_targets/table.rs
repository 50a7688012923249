//! Encodings, headers, CSV and TSV, and JSON in cells.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vlft_data::fuzzing::records("data.csv", bytes);
});
