//! Lays answers out as the rows of a sheet that reads back as the same answers.

use crate::answer::unfenced;
use crate::conversation::Part;
use crate::layout::predictions::{CONFIDENCE, CellType, Empty, FIELD_TYPES, IMAGE_PATH, PROMPT, TEXT};
use crate::layout::{self, Context, Markers};
use crate::records::SplitColumn;
use crate::value::Value;
use crate::{ReadOptions, image::Source};

/// With more keys than this, they come from the documents, and the answers stay whole.
const MOST_FIELDS: usize = 500;

/// A sheet's columns. Each answer goes through [`SheetLayout::add`], and then through [`SheetLayout::check`].
pub struct SheetLayout {
    columns: Vec<Column>,
    /// The model was trained on objects alone, so any other answer has failed.
    expects_objects: bool,
    has_objects: bool,
    has_prose: bool,
    has_prompts: bool,
    has_types: bool,
    markers: Markers,
}

/// What is known of a field's values.
#[derive(Default)]
struct Column {
    name: String,
    has_text: bool,
    has_null: bool,
    is_optional: bool,
}

/// The members of an answer that is a JSON object, if its keys can be a sheet's header.
fn fields_of(answer: &str) -> Option<Vec<(String, Value)>> {
    let object =
        Value::parse(unfenced(answer).unwrap_or(answer)).ok().filter(|json| matches!(json, Value::Object(_)))?;
    let members = Some(object.members()).filter(|members| members.len() <= MOST_FIELDS)?;
    let is_heading = |(key, _): &(String, Value)| !key.is_empty() && key.trim() == key && !Source::names_image(key);
    // A repeated key has its last value, as in scoring.
    let firsts =
        members.iter().enumerate().filter(|(at, (key, _))| members[..*at].iter().all(|(other, _)| other != key));
    members.iter().all(is_heading).then(|| firsts.map(|(_, (key, _))| (key.clone(), object.get(key).clone())).collect())
}

impl SheetLayout {
    /// `schema` is that of the training answers, or null.
    pub fn new(schema: &serde_json::Value) -> Self {
        let lists = |list: &serde_json::Value, name: &str| {
            list == name || list.as_array().is_some_and(|items| items.iter().any(|item| item == name))
        };
        let properties = schema["properties"].as_object().into_iter().flatten();
        let columns = Vec::from_iter(properties.map(|(name, field)| Column {
            name: name.clone(),
            has_text: field["type"].is_null() || lists(&field["type"], "string"),
            has_null: field["type"].is_null() || lists(&field["type"], "null"),
            is_optional: !lists(&schema["required"], name),
        }));
        Self {
            expects_objects: !columns.is_empty(),
            columns,
            has_objects: false,
            has_prose: false,
            has_prompts: false,
            has_types: false,
            markers: Markers::new(None),
        }
    }

    pub fn add(&mut self, answer: &str, has_prompt: bool) {
        self.has_prompts |= has_prompt;
        let Some(fields) = fields_of(answer) else {
            let is_json = Value::parse(unfenced(answer).unwrap_or(answer)).is_ok();
            self.has_prose |= !self.expects_objects && (is_json || !answer.starts_with('{'));
            return;
        };
        for (name, value) in &fields {
            let mut at = self.columns.iter().position(|column| column.name == *name);
            if at.is_none() && self.columns.len() <= MOST_FIELDS {
                let is_optional = self.has_objects || self.expects_objects;
                at = Some(self.columns.len());
                self.columns.push(Column { name: name.clone(), is_optional, ..Column::default() });
            }
            if let Some(column) = at.map(|at| &mut self.columns[at]) {
                column.has_text |= value.as_text().is_some();
                column.has_null |= *value == Value::Null;
            }
        }
        for column in &mut self.columns {
            column.is_optional |= fields.iter().all(|(name, _)| *name != column.name);
        }
        self.has_objects = true;
    }

    /// Adds the column of types if the answer would not be read back without it.
    pub fn check(&mut self, answer: &str) {
        let (cells, types) = self.cells(answer);
        self.has_types = self.has_types || self.has_prompts || types != "{}" || !self.reads_back(answer, cells);
    }

    fn reads_back(&self, answer: &str, cells: Vec<String>) -> bool {
        let Some(fields) = fields_of(answer).filter(|_| self.has_fields()) else { return true };
        if cells.iter().all(|cell| cell.trim().is_empty()) {
            return true;
        }
        let cells = ["a.png".to_owned()].into_iter().chain(cells).chain(["1".to_owned()]).map(Value::Text);
        let mut record = Value::Object(self.header().into_iter().map(str::to_owned).zip(cells).collect());
        let options = ReadOptions { prompt: Some("?".into()), ..ReadOptions::default() };
        if SplitColumn::name_in(&mut record, &options).is_some() {
            return false;
        }
        let in_order = self.columns.iter().flat_map(|column| fields.iter().find(|(name, _)| *name == column.name));
        let expected = [Part::Text { text: Value::Object(in_order.cloned().collect()).to_string() }];
        let read = layout::conversation(record, &Context { options: &options, markers: &self.markers, is_sheet: true });
        read.is_ok_and(|read| read.messages.len() == 2 && read.messages[1].content == expected)
    }

    fn has_fields(&self) -> bool {
        (self.has_objects || self.expects_objects) && !self.has_prose && (1..=MOST_FIELDS).contains(&self.columns.len())
    }

