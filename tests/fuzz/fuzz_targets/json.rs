//! Encodings, JSONL and JSON arrays, record layouts and image URLs.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    vlft_data::fuzzing::records("data.jsonl", bytes);
});
