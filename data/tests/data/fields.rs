//! A column for each field, and Label Studio's exports.

use serde_json::{Value, json};
use vlft_data::Split;

use crate::harness::{DataFolder, chat, lines};

const FIRST: &str = r#"{"shop": "Café \"A\"", "total": "12.40"}"#;
const SECOND: &str = r#"{"shop": "", "total": "007"}"#;

#[test]
fn a_sheets_other_columns_are_the_answers_fields() {
    let data = DataFolder::new();
    let twin = data.twin(&[("0.png", FIRST), ("1.png", SECOND)]);
    for sheet in [
        "file_name,shop,total\n0.png,@,12.40\n1.png,,007\n",
        "shop;total;Image\n@;12.40;0.png\n;007;1.png\n",
        ",Scan,shop,total\n0,0.png,@,12.40\n1,1.png,,007\n",
        "Images\nPath:,C:\\scans,\n\nBeleg,shop,total\n0.png,@,12.40\n1.png,,007\n",
        "image,prompt,shop,total,split\n0.png,Read.,@,12.40,train\n1.png,,,007,\n2.png,,a,b,test\n",
    ] {
        assert_eq!(data.digest("a.csv", sheet.replace('@', "\"Café \"\"A\"\"\"")), twin, "{sheet}");
    }
    let description = data.read(&data.path("a.csv"), Split::Train).description;
    assert_eq!(
        (&*description.layout, description.fields.join(" ")),
        ("CSV, with a column for each field", "shop total".into())
    );
    assert!(
        data.shown(r#"{"image": "0.png", "total": 1.50, "paid": null}"#)
            .ends_with(r#"⟦{"total": 1.50, "paid": null}⟧"#)
    );
    for (sheet, answer) in [
        ("image,total\n0.png,1.50", r#"{"total": "1.50"}"#),
        ("image\tlabel\n0.png\t{\"total\":1}", r#"{"total":1}"#),
        ("image\tshop\titems\n0.png\t[A] B\t[{\"n\":1}]", r#"{"shop": "[A] B", "items": [{"n": 1}]}"#),
    ] {
        assert!(data.first_shown(&data.write("a.csv", sheet)).ends_with(&format!("⟦{answer}⟧")), "{sheet}");
    }
    let pages = data.write("a.csv", "page 1,page 2,total\n0.png,1.png,2\n0.png,,3");
    assert_eq!(data.first_shown(&pages), "user\n▣▣Read.\nassistant\n⟦{\"total\": \"2\"}⟧");
}

#[test]
fn a_list_in_the_config_chooses_the_fields_and_their_order() {
    let mut data = DataFolder::new();
    data.options.field_columns = vec!["shop".into(), "total".into()];
    let sheet = "Total,text,Shop,image\n12.40,a,\"Café \"\"A\"\"\",0.png\n";
    assert_eq!(data.digest("a.csv", sheet), data.twin(&[("0.png", FIRST)]));
    data.refuses("a.csv", "image,shop,totl\n0.png,a,b\n", &["lists \"total\"", "totl"]);
}

#[test]
fn fields_that_could_be_misread_are_refused() {
    let data = DataFolder::new();
    for (sheet, cause) in [
        ("image,shop,total\n0.png,,\n", "every field is empty"),
        ("image,shop,total\n,a,b\n", "no image"),
        ("image,shop,total\n0.png,a,#DIV/0!\n", "\"total\" shows the error #DIV/0!"),
        ("image,text\n0.png,#N/A\n", "\"text\" shows the error #N/A"),
        ("image,total,total\n0.png,a,b\n", "\"total\" stands twice"),
        ("front,back,total\n0.png,1.png,b\n", "both name images"),
        ("image,shop,items\n0.png,a,[{'n': 1}]\n", "json.dumps"),
        ("image,System,total\n0.png,Linux,b\n", "\"system\" may be a field or the system message"),
        ("image,problem,solution\n0.png,Who?,b\n", "may be a question and its answer"),
        ("0.png,a,b\n1.png,c,d\n", "no row names the columns"),
    ] {
        data.refuses("a.csv", sheet, &[cause]);
    }
    let misspelt = [json!({"image": "0.png", "id": 1, "txet": "a"}), json!({"image": "1.png", "id": 2, "text": "b"})];
    data.refuses("a.jsonl", lines(misspelt), &["a.jsonl:1: the record has no answer column"]);
}

fn text(name: &str, text: &str) -> Value {
    json!({"id": name, "from_name": name, "to_name": "image", "type": "textarea", "value": {"text": [text]}})
}

fn task(image: &str, annotations: Value) -> String {
    json!([{"id": 1, "data": {"ocr": image}, "annotations": annotations, "predictions": [], "file_upload": "a.png"}])
        .to_string()
}

#[test]
fn label_studios_exports_give_a_field_for_each_result() {
    let mut data = DataFolder::new();
    data.copy("0.png", "scans/a b.png");
    let twin = data.twin(&[("0.png", FIRST)]);
    let result = json!([text("shop", "Café \"A\""), text("total", "12.40")]);
    let other = json!([text("shop", "B")]);
    let region = |id: &str, label: &str, text: &str| {
        [("rectangle", json!({"x": 1})), ("labels", json!({"labels": [label]})), ("textarea", json!({"text": [text]}))]
            .map(|(kind, value)| json!({"id": id, "from_name": kind, "type": kind, "value": value}))
    };
    let regions = [region("a", "shop", "Café \"A\""), region("b", "total", "12.40")].concat();
    let choice = json!({"from_name": "shop", "type": "choices", "value": {"choices": ["Café \"A\""]}});
    for (image, annotations) in [
        ("/data/local-files/?d=home/me/scans/a%20b.png", json!([{"result": result}])),
        ("/data/upload/3/8f3a2b1c-0.png", json!([{"result": other, "was_cancelled": true}, {"result": result}])),
        ("0.png", json!([{"result": other}, {"result": result, "ground_truth": true}])),
        ("0.png", json!([{"result": result}, {"result": [result[1], result[0]]}])),
        ("0.png", json!([{"result": regions}])),
        ("0.png", json!([{"result": [choice, result[1]]}])),
    ] {
        assert_eq!(data.digest("a.json", task(image, annotations.clone())), twin, "{image} {annotations}");
    }
    let flat = json!([{"ocr": "0.png", "id": 1, "shop": "Café \"A\"", "total": "12.40", "annotator": 1,
        "annotation_id": 1, "created_at": "2024", "updated_at": "2024", "lead_time": 1.5}]);
    assert_eq!(data.digest("a.json", flat.to_string()), twin);
    let sheet = "annotation_id,annotator,created_at,id,image,lead_time,shop,total,updated_at\n\
                 1,1,2024,1,/data/upload/1/0.png,1.5,\"Café \"\"A\"\"\",12.40,2024\n";
    assert_eq!(data.digest("a.csv", sheet), twin);

    for (annotations, cause) in [
        (json!([]), "no annotation"),
        (json!([{"result": result}, {"result": other}]), "annotations differ"),
        (json!([{"result": [regions[0], regions[1]]}]), "\"rectangle\" has no text"),
    ] {
        data.refuses("a.json", task("0.png", annotations), &["a.json:1: ", cause]);
    }
    data.options.answer_column = Some("total".into());
    assert_eq!(data.digest("a.json", task("0.png", json!([{"result": result}]))), data.twin(&[("0.png", "12.40")]));
}

#[test]
fn an_annotators_columns_do_not_turn_an_answer_into_a_field() {
    let data = DataFolder::new();
    for mut record in [
        json!({"caption": "Alder"}),
        json!({"question": "Read.", "answer": "Alder", "batch": "7"}),
        json!({"messages": chat("Read.", "Alder")}),
        json!({"question": "Read.", "answer": "Alder", "history": "[none]"}),
    ] {
        record["image"] = "0.png".into();
        record["annotator"] = 1.into();
        record["annotation_id"] = 1.into();
        assert_eq!(data.shown(&record), "user\n▣Read.\nassistant\n⟦Alder⟧", "{record}");
    }
}

#[test]
fn a_field_that_names_a_file_is_not_dropped() {
    let data = DataFolder::new();
    data.refuses("a.csv", "image,item,total\n0.png,logo.png,5\n", &["\"item\" may be a field", "data.answer_column"]);
    let digest = data.digest("b.csv", "image,source_pdf,total\n0.png,march.pdf,5\n");
    assert_eq!(digest, data.twin(&[("0.png", r#"{"total": "5"}"#)]));
}

#[test]
fn a_formula_that_is_only_text_gives_that_text() {
    let data = DataFolder::new();
    let digest = data.digest("a.csv", "image,a,b,c\n0.png,=\"007\",\"=\"\"08\"\"\",=1+1\n");
    assert_eq!(digest, data.twin(&[("0.png", r#"{"a": "007", "b": "08", "c": "=1+1"}"#)]));
}
