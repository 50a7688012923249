//! `serve`, through a socket. scripts/serving/with_openai.py does the same with OpenAI's own client.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{Job, assert_mentions, golden};

const CHAT: &str = "POST /v1/chat/completions";

struct Server {
    child: Child,
    address: String,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl Server {
    fn start(job: &Job, options: &str) -> Self {
        let mut command = job.command(&format!("serve --port 0 {options}"));
        let mut child = command.env_remove("VLFT_API_KEY").stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        Self { child, address: line.split_once("http://").unwrap().1.trim().replace("/v1", "") }
    }

    /// In HTTP/1.0, a response ends with its connection.
    fn send(&self, route: &str, headers: &str, body: &str) -> BufReader<TcpStream> {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        write!(stream, "{route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        BufReader::new(stream)
    }

    fn ask(&self, route: &str, headers: &str, body: &str) -> (u16, String) {
        let mut response = String::new();
        self.send(route, headers, body).read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.to_owned())
    }

    fn choice(&self, body: &Value) -> Value {
        let (status, text) = self.ask(CHAT, "", &body.to_string());
        assert_eq!(status, 200, "{text}");
        serde_json::from_str::<Value>(&text).unwrap()["choices"][0].take()
    }

    fn content(&self, body: &Value) -> Value {
        self.choice(body)["message"]["content"].take()
    }
}

fn image(number: usize) -> Value {
    let bytes = fs::read(golden(&format!("data/{number}.png"))).unwrap();
    json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", BASE64_STANDARD.encode(bytes))}})
}

fn chat(content: Value, mut others: Value) -> Value {
    others["messages"] = json!([{"role": "user", "content": content}]);
    others
}

#[test]
fn sixteen_clients_get_the_answers_of_predict_from_both_models() {
    for case in ["qwen3.5-moe", "smolvlm", "gemma4-moe", "glm5-next"] {
        let job = Job::with_adapter(case).set(&["generate.batch_size=5"]);
        let expected = ["--adapter init", "--base"].map(|source| {
            job.succeeds(&format!("predict data --out a.jsonl {source}"));
            job.lines("a.jsonl")
        });
        assert_ne!(expected[0], expected[1]);
        let server = Server::start(&job, "--adapter init");
        std::thread::scope(|scope| {
            for client in 0..16 {
                let (server, expected) = (&server, &expected[client / 8][client % 4]);
                // The text comes first, as in OpenAI's examples, or not at all.
                let text = (client % 8 < 4).then(|| json!({"type": "text", "text": "Read the invoice."}));
                let body = chat(
                    text.into_iter().chain([image(client % 4)]).collect(),
                    json!({"model": (["adapter", "base"][client / 8])}),
                );
                scope.spawn(move || assert_eq!(server.content(&body), expected["text"], "{case}, client {client}"));
            }
        });
    }
}

#[test]
fn a_stream_has_the_same_text_and_the_log_probabilities_of_transformers() {
    let case = "all-experts-qwen3-vl";
    let server = Server::start(&Job::with_adapter(case), "--adapter init");
    let mut body = chat(json!([image(0)]), json!({"logprobs": true, "top_logprobs": 3}));
    let whole = server.choice(&body);
    let theirs: Vec<f64> = vlft_weights::files::read_json(&golden("cases").join(case).join("logprobs.json")).unwrap();
    let ours = whole["logprobs"]["content"].as_array().unwrap();
    assert_eq!(ours.len(), theirs.len());
    for (ours, theirs) in ours.iter().zip(theirs) {
        assert!((ours["logprob"].as_f64().unwrap() - theirs).abs() < 1e-4);
        assert!(
            ours["top_logprobs"][0]["bytes"] == ours["bytes"]
                && ours["top_logprobs"][2]["logprob"].as_f64() < Some(theirs)
        );
    }

    body["stream"] = json!(true);
    body["stream_options"] = json!({"include_usage": true});
    let (_, text) = server.ask(CHAT, "", &body.to_string());
    let data = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("data: ")));
    let [chunks @ .., usage, "[DONE]"] = &data[..] else { panic!("{text}") };
    let choices =
        Vec::from_iter(chunks.iter().map(|chunk| serde_json::from_str::<Value>(chunk).unwrap()["choices"][0].take()));
    assert_eq!(
        String::from_iter(choices.iter().flat_map(|choice| choice["delta"]["content"].as_str())),
        whole["message"]["content"]
    );
    assert_eq!(choices.last().unwrap()["finish_reason"], "length");
    assert_mentions(usage, &["\"completion_tokens\":24"]);

    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}});
    assert_eq!(server.content(&chat(json!("?"), json!({"response_format": format}))), "\"yes\"");
    let elements =
        json!([{"type": "const_string", "value": " "}, {"type": "json_schema", "json_schema": {"enum": ["no"]}}]);
    let spaced = json!({"type": "structural_tag", "format": {"type": "sequence", "elements": elements}});
    assert_eq!(server.content(&chat(json!("?"), json!({"response_format": spaced}))), "\"no\"");
    assert_eq!(server.content(&chat(json!("?"), json!({"response_format": format, "stop": "s"}))), "\"ye");
}

