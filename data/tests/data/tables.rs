//! CSV, TSV, Parquet and folders.

use std::fs;

use encoding_rs::{SHIFT_JIS, WINDOWS_1250, WINDOWS_1251, WINDOWS_1252};
use serde_json::json;
use vlft_data::{ImageFile, Split};

use crate::harness::{DataFolder, assert_mentions, chat, shared};

#[test]
fn what_datasets_pyarrow_and_pandas_write_gives_the_twins_examples() {
    let read = |name: &str, split| DataFolder::new().read(&shared("fixtures/tables").join(name), split);
    let twin = read("twin.jsonl", Split::Train);
    let names = "flat.parquet messages.parquet mixed-content.parquet zstd.parquet gzip.parquet brotli.parquet \
                 hub hub/data saved saved/train saved-mixed-content lz4.feather \
                 imagefolder imagefolder/train imagefolder/train/metadata.jsonl \
                 pandas.json pandas.csv utf-16.txt";
    for name in names.split(' ') {
        let dataset = read(name, Split::Train);
        assert_eq!(dataset.digest(), twin.digest(), "{name}");
        assert!(
            dataset.examples[2].images[0].decode().unwrap()
                == ImageFile::pages(&shared("fixtures/tables/2.png")).unwrap()[0].decode().unwrap()
        );
    }
    let held_out = read("hub", Split::Validation);
    assert!(held_out.len() == 1 && held_out.examples[0].place.ends_with("test-00000-of-00001.parquet, row 1"));
    assert_eq!(read("saved", Split::Validation).digest(), held_out.digest());
}

#[test]
fn a_damaged_parquet_file_or_a_bare_folder_is_refused() {
    let data = DataFolder::new();
    let whole = fs::read(shared("fixtures/tables/messages.parquet")).unwrap();
    data.refuses("a.parquet", &whole[..whole.len() - 9], &["a.parquet", "cut short"]);
    for at in (4..400).step_by(36) {
        let mut damaged = whole.clone();
        damaged[at..at + 36].fill(0xee);
        data.refuses("a.parquet", damaged, &["a.parquet"]);
    }
    let arrow = fs::read(shared("fixtures/tables/saved/train/data-00000-of-00002.arrow")).unwrap();
    data.refuses("a.arrow", &arrow[..arrow.len() - 99], &["a.arrow", "cut short"]);
    fs::create_dir(data.path("bare")).unwrap();
    assert_mentions(&data.faults(&data.path("bare")), &["no data file"]);
}

#[test]
fn sheets_as_people_save_them_give_the_twins_examples() {
    let data = DataFolder::new();
    let records =
        [json!({"image_path": "0.png", "text": "a,b;\"c\"\nd"}), json!({"image_path": "1.png", "text": "007.50"})];
    let twin = data.digest("twin.jsonl", format!("{}\n{}", records[0], records[1]));
    for sheet in [
        "image_path,text\n0.png,@\n1.png,007.50",
        "\u{feff}IMAGE PATH;Text\n0.png;@\n1.png;007.50\n",
        "sep=;\nImage;Answer;;\n0.png;@;;\n;;;\n\n1.png;007.50\n;;;\n",
        "Text\tFile name\tRemarks\n@\t0.png\t5\" wide\n007.50\t1.png\n",
        "[Draft] Images, \"March\" 2024\n# exported\n,,\n,Image,Text\n,0.png,@\n,1.png,007.50\n",
        "Images;\n\"image\";\"text\"\n\"0.png\";@\n\"1.png\";\"007.50\"\n",
        "image, text \n0.png, @ \n1.png, 007.50 \n",
        "BMW invoices\nimage,text\n0.png,@\n1.png,007.50\n",
        "image|text\n0.png|@\n1.png|007.50\n",
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            let sheet = sheet.replace('@', "\"a,b;\"\"c\"\"\nd\"").replace('\n', line_end);
            assert_eq!(data.digest("a.csv", &sheet), twin, "{sheet}");
        }
    }
    let messages = chat("<image>Or<image>", " a ");
    let twin = data.digest("twin.jsonl", json!({"messages": messages, "images": ["0.png", "1.png"]}).to_string());
    assert_eq!(data.digest("a.tsv", format!("messages\timages\n{messages}\t['0.png', '1.png']")), twin);
    assert_eq!(data.digest("a.tsv", "prompt\timages\tanswer\n<image>Or<image>\t[\"0.png\", \"1.png\"]\t a "), twin);
}

#[test]
fn a_sheet_that_could_be_misread_is_refused() {
    let data = DataFolder::new();
    for (rows, phrases) in [
        ("0.png,\"a\nb\"\n1.png,12,50\n", &["a.csv:4: the row has 3 cells"][..]),
        ("0.png,\"a\" b\n", &["a.csv:2", "after its closing quote"]),
        ("0.png,a\n1.png,\"b\n2.png,c\n", &["line 3 is never closed"]),
        ("0.png,\"a\n1.png,\"b\"", &["line 2"]),
        ("0.png,\n", &["a.csv:2", "is empty"]),
        (",a\n", &["a.csv:2", "no image"]),
        ("", &["no records"]),
    ] {
        data.refuses("a.csv", format!("image,text\n{rows}"), phrases);
    }
    data.refuses("a.csv", "0.png,a\n", &["no row names the columns", "0.png,a", "data.answer_column"]);
    data.refuses("a.csv", "image,text,text\n0.png,a,b\n", &["twice"]);
}