    /// The columns between the image's and the confidence. `None` if one column, `text`, has the whole answer.
    pub fn fields(&self) -> Option<Vec<&str>> {
        self.has_fields().then(|| self.columns.iter().map(|column| column.name.as_str()).collect())
    }

    pub fn header(&self) -> Vec<&str> {
        let optional = [(PROMPT, self.has_prompts), (FIELD_TYPES, self.has_types)];
        let optional = optional.into_iter().filter(|(_, is_needed)| *is_needed).map(|(name, _)| name);
        [IMAGE_PATH]
            .into_iter()
            .chain(self.fields().unwrap_or(vec![TEXT]))
            .chain([CONFIDENCE])
            .chain(optional)
            .collect()
    }

    /// An answer's cells, and those that follow the confidence. An answer that is not JSON leaves its fields empty.
    pub fn row(&self, answer: &str, prompt: &str) -> [Vec<String>; 2] {
        let (cells, types) = self.cells(answer);
        let after = self.has_prompts.then(|| prompt.to_owned()).into_iter().chain(self.has_types.then_some(types));
        [cells, after.collect()]
    }

    /// The cells of the fields, and the types of those that are not plain text.
    fn cells(&self, answer: &str) -> (Vec<String>, String) {
        if !self.has_fields() {
            return (vec![answer.to_owned()], "{}".into());
        }
        let fields = fields_of(answer).map(Value::Object);
        let mut cells = Vec::new();
        let mut types = Vec::new();
        for column in &self.columns {
            let members = fields.iter().flat_map(Value::members);
            let value = members.into_iter().find(|(name, _)| *name == column.name).map(|(_, value)| value);
            let (cell, cell_type) = column.cell(value, fields.is_some());
            let may_be_misread = value.and_then(Value::nested_json).is_some()
                || column.name == TEXT
                || cell.starts_with('#') && cell.ends_with(['!', '?', 'A']);
            if cell_type != CellType::default() || may_be_misread {
                types.push((column.name.clone(), Value::Text(cell_type.spelling())));
            }
            cells.push(cell);
        }
        (cells, Value::Object(types).to_string())
    }
}

impl Column {
    /// What a person may type into the cell, or clear from it, gets the type of the column's other values.
    fn cell(&self, value: Option<&Value>, has_answer: bool) -> (String, CellType) {
        let if_cleared = match (self.has_null, self.is_optional) {
            (false, true) => Empty::Absent,
            (false, false) if self.has_text => Empty::Text,
            _ => Empty::Null,
        };
        let (cell, is_json, if_empty) = match value {
            Some(Value::Text(text)) => (text.clone(), false, if text.is_empty() { Empty::Text } else { if_cleared }),
            Some(Value::Null) => (String::new(), !self.has_text, Empty::Null),
            Some(json) => (json.to_string(), true, if if_cleared == Empty::Text { Empty::Null } else { if_cleared }),
            None => (String::new(), !self.has_text, if has_answer { Empty::Absent } else { if_cleared }),
        };
        (cell, CellType { is_json, if_empty })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random;

    /// Answers with random keys and values, some of them reserved, each come back from their sheet.
    #[test]
    fn any_answers_are_read_back_from_their_rows() {
        let keys =
            ["total", "text", "confidence", "image_path", "prompt", "split", "system", "field_types", "page_2", "b"];
        let values = [
            r#""""#,
            r#""test""#,
            r#""007""#,
            r#""a.pdf""#,
            r#""[1]""#,
            r#""null""#,
            r##""#N/A""##,
            "null",
            "1.50",
            "true",
            "[]",
            r#"{"a": [1]}"#,
        ];
        let markers = Markers::new(None);
        let options = ReadOptions { prompt: Some("?".into()), ..ReadOptions::default() };
        for seed in 0..300 {
            let draw = |parts: [usize; 2], count: usize| {
                random::hash(&[seed, parts[0] as u64, parts[1] as u64]) as usize % count
            };
            let answers = [1, 2, 3].map(|row| {
                let present = (0..keys.len()).filter(|&key| {
                    draw([0, key], 4) == 0 && (row == 1 || seed % 2 == 0 || draw([row + 3, key], 3) > 0)
                });
                let kinds = if seed % 3 == 0 { 4 } else { values.len() };
                let fields = present.map(|key| format!(r#", "{}": {}"#, keys[key], values[draw([row, key], kinds)]));
                format!(r#"{{"a": "{row}"{}}}"#, String::from_iter(fields))
            });
            let mut sheet = SheetLayout::new(&serde_json::Value::Null);
            answers.iter().for_each(|answer| sheet.add(answer, false));
            answers.iter().for_each(|answer| sheet.check(answer));
            for answer in answers {
                let [fields, after] = sheet.row(&answer, "");
                let cells =
                    ["a.png".into()].into_iter().chain(fields).chain(["0.5".into()]).chain(after).map(Value::Text);
                let record = Value::Object(sheet.header().into_iter().map(str::to_owned).zip(cells).collect());
                let read =
                    layout::conversation(record, &Context { options: &options, markers: &markers, is_sheet: true });
                let read = read.unwrap_or_else(|error| panic!("{answer}: {error:#}"));
                assert_eq!(String::from_iter(read.messages[1].texts()), answer);
            }
        }
    }
}
