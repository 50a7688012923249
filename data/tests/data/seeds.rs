//! The fuzz targets start from inputs that get all the way through.

use std::fs;

use vlft_data::fuzzing;

use crate::harness::shared;

#[test]
fn the_seeds_are_good_files() {
    let read = |path: &str| fs::read(shared(path)).unwrap();
    assert_eq!(fuzzing::records("data.jsonl", &read("fuzz/seeds/layouts.jsonl")), 5);
    assert_eq!(fuzzing::records("data.csv", &read("fuzz/seeds/sheet.csv")), 1);
    assert_eq!(fuzzing::pages(&read("fixtures/images/read/pages.tif")), 3);
}
