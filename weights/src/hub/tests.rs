//! Downloads from a small hub on the loopback interface.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::Settings;
use crate::{Role, Schema, Source, Storage, TensorSpec};

const WEIGHTS: &str = "abc";
/// FIPS 180-2's digest of "abc".
const WEIGHTS_SHA256: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
/// `git hash-object` of "{}".
const CONFIG_SHA1: &str = "9e26dfeeb6e641a33dae4961196235bdb965b21b";
const COMMIT: &str = "c0ffeec0ffeec0ffeec0ffeec0ffeec0ffeec0ff";

/// A status with any headers, and a body.
type Reply = (String, &'static str);
type Requests = Arc<Mutex<Vec<String>>>;

/// Returns its URL and its requests.
fn serve(answer: impl Fn(&str) -> Reply + Send + 'static) -> (String, Requests) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let requests = Requests::default();
    let log = requests.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let request = lines.collect::<Vec<_>>().join("\n");
            log.lock().unwrap().push(request.clone());
            let (head, body) = answer(&request);
            let body = if request.starts_with("GET") { body } else { "" };
            write!(stream, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n{body}").unwrap();
        }
    });
    (url, requests)
}

/// `acme/tiny`, with one byte of `weights` for each request but that for a header.
fn model(request: &str, weights: &'static str) -> Reply {
    let found = |status, etag, size| {
        format!("{status}\r\nx-repo-commit: {COMMIT}\r\netag: \"{etag}\"\r\ncontent-length: {size}")
    };
    let from = request.split_once("range: bytes=").map_or(0, |(_, range)| range[..1].parse().unwrap());
    if request.contains("/acme/tiny/resolve/") && request.contains("/config.json") {
        ("307 Temporary Redirect\r\nlocation: /api/resolve-cache/config.json".to_owned(), "")
    } else if request.contains("/api/resolve-cache/config.json") {
        (found("200 OK", CONFIG_SHA1, 2), "{}")
    } else if request.contains("/model.safetensors ") {
        let status = if from == 0 { "200 OK" } else { "206 Partial Content" };
        let body = if request.contains("range: bytes=0-") { weights } else { &weights[from..=from] };
        (found(status, WEIGHTS_SHA256, weights.len() - from), body)
    } else {
        ("404 Not Found\r\nx-error-code: EntryNotFound".to_owned(), "")
    }
}

/// For the token "secret".
fn serve_private(weights: &'static str) -> (String, Requests) {
    serve(move |request| match request.contains("authorization: Bearer secret") {
        true => model(request, weights),
        false => ("401 Unauthorized".to_owned(), ""),
    })
}

fn settings(given: &[(&str, &str)]) -> anyhow::Result<Settings> {
    Settings::from_variables(|name| given.iter().find(|(key, _)| *key == name).map(|(_, value)| (*value).to_owned()))
}

/// `id` may end in `@revision`.
fn open(id: &str, endpoint: &str, home: &Path, more: &[(&str, &str)]) -> anyhow::Result<Source> {
    let given =
        [more, &[("HF_ENDPOINT", endpoint), ("HF_HOME", home.to_str().unwrap()), ("HF_TOKEN", "secret")]].concat();
    let (id, revision) = id.split_once('@').map_or((id, None), |(id, revision)| (id, Some(revision)));
    Source::open_with(id, revision, || settings(&given))
}

fn failure<T>(result: anyhow::Result<T>) -> String {
    format!("{:#}", result.err().expect("it should fail"))
}

const OFFLINE: &[(&str, &str)] = &[("HF_HUB_OFFLINE", "1")];

