//! Parquet, a few rows at a time.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use parquet::basic::{ConvertedType, LogicalType, TimeUnit};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;

use super::{Record, Records};
use crate::columns::is_answer_column;
use crate::layout::is_list_of_messages;
use crate::limits::{MIB, NESTING, RECORD_BYTES, RECORD_VALUES};
use crate::value::{Value, excerpt};
use crate::{ReadOptions, isolation, panics};

/// The reader's default of 1,024 would hold as many images.
const ROWS_AHEAD: usize = 8;
/// The levels that Parquet puts between a list and its items.
const LIST_LEVELS: [&str; 3] = ["list", "element", "item"];
const NANOS_PER_SECOND: i128 = 1_000_000_000;
const NANOS_PER_DAY: i128 = 86_400 * NANOS_PER_SECOND;

/// What a column's values stand for, where they do not say so themselves.
enum Meaning {
    /// `datasets` stores values whose type varies, such as a message's content, as JSON text.
    Json,
    /// A `ClassLabel`'s names.
    Labels(Vec<Value>),
    Timestamp {
        nanos_per_unit: i128,
        is_utc: bool,
    },
    Time {
        nanos_per_unit: i128,
    },
}

/// By the column's path.
type Meanings = HashMap<String, Meaning>;

fn open(path: &Path) -> Result<SerializedFileReader<File>> {
    let file = File::open(path)?;
    panics::catch(|| Ok(SerializedFileReader::new(file)?))
        .context("this Parquet file is cut short or damaged; copy or write it again")
}

/// Reads all rows, of a file that is not yet known to be harmless. Damage is left for [`read`] to place.
fn check_sizes(path: &Path) -> Result<()> {
    let remedy = "write the file again with smaller rows and row groups, and keep large images in files";
    isolation::run(path.metadata()?.len() as usize, remedy, |_| {
        let mut rows = open(path)?.into_iter().with_batch_size(ROWS_AHEAD);
        let rows = std::iter::from_fn(|| panics::catch(|| Ok(rows.next().transpose()?)).ok()?);
        for (row, number) in rows.zip(1..) {
            let [values, bytes] = size(&Field::Group(row));
            ensure!(
                values <= RECORD_VALUES,
                "row {number} has more than the limit of {RECORD_VALUES} values; {remedy}"
            );
            ensure!(bytes <= RECORD_BYTES, "row {number} is over the limit of {} MiB; {remedy}", RECORD_BYTES / MIB);
        }
        Ok(())
    })
}

/// The number of its values, and the bytes of its texts and images.
fn size(field: &Field) -> [usize; 2] {
    let add = |sum: [usize; 2], field: &Field| {
        let [values, bytes] = size(field);
        [sum[0] + values, sum[1] + bytes]
    };
    match field {
        Field::Str(text) => [1, text.len()],
        Field::Bytes(bytes) => [1, bytes.len()],
        Field::Group(row) => row.get_column_iter().map(|(_, field)| field).fold([1, 0], add),
        Field::ListInternal(list) => list.elements().iter().fold([1, 0], add),
        Field::MapInternal(map) => map.entries().iter().flat_map(|(key, field)| [key, field]).fold([1, 0], add),
        _ => [1, 0],
    }
}

