//! A model's chat template is a program from a stranger.

use std::fs;

use serde_json::json;
use vlft_data::{Dataset, Split};

use crate::harness::{Desk, MODEL, assert_mentions, chat, processor, shared};

#[test]
fn a_template_is_bounded_and_reads_no_file() {
    let desk = Desk::new();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        desk.write(&format!("model/{name}"), fs::read(shared(MODEL).join(name)).unwrap());
    }
    let data = desk.write("a.jsonl", format!("{}\n", json!({"messages": chat("a", "b")})).repeat(1000));
    let outside = desk.write("outside.txt", "private");
    for (template, cause) in [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more work than its limit"),
        ("{% set n = namespace(s='a') %}{% for a in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "more work"),
        ("{{ 'a' * 2000000 }}", "writes more than its limit"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion limit"),
        ("{% include 'chat template' %}", "recursion limit"),
        ("{% include '../outside.txt' %}", "may not read other files"),
        (&format!("{{% extends {outside:?} %}}"), "may not read other files"),
        ("{% import '../outside.txt' as outside %}", "may not read other files"),
        (&" ".repeat(2 << 20), "over the limit of 1 MiB"),
    ] {
        desk.write("model/chat_template.jinja", template);
        let read =
            processor(&desk.path("model")).and_then(|model| Dataset::read(&data, Split::Train, &desk.options, &model));
        assert_mentions(&format!("{:#}", read.err().unwrap()), &["chat_template.jinja", cause]);
    }
}

#[test]
fn the_longest_conversation_is_within_the_templates_limits() {
    let mut turns = vec![json!({"role": "user", "content": "word ".repeat(20)}); 999];
    turns.push(json!({"role": "assistant", "content": "b"}));
    assert!(Desk::new().shown(json!({"messages": turns})).ends_with("⟦b⟧"));
}