#[test]
fn an_encoding_is_never_guessed() {
    let cases = [(WINDOWS_1250, "Spółka"), (WINDOWS_1251, "Итого"), (WINDOWS_1252, "Café"), (SHIFT_JIS, "ごうけい")];
    for (encoding, text) in cases {
        let mut data = DataFolder::new();
        let sheet = format!("image,text\n0.png,Shop: {text}\n");
        let twin = data.digest("utf-8.csv", &sheet);
        data.refuses("a.csv", encoding.encode(&sheet).0, &["a.csv:2", "data.encoding", "0.png,Shop: "]);
        data.options.encoding = Some(encoding.name().into());
        assert_eq!(data.digest("a.csv", encoding.encode(&sheet).0), twin);
        assert_eq!(data.digest("marked.csv", format!("\u{feff}{sheet}")), twin);
    }
    DataFolder::new().refuses(
        "mixed.csv",
        b"image,text\n0.png,Caf\xc3\xa9\n0.png,Caf\xe9\n",
        &["mixed.csv:3", "not UTF-8"],
    );
}

#[test]
fn a_small_parquet_or_arrow_file_that_unpacks_to_too_much_is_refused() {
    for name in ["long-list.parquet", "long-cell.parquet", "long-cell.feather"] {
        assert_mentions(
            &DataFolder::new().faults(&shared("fixtures/tables").join(name)),
            &[name, "limit of", "smaller rows"],
        );
    }
}

#[test]
fn a_cell_is_not_taken_for_the_header() {
    for rows in ["0.png;a\n1.png;Text\n", "16;a\n17;Text\n", "0.png;Question;Answer\n"] {
        DataFolder::new().refuses(
            "a.csv",
            format!("Bild;Antwort\n{rows}"),
            &["no row names the columns", "Bild;Antwort"],
        );
    }
}

#[test]
fn a_prompt_and_a_completion_in_cells_may_be_messages() {
    let data = DataFolder::new();
    let turns = chat("Who?", "Alder");
    let twin = data.digest("twin.jsonl", json!({"image": "0.png", "messages": turns}).to_string());
    let prompt = json!([turns[0]]).to_string();
    let completion = json!([turns[1]]).to_string();
    let sheet = |prompt: &str, completion: &str| format!("image\tprompt\tcompletion\n0.png\t{prompt}\t{completion}");
    for (prompt, completion) in [(&*prompt, &*completion), ("Who?", &completion), (&prompt, "Alder")] {
        assert_eq!(data.digest("a.tsv", sheet(prompt, completion)), twin);
        data.refuses("a.tsv", sheet(prompt, completion).replace('"', "'"), &["a.tsv:2", "json.dumps"]);
    }
    let transcript = json!({"image": "0.png", "text": turns.to_string()});
    assert!(data.shown(transcript).ends_with(&format!("⟦{turns}⟧")));
}

#[test]
fn parquets_dates_decimals_and_labels_are_spelled_as_people_spell_them() {
    let mut data = DataFolder::new();
    for (column, answer) in [
        ("inferred", r#"{"date": "2024-01-05", "at": "2024-01-05 10:30:00"}"#),
        ("nanoseconds", "1969-12-31 23:59:58.250000"),
        ("zoned", "2024-01-05 00:00:00+00:00"),
        ("time", "01:02:00"),
        ("decimals", r#"{"whole": 12, "cents": -0.50}"#),
        ("label", "receipt"),
        ("labels", r#"{"kinds": ["receipt", null]}"#),
    ] {
        data.options.answer_column = Some(column.into());
        for name in ["typed.parquet", "saved-typed"] {
            let shown = data.first_shown(&shared("fixtures/tables").join(name));
            assert!(shown.ends_with(&format!("⟦{answer}⟧")), "{name}: {shown}");
        }
    }
}

#[test]
fn a_folders_splits_are_kept_apart() {
    let data = DataFolder::new();
    let row = |path: &str, text: &str| format!("{}\n", json!({"file_name": path, "text": text}));
    for folder in ["one/train", "one/test", "one/valid", "one/other", "two/data/train", "two/data/test"] {
        data.write(&format!("{folder}/0.png"), fs::read(data.path("0.png")).unwrap());
    }
    data.write("one/metadata.jsonl", row("test/0.png", "b") + &row("./train/0.png", "a"));
    data.write("two/data/train/metadata.jsonl", row("0.png", "a"));
    data.write("two/data/test/metadata.jsonl", row("0.png", "b"));
    for (split, text) in [(Split::Train, "a"), (Split::Validation, "b")] {
        let twin = data.digest("twin.jsonl", row("0.png", text));
        assert_eq!(["one", "two"].map(|name| data.read(&data.path(name), split).digest()), [twin.clone(), twin]);
    }
    assert_eq!(data.read(&data.path("one/metadata.jsonl"), Split::Train).len(), 2);
    data.write("one/metadata.jsonl", row("valid/0.png", "b") + &row("other/0.png", "a"));
    assert_eq!(data.read(&data.path("one"), Split::Train).len(), 2);
    data.write("one/metadata.jsonl", row("valid/0.png", "b") + &row("test/0.png", "a"));
    assert_mentions(&data.faults(&data.path("one")), &["none in \"train\""]);
}
