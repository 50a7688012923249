//! The trainer's modules depend one way, in the order of lib.rs.

use std::fs;
use std::path::Path;

use crate::harness::repository;

/// All the text of a module's file, or of the files in its folder.
fn source(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| source(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).or_else(|_| fs::read_to_string(path.with_extension("rs"))).unwrap(),
    }
}

#[test]
fn a_module_imports_only_those_below_it() {
    let root = source(&repository("trainer/src/lib.rs"));
    let declared =
        root.lines().filter_map(|line| line.trim_start_matches("pub ").strip_prefix("mod ")?.strip_suffix(';'));
    let modules = Vec::from_iter(declared);
    assert!(modules.len() > 1);
    for (place, module) in modules.iter().enumerate() {
        let text = source(&repository("trainer/src").join(module));
        for path in text.split("crate::").skip(1) {
            let names = match path.strip_prefix('{') {
                Some(list) => list.split('}').next().unwrap(),
                None => path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap(),
            };
            for name in names.split(", ") {
                assert!(modules[place..].contains(&name), "{module} imports {name}");
            }
        }
    }
}
