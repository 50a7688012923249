//! A column that says which split each record is in.

use serde_json::json;
use vlft_data::Split;

use crate::harness::{DataFolder, lines};

#[test]
fn only_the_splits_own_rows_are_read() {
    let data = DataFolder::new();
    for (column, parts, held_out) in [
        ("split", ["train", "test", "validation"], "2.png"),
        ("Split", ["", "Test ", "testB"], "1.png 2.png"),
        ("Train/Test", ["train", "test", "test"], "1.png 2.png"),
        ("dataset", ["train", "test", "val"], "2.png"),
        ("is_test", ["FALSE", "1", "True"], "1.png 2.png"),
        ("Is train", ["yes", "no", "0"], "1.png 2.png"),
        ("subset", ["TRAINING", "val", "test"], "1.png"),
    ] {
        let rows = (0..).zip(parts).map(|(number, part)| format!("{number}.png,Yes,{part}\n"));
        let path = data.write("a.csv", format!("image,text,{column}\n{}", String::from_iter(rows)));
        assert_eq!(data.read(&path, Split::Train).digest(), data.twin(&[("0.png", "Yes")]));
        let held_out = Vec::from_iter(held_out.split(' ').map(|image| (image, "Yes")));
        assert_eq!(data.read(&path, Split::Validation).digest(), data.twin(&held_out));
    }
}

#[test]
fn a_test_row_far_down_is_left_out_even_if_it_has_no_answer() {
    let data = DataFolder::new();
    let mut records = vec![json!({"image": "0.png", "text": "Yes"}); 300];
    records.push(json!({"image": "gone.png", "split": "test"}));
    assert_eq!(data.read(&data.write("a.jsonl", lines(records)), Split::Train).len(), 300);
}

#[test]
fn a_split_that_is_unclear_or_lacking_is_refused() {
    let data = DataFolder::new();
    data.refuses("a.csv", "image,text,split\n0.png,a,train\n1.png,b,tset\n", &["a.csv:3: ", "\"tset\""]);
    data.refuses("a.csv", "image,text,split\n0.png,a,test\n", &["none of its records is for training"]);
    let all_training = data.write("a.csv", "image,text,split\n0.png,a,train\n");
    assert_eq!(data.read(&all_training, Split::Validation).len(), 1);
    let field = data.write("a.csv", "image,total,split\n0.png,8,50/50\n");
    assert!(data.first_shown(&field).ends_with(r#"⟦{"total": "8", "split": "50/50"}⟧"#));
}
