//! Chat templates: what they can use, and the limits on them, since a downloaded template is untrusted code.

use std::collections::BTreeMap;
use std::fs;

use serde_json::json;
use vlft_data::{Dataset, Split};
use vlft_weights::files;

use crate::harness::{DataFolder, MODEL, assert_mentions, chat, processor, shared};

fn with_model() -> DataFolder {
    let data = DataFolder::new();
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json"] {
        data.write(&format!("model/{name}"), fs::read(shared(MODEL).join(name)).unwrap());
    }
    data
}

#[test]
fn a_template_gets_what_transformers_gives_it() {
    let data = with_model();
    let expected: BTreeMap<String, String> = files::read_json(&shared("goldens/expressions.json")).unwrap();
    for (expression, text) in expected {
        let question = format!("{{% with messages = messages[:1] %}}{{{{ {expression} }}}}{{% endwith %}}");
        data.write("model/chat_template.jinja", question + "{{ '<|im_end|>' if not add_generation_prompt else '' }}");
        let model = processor(&data.path("model")).unwrap();
        let asked = crate::harness::question_for(&model, "a", &[]).unwrap();
        assert_eq!(model.describe(&model.sequences(&asked.examples[0]).unwrap()[0]).unwrap()[0].0, text);
    }
}

#[test]
fn a_template_is_bounded_and_reads_no_file() {
    let data = with_model();
    let path = data.write("a.jsonl", format!("{}\n", json!({"messages": chat("a", "b")})).repeat(1000));
    let outside = data.write("outside.txt", "private");
    for (template, cause) in [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "more work than its limit"),
        ("{% set n = namespace(s='a') %}{% for a in range(64) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "more work"),
        ("{{ 'a' * 2000000 }}", "writes more than its limit"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion limit"),
        ("{% include 'chat template' %}", "recursion limit"),
        ("{% include '../outside.txt' %}", "may not read other files"),
        (&format!("{{% extends {outside:?} %}}"), "may not read other files"),
        ("{% import '../outside.txt' as outside %}", "may not read other files"),
        (&format!("{{{{ 1{} }}}}", "+1".repeat(20_000)), "nested too deeply"),
        (
            "{% set n = namespace(s=[]) %}{% for a in range(20000 * (messages|length - 1)) %}{% set n.s = [n.s] %}\
             {% endfor %}{{ n.s|tojson|length }}",
            "nested too deeply",
        ),
        (&" ".repeat(2 << 20), "over the limit of 1 MiB"),
    ] {
        data.write("model/chat_template.jinja", template);
        let read =
            processor(&data.path("model")).and_then(|model| Dataset::read(&path, Split::Train, &data.options, &model));
        assert_mentions(&format!("{:#}", read.err().unwrap()), &["chat_template.jinja", cause]);
    }
}

#[test]
fn the_longest_conversation_is_within_the_templates_limits() {
    let mut turns = vec![json!({"role": "user", "content": "word ".repeat(20)}); 999];
    turns.push(json!({"role": "assistant", "content": "b"}));
    assert!(DataFolder::new().shown(json!({"messages": turns})).ends_with("⟦b⟧"));
}