#[test]
fn a_broken_download_goes_on_and_lands_in_the_usual_cache() {
    let (url, requests) = serve_private(WEIGHTS);
    let home = tempfile::tempdir().unwrap();
    let source = open("acme/tiny", &url, home.path(), &[]).unwrap();
    assert!(!source.has_weights().unwrap());
    source.download_weights().unwrap();
    let repository = home.path().join("hub/models--acme--tiny");
    assert_eq!(source.folder(), repository.join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(source.folder().join("model.safetensors")).unwrap(), WEIGHTS);
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    assert!(repository.join("blobs").join(WEIGHTS_SHA256).is_file());

    requests.lock().unwrap().clear();
    open("acme/tiny", &url, home.path(), OFFLINE).unwrap().download_weights().unwrap();
    assert!(requests.lock().unwrap().is_empty());
    open("acme/tiny", &url, home.path(), &[]).unwrap().download_weights().unwrap();
    assert!(requests.lock().unwrap().iter().all(|request| request.starts_with("HEAD") && request.contains("config")));
    // A hub that has stopped answering does not keep anyone from their cached model.
    assert!(open("acme/tiny", &url, home.path(), &[("HF_TOKEN", "expired")]).unwrap().has_weights().unwrap());
}

#[test]
fn a_damaged_download_is_not_kept_however_small() {
    let (url, _) = serve_private("abd");
    let home = tempfile::tempdir().unwrap();
    let source = open("acme/tiny", &url, home.path(), &[]).unwrap();
    assert!(failure(source.download_weights()).contains("damaged"));
    assert!(!source.has_weights().unwrap());

    let (url, _) = serve(|request| (model(request, WEIGHTS).0, "[]"));
    let home = tempfile::tempdir().unwrap();
    assert!(failure(open("acme/tiny", &url, home.path(), &[])).contains("damaged"));
    assert_eq!(fs::read_dir(home.path().join("hub/models--acme--tiny/blobs")).unwrap().count(), 0);
}

#[test]
fn redirects_are_followed_to_another_port_and_the_token_is_not() {
    let (mirror, mirrored) = serve(|request| model(request, WEIGHTS));
    let (url, requests) = serve(move |request| {
        (format!("302 Found\r\nlocation: {mirror}{}\r\ncontent-length: 0", request.split(' ').nth(1).unwrap()), "")
    });
    let home = tempfile::tempdir().unwrap();
    open("acme/tiny", &url, home.path(), &[]).unwrap().download_weights().unwrap();
    assert!(requests.lock().unwrap().iter().all(|request| request.contains("secret")));
    assert!(mirrored.lock().unwrap().iter().all(|request| !request.contains("secret")));
}

#[test]
fn a_busy_hub_is_waited_for_as_long_as_it_asks() {
    let count = AtomicUsize::new(0);
    let (url, _) = serve(move |request| match count.fetch_add(1, Ordering::Relaxed) {
        0 => ("429 Too Many Requests\r\nretry-after: 1".to_owned(), ""),
        1 => ("503 Service Unavailable\r\nretry-after: Wed, 21 Oct 2015 07:28:00 GMT".to_owned(), ""),
        number if number % 2 == 0 => ("500 Internal Server Error".to_owned(), ""),
        _ => model(request, WEIGHTS),
    });
    let home = tempfile::tempdir().unwrap();
    let started = Instant::now();
    open("acme/tiny", &url, home.path(), &[]).unwrap().download_weights().unwrap();
    assert!(started.elapsed().as_secs() >= 1);

    for reply in ["500 Internal Server Error", "429 Too Many Requests\r\nretry-after: 86400"] {
        let (url, _) = serve(move |_| (reply.to_owned(), ""));
        assert!(failure(open("acme/other", &url, home.path(), &[])).contains("try again later"));
    }
}