pub(super) fn read(name: &Path, options: &ReadOptions) -> Result<Records<'static>> {
    check_sizes(name)?;
    let reader = open(name)?;
    let metadata = reader.metadata().file_metadata();
    let mut meanings = Meanings::new();
    for column in metadata.schema_descr().columns() {
        let path = column.path().parts();
        ensure!(path.len() <= NESTING, "a column is nested deeper than the limit of {NESTING} levels; flatten it");
        let meaning = match column.logical_type_ref() {
            _ if column.converted_type() == ConvertedType::JSON => Meaning::Json,
            Some(LogicalType::Timestamp(timestamp)) => Meaning::Timestamp {
                nanos_per_unit: nanos_per(&timestamp.unit),
                is_utc: timestamp.is_adjusted_to_u_t_c,
            },
            Some(LogicalType::Time(time)) => Meaning::Time { nanos_per_unit: nanos_per(&time.unit) },
            _ => continue,
        };
        meanings.insert(path.iter().fold(String::new(), |path, name| joined(&path, name)), meaning);
    }
    let notes = metadata.key_value_metadata().into_iter().flatten().filter(|note| note.key == "huggingface");
    for json in notes.filter_map(|note| note.value.as_deref()) {
        let note = Value::parse(json).context("its \"huggingface\" metadata cannot be read; write the file again")?;
        find_labels(note.get("info").get("features"), "", &mut meanings);
    }
    let name = name.to_owned();
    let options = options.clone();
    let mut rows = reader.into_iter().with_batch_size(ROWS_AHEAD);
    let mut number = 0;
    Ok(super::stream(move || {
        number += 1;
        let row = panics::catch(|| Ok(rows.next().transpose()?)).with_context(|| {
            format!(
                "cannot read row {number}; write the file again, with Snappy, gzip, LZ4, Zstandard or no compression"
            )
        })?;
        let Some(row) = row else { return Ok(None) };
        let answers = row.get_column_iter().filter(|(column, _)| is_answer_column(column, &options));
        let respelled = Vec::from_iter(
            answers
                .filter(|(column, field)| may_be_respelled(field, &joined("", column), &meanings))
                .map(|(column, _)| column.clone()),
        );
        let value = value(&Field::Group(row), "", &meanings);
        if let Ok(record) = &value
            && let Some(column) = respelled.iter().find(|column| is_plain_answer(record.get(column)))
        {
            warn_of_respelling(&name, column, record.get(column));
        }
        Ok(Some(Record { place: format!(", row {number}"), value }))
    }))
}

fn nanos_per(unit: &TimeUnit) -> i128 {
    match unit {
        TimeUnit::MILLIS => 1_000_000,
        TimeUnit::MICROS => 1_000,
        TimeUnit::NANOS => 1,
    }
}

/// A list's feature is that of its items. `datasets` writes it as `[feature]` or as `{"feature": …, "_type": …}`.
fn find_labels(feature: &Value, path: &str, meanings: &mut Meanings) {
    match (feature, feature.get("_type").as_text(), feature.get("names")) {
        (_, Some("ClassLabel"), Value::List(names)) => _ = meanings.insert(path.into(), Meaning::Labels(names.clone())),
        (_, Some(_), _) => find_labels(feature.get("feature"), path, meanings),
        (Value::List(items), ..) => items.iter().for_each(|item| find_labels(item, path, meanings)),
        _ => feature.members().iter().for_each(|(name, member)| find_labels(member, &joined(path, name), meanings)),
    }
}

/// Parquet gives each row's object the keys of all, and keeps no spelling of a fraction or a time.
fn may_be_respelled(field: &Field, path: &str, meanings: &Meanings) -> bool {
    match field {
        Field::Group(row) => {
            row.get_column_iter().any(|(name, field)| may_be_respelled(field, &joined(path, name), meanings))
        }
        Field::ListInternal(list) => list.elements().iter().any(|item| may_be_respelled(item, path, meanings)),
        Field::MapInternal(map) => map.entries().iter().any(|(_, field)| may_be_respelled(field, path, meanings)),
        Field::Null | Field::Float(_) | Field::Double(_) | Field::Decimal(_) | Field::TimestampMillis(_) => true,
        _ => matches!(meanings.get(path), Some(Meaning::Timestamp { .. } | Meaning::Time { .. })),
    }
}

fn is_plain_answer(answer: &Value) -> bool {
    !answer.is_blank() && !is_list_of_messages(answer)
}

/// Once, however many shards there are.
fn warn_of_respelling(file: &Path, column: &str, answer: &Value) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| {
        log::warn!(
            "{}: {column:?} is not stored as text, so its answers may have gained null keys, or lost the spelling of \
             numbers and times, as in {}; if that matters, store them as strings",
            file.display(),
            excerpt(answer)
        );
    });
}

/// As Python prints it, but a midnight in no time zone is the date alone: pyarrow and pandas make one of each date.
fn timestamp(nanos: i128, is_utc: bool) -> Result<String> {
    let days = nanos.div_euclid(NANOS_PER_DAY);
    let time = nanos.rem_euclid(NANOS_PER_DAY);
    let date = panics::catch(|| Ok(Field::Date(days.try_into()?).to_string()))?;
    Ok(match (time, is_utc) {
        (0, false) => date,
        (_, false) => format!("{date} {}", time_of_day(time)),
        (_, true) => format!("{date} {}+00:00", time_of_day(time)),
    })
}

