//! Downloads from a small hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::Settings;
use crate::{Role, Schema, Source, Storage, TensorSpec};

const WEIGHTS: &str = "abc";
/// FIPS 180-2's digest of "abc".
const WEIGHTS_SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

/// Serves `acme/tiny` to the token "secret", one byte of `weights` for each request but that for a header.
/// Returns its URL and its requests.
fn serve(weights: &'static str) -> (String, Arc<Mutex<Vec<String>>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, requests) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::new(Vec::new())));
    let log = requests.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let request = lines.collect::<Vec<_>>().join("\n");
            log.lock().unwrap().push(request.clone());
            let found = |status, etag, size| {
                format!("{status}\r\nx-repo-commit: c0ffee\r\netag: \"{etag}\"\r\ncontent-length: {size}")
            };
            let from = request.split_once("range: bytes=").map_or(0, |(_, range)| range[..1].parse().unwrap());
            let (head, body) = if !request.contains("authorization: Bearer secret") {
                ("401 Unauthorized".to_owned(), "")
            } else if request.contains("/acme/tiny/resolve/") && request.contains("/config.json") {
                ("307 Temporary Redirect\r\nlocation: /api/resolve-cache/config.json".to_owned(), "")
            } else if request.contains("/api/resolve-cache/config.json") {
                (found("200 OK", "1234", 2), "{}")
            } else if request.contains("/model.safetensors ") {
                let status = if from == 0 { "200 OK" } else { "206 Partial Content" };
                let body = if request.contains("range: bytes=0-") { weights } else { &weights[from..=from] };
                (found(status, WEIGHTS_SHA256, weights.len() - from), body)
            } else {
                ("404 Not Found\r\nx-error-code: EntryNotFound".to_owned(), "")
            };
            let body = if request.starts_with("GET") { body } else { "" };
            write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}").unwrap();
        }
    });
    (url, requests)
}

fn open(id: &str, endpoint: &str, home: &Path, more: &[(&str, &str)]) -> anyhow::Result<Source> {
    let given =
        [more, &[("HF_ENDPOINT", endpoint), ("HF_HOME", home.to_str().unwrap()), ("HF_TOKEN", "secret")]].concat();
    let variable = |name: &str| given.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned());
    Source::open_with(id, || Settings::from_variables(variable))
}

fn failure<T>(result: anyhow::Result<T>) -> String {
    format!("{:#}", result.err().expect("it should fail"))
}

#[test]
fn a_broken_download_goes_on_and_lands_in_the_usual_cache() {
    let ((url, requests), home) = (serve(WEIGHTS), tempfile::tempdir().unwrap());
    let source = open("acme/tiny", &url, home.path(), &[]).unwrap();
    assert!(!source.has_weights().unwrap());
    source.download_weights().unwrap();
    let repository = home.path().join("hub/models--acme--tiny");
    assert_eq!(source.folder(), repository.join("snapshots/c0ffee"));
    assert_eq!(fs::read_to_string(source.folder().join("model.safetensors")).unwrap(), WEIGHTS);
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), "c0ffee");
    assert!(repository.join("blobs").join(WEIGHTS_SHA256).is_file());

    requests.lock().unwrap().clear();
    open("acme/tiny", &url, home.path(), &[("HF_HUB_OFFLINE", "1")]).unwrap().download_weights().unwrap();
    assert!(requests.lock().unwrap().is_empty());
    open("acme/tiny", &url, home.path(), &[]).unwrap().download_weights().unwrap();
    assert!(requests.lock().unwrap().iter().all(|request| request.starts_with("HEAD") && request.contains("config")));
    // A hub that has stopped answering does not keep anyone from their cached model.
    assert!(open("acme/tiny", &url, home.path(), &[("HF_TOKEN", "expired")]).unwrap().has_weights().unwrap());
}

#[test]
fn a_damaged_download_is_not_kept() {
    let ((url, _), home) = (serve("abd"), tempfile::tempdir().unwrap());
    let source = open("acme/tiny", &url, home.path(), &[]).unwrap();
    assert!(failure(source.download_weights()).contains("damaged"));
    assert!(!source.has_weights().unwrap());
}

#[test]
fn each_failure_names_its_remedy() {
    let ((url, _), home) = (serve(WEIGHTS), tempfile::tempdir().unwrap());
    assert!(failure(open("acme/tiny", &url, home.path(), &[("HF_TOKEN", "wrong")])).contains("HF_TOKEN"));
    assert!(failure(open("acme/tiny", &url, home.path(), &[("HF_HUB_OFFLINE", "true")])).contains("HF_HUB_OFFLINE"));
    assert!(failure(open("acme/other", &url, home.path(), &[])).contains("spelling"));
    assert!(failure(open("../no/such/folder", &url, home.path(), &[])).contains("neither a folder"));
}

#[test]
fn sizes_come_from_the_headers_before_any_download() {
    const SHARD: &str = concat!(">\0\0\0\0\0\0\0", r#"{"w":{"dtype":"BF16","shape":[9,100],"data_offsets":[0,1800]}}"#);
    assert_eq!(SHARD.len(), 8 + usize::from(b'>'));
    let ((url, _), home) = (serve(SHARD), tempfile::tempdir().unwrap());
    let source = open("acme/tiny", &url, home.path(), &[]).unwrap();
    let schema = |shape: &[usize]| Schema {
        tensors: vec![TensorSpec { name: "w".into(), shape: shape.into(), role: Role::Plain }],
        ..Schema::default()
    };
    let checkpoint = source.checkpoint(&schema(&[9, 100])).unwrap().unwrap();
    assert_eq!(checkpoint.storage()["w"], Storage { format: "bf16", bytes: 1800, has_four_bits: false });
    assert!(failure(source.checkpoint(&schema(&[9, 99]))).contains("w has the shape"));
    assert!(!source.has_weights().unwrap());
}