#[test]
fn a_full_queue_is_refused_and_a_client_that_hangs_up_frees_its_place() {
    let job = Job::with_adapter("qwen3-vl").set(&["generate.batch_size=1", "generate.max_new_tokens=100000"]);
    let server = Server::start(&job, "--base --max-queue 0");
    let endless =
        json!({"type": "json_schema", "json_schema": {"schema": {"type": "string", "pattern": "^a{99999}$"}}});
    let short = chat(json!("?"), json!({"max_tokens": 1})).to_string();
    let becomes = |status| {
        (0..2000).inspect(|_| sleep(Duration::from_millis(5))).any(|_| server.ask(CHAT, "", &short).0 == status)
    };
    for stream in [true, false] {
        let client =
            server.send(CHAT, "", &chat(json!("?"), json!({"stream": stream, "response_format": endless})).to_string());
        // Until the server has read that request, another could take its place.
        sleep(Duration::from_millis(500));
        assert!(becomes(429));
        drop(client);
        assert!(becomes(200));
    }
}

#[test]
fn a_bad_request_gets_its_cause_and_the_server_lives() {
    let job = Job::with_adapter("qwen3-vl");
    let server = Server::start(&job, "--base --max-body-mib 1");
    let url = |url: &str| chat(json!([{"type": "image_url", "image_url": {"url": url}}]), json!({})).to_string();
    let with = |others| chat(json!("?"), others).to_string();
    for (body, status, phrase) in [
        (String::new(), 400, "not JSON"),
        ("[".repeat(9999), 400, "not JSON"),
        ("{}".into(), 400, "messages"),
        (r#"{"messages": []}"#.into(), 400, "the user's"),
        (r#"{"messages": [{"role": "tool", "content": "a"}]}"#.into(), 400, "role"),
        (chat(json!(" "), json!({})).to_string(), 400, "empty"),
        (chat(json!("a ".repeat(9000)), json!({})).to_string(), 400, "max_length"),
        (chat(json!("a".repeat(2 << 20)), json!({})).to_string(), 413, "1 MiB"),
        (url(job.path("data/0.png").to_str().unwrap()), 400, "reads no file"),
        (url(&format!("file://{}", job.path("data/0.png").display())), 400, "reads no file"),
        (url(&format!("http://{}/health", server.address)), 400, "fetches no URL"),
        (url("data:image/png;base64,AAAA"), 400, "image 1"),
        (with(json!({"model": "adapter"})), 404, "base"),
        (with(json!({"max_tokens": 0})), 400, "max_tokens"),
        (with(json!({"max_tokens": -1})), 400, "max_tokens"),
        (with(json!({"temperature": -1})), 400, "temperature"),
        (with(json!({"n": 2})), 400, "does not support"),
        (with(json!({"top_logprobs": 2})), 400, "logprobs"),
        (
            with(json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}})),
            400,
            "schema",
        ),
    ] {
        let (found, text) = server.ask(CHAT, "", &body);
        assert_eq!(found, status, "{text}");
        assert_mentions(serde_json::from_str::<Value>(&text).unwrap()["error"]["message"].as_str().unwrap(), &[phrase]);
    }
    let chain = |links: usize| {
        let link = |at: usize| {
            (
                format!("d{at}"),
                if at < links { json!({"$ref": format!("#/$defs/d{}", at + 1)}) } else { json!({"type": "null"}) },
            )
        };
        let schema = json!({"$ref": "#/$defs/d0", "$defs": serde_json::Map::from_iter((0..=links).map(link))});
        server
            .ask(
                CHAT,
                "",
                &with(json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})),
            )
            .0
    };
    assert!(chain(4990) < 500 && chain(6000) == 400);
    // A link or a marker in a text is only text.
    assert!(
        server
            .content(&chat(
                json!("![](data/0.png) <image> <|image_pad|>"),
                json!({"max_tokens": u64::MAX, "stop": ["a", "e", " "]})
            ))
            .is_string()
    );
    assert_eq!(
        [
            server.ask("GET /health", "", "").0,
            server.ask("GET /v1/chat/completions", "", "").0,
            server.ask("GET /", "", "").0
        ],
        [200, 405, 404]
    );
}

#[test]
fn only_this_machine_is_served_without_a_key() {
    let job = Job::with_adapter("qwen3-vl");
    job.fails("serve --base --host 0.0.0.0", &["needs an API key"]);
    let open = Server::start(&job, "--base");
    let status = |server: &Server, headers| server.ask("GET /v1/models", headers, "").0;
    let headers = [
        "Host: localhost:1\r\n",
        "Host: [::1]\r\n",
        "Host: a.example\r\n",
        "Origin: https://a.example\r\n",
        "Origin: null\r\n",
    ];
    assert_eq!(headers.map(|headers| status(&open, headers)), [200, 200, 403, 403, 403]);
    job.fails(&format!("serve --base --port {}", open.address.rsplit(':').next().unwrap()), &["--port"]);

    let locked = Server::start(&job, "--adapter init --api-key k");
    assert_eq!(
        ["", "Authorization: Bearer K\r\n", "Authorization: Bearer k\r\n"].map(|headers| status(&locked, headers)),
        [401, 401, 200]
    );
    assert_eq!([locked.ask(CHAT, "", "{}").0, locked.ask("GET /health", "", "").0], [401, 200]);
}