#[test]
fn a_revision_is_asked_for_and_found_again_offline() {
    let (url, requests) = serve_private(WEIGHTS);
    let home = tempfile::tempdir().unwrap();
    let source = open("acme/tiny@refs/pr/1", &url, home.path(), &[]).unwrap();
    assert_eq!(source.commit(), Some(COMMIT));
    assert!(requests.lock().unwrap()[0].contains("/resolve/refs%2Fpr%2F1/config.json"));
    for revision in ["refs/pr/1", COMMIT] {
        let cached = open(&format!("acme/tiny@{revision}"), &url, home.path(), OFFLINE).unwrap();
        assert_eq!((cached.folder(), cached.commit()), (source.folder(), Some(COMMIT)));
    }
    assert!(failure(open("acme/tiny", &url, home.path(), OFFLINE)).contains("HF_HUB_OFFLINE"));
    assert!(failure(open("acme/tiny@../../x", &url, home.path(), &[])).contains("model.revision"));
    let folder = format!("{}@v2", source.folder().display());
    assert!(failure(open(&folder, &url, home.path(), &[])).contains("model.revision"));
}

#[test]
fn a_new_commit_takes_the_branch_only_once_its_weights_are_here() {
    let (old, _) = serve_private(WEIGHTS);
    let home = tempfile::tempdir().unwrap();
    open("acme/tiny", &old, home.path(), &[]).unwrap().download_weights().unwrap();
    let (new, _) = serve(|request| {
        let (head, body) = model(request, WEIGHTS);
        (head.replace("c0ffee", "decade"), body)
    });
    let offline = || open("acme/tiny", &new, home.path(), OFFLINE).unwrap();
    let source = open("acme/tiny", &new, home.path(), &[]).unwrap();
    assert!(offline().commit() == Some(COMMIT) && offline().has_weights().unwrap());
    source.download_weights().unwrap();
    assert!(offline().commit() == source.commit() && source.commit() != Some(COMMIT));
}

#[test]
fn a_quantizers_side_file_comes_with_the_model() {
    let (url, _) = serve(|request| model(&request.replace("quantize_config.json", "config.json"), WEIGHTS));
    let home = tempfile::tempdir().unwrap();
    assert!(open("acme/tiny", &url, home.path(), &[]).unwrap().folder().join("quantize_config.json").exists());
}

#[test]
fn older_variables_count_after_the_newer_ones() {
    let old = [("HUGGINGFACE_HUB_CACHE", "/old"), ("HUGGING_FACE_HUB_TOKEN", "old"), ("TRANSFORMERS_OFFLINE", "1")];
    let new = [("HF_HUB_CACHE", "/new"), ("HF_TOKEN", "new"), ("HF_HUB_OFFLINE", "0")];
    let read = |given: &[(&str, &str)]| {
        settings(given).map(|settings| (settings.cache, settings.token, settings.offline)).unwrap()
    };
    assert_eq!(read(&old), ("/old".into(), Some("old".into()), true));
    assert_eq!(read(&[old, new].concat()), ("/new".into(), Some("new".into()), false));
    assert_eq!(read(&[new[1], ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).1, None);
}

#[test]
fn each_failure_names_its_remedy() {
    let (url, _) = serve_private(WEIGHTS);
    let home = tempfile::tempdir().unwrap();
    assert!(failure(open("acme/tiny", &url, home.path(), &[("HF_TOKEN", "wrong")])).contains("HF_TOKEN"));
    assert!(failure(open("acme/tiny", &url, home.path(), &[("HF_HUB_OFFLINE", "true")])).contains("HF_HUB_OFFLINE"));
    assert!(failure(open("acme/other", &url, home.path(), &[])).contains("spelling"));
    assert!(failure(open("../no/such/folder", &url, home.path(), &[])).contains("neither a folder"));
}

#[test]
fn sizes_come_from_the_headers_before_any_download() {
    const SHARD: &str = concat!(">\0\0\0\0\0\0\0", r#"{"w":{"dtype":"BF16","shape":[9,100],"data_offsets":[0,1800]}}"#);
    assert_eq!(SHARD.len(), 8 + usize::from(b'>'));
    let (url, _) = serve_private(SHARD);
    let home = tempfile::tempdir().unwrap();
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