fn time_of_day(nanos: i128) -> String {
    let seconds = nanos / NANOS_PER_SECOND;
    let fraction = nanos % NANOS_PER_SECOND;
    let clock = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    match fraction {
        0 => clock,
        _ if fraction % 1000 == 0 => format!("{clock}.{:06}", fraction / 1000),
        _ => format!("{clock}.{fraction:09}"),
    }
}

/// A count of time or a label's number, as what it stands for.
fn counted(field: &Field, meaning: Option<&Meaning>) -> Result<Option<Value>> {
    let count = match *field {
        Field::Int(count) | Field::TimeMillis(count) => i128::from(count),
        Field::Long(count)
        | Field::TimeMicros(count)
        | Field::TimestampMillis(count)
        | Field::TimestampMicros(count) => i128::from(count),
        _ => return Ok(None),
    };
    Ok(Some(match (meaning, field) {
        // -1 is a missing label.
        (Some(Meaning::Labels(names)), _) => {
            usize::try_from(count).ok().and_then(|index| names.get(index)).cloned().unwrap_or_default()
        }
        (Some(Meaning::Timestamp { nanos_per_unit, is_utc }), _) => {
            Value::Text(timestamp(count * nanos_per_unit, *is_utc)?)
        }
        (Some(Meaning::Time { nanos_per_unit }), _) => Value::Text(time_of_day(count * nanos_per_unit)),
        // Spark's INT96, and older writers, have no logical type.
        (_, Field::TimestampMillis(_)) => Value::Text(timestamp(count * nanos_per(&TimeUnit::MILLIS), false)?),
        (_, Field::TimestampMicros(_)) => Value::Text(timestamp(count * nanos_per(&TimeUnit::MICROS), false)?),
        _ => return Ok(None),
    }))
}

fn joined(path: &str, name: &str) -> String {
    if LIST_LEVELS.contains(&name) && !path.is_empty() { path.to_owned() } else { format!("{path}/{name}") }
}

fn value(field: &Field, path: &str, meanings: &Meanings) -> Result<Value> {
    if let Some(value) = counted(field, meanings.get(path)).with_context(|| path.to_owned())? {
        return Ok(value);
    }
    let member = |name: &str, field| Ok((name.to_owned(), value(field, &joined(path, name), meanings)?));
    Ok(match field {
        Field::Str(json) if matches!(meanings.get(path), Some(Meaning::Json)) => {
            Value::parse(json).with_context(|| format!("{path} is not the JSON that its type promises"))?
        }
        Field::Str(text) => Value::Text(text.clone()),
        Field::Bytes(bytes) => Value::Bytes(bytes.data().to_vec()),
        Field::Group(row) => {
            Value::Object(row.get_column_iter().map(|(name, field)| member(name, field)).collect::<Result<_>>()?)
        }
        Field::ListInternal(list) => {
            Value::List(list.elements().iter().map(|item| value(item, path, meanings)).collect::<Result<_>>()?)
        }
        Field::MapInternal(map) => {
            let name = |key: &Field| if let Field::Str(name) = key { name.clone() } else { key.to_string() };
            Value::Object(map.entries().iter().map(|(key, field)| member(&name(key), field)).collect::<Result<_>>()?)
        }
        Field::Float(number) if number.is_finite() => Value::Literal(format!("{number:?}")),
        Field::Double(number) if number.is_finite() => Value::Literal(format!("{number:?}")),
        // pandas writes a missing number as NaN.
        Field::Null | Field::Float(_) | Field::Double(_) => Value::Null,
        other => {
            let text = panics::catch(|| Ok(other.to_string())).with_context(|| path.to_owned())?;
            // A whole decimal is printed with a point at its end.
            let text = text.trim_end_matches('.').to_owned();
            let is_literal = matches!(other, Field::Bool(_)) || text.parse::<f64>().is_ok();
            if is_literal { Value::Literal(text) } else { Value::Text(text) }
        }
    })
}
