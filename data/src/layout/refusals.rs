//! What a record can ask for, in any layout, that vlft cannot honour.

use anyhow::{Result, bail, ensure};

use super::piece::Piece;
use super::turns::{Context, Turns};
use crate::columns::{Columns, is_known_column, is_record, is_same_name, is_task, refuse_table};
use crate::image::Source;
use crate::value::{Value, excerpt};

const UNTRAINABLE: [(&str, &str); 5] =
    [("tools", "tools"), ("video", "video"), ("videos", "video"), ("audio", "audio"), ("audios", "audio")];

pub(super) fn of_columns(columns: &Columns, context: &Context) -> Result<()> {
    let options = context.options;
    for (column, value) in columns.unused.iter().filter(|(_, value)| !value.is_blank()) {
        if let Some((name, kind)) = UNTRAINABLE.iter().find(|(name, _)| is_same_name(column, name)) {
            let is_field = options.field_columns.iter().any(|field| is_same_name(column, field));
            ensure!(is_field || value.as_text() == Some("[]"), "vlft does not train on {kind}; remove {name:?}");
        }
    }
    // Preference data for KTO marks an answer to avoid with `false`.
    let verdict = columns.get("kto_tag").or(columns.get("completion").and(columns.get("label")));
    ensure!(verdict != Some(&Value::Literal("false".into())), "the answer is marked as a bad one; remove the record");

    if columns.unused.iter().any(|(_, value)| value.is_nested()) && !is_task(&columns.unused) {
        refuse_table(&columns.unused, false, options)?;
        let lists_records = |value: &Value| value.items().iter().any(|item| is_record(item, options));
        if !columns.unused.iter().any(|(name, value)| is_known_column(name, options) || Source::is_image(value))
            && let Some((name, _)) = columns.unused.iter().find(|(_, value)| value.holds(&lists_records))
        {
            bail!("the records are inside {:?}; save their list alone as the file", excerpt(name));
        }
    }
    Ok(())
}

/// ms-swift writes `<bbox>` and `<ref-object>` in the text, and fills them in from `objects` for each model.
pub(super) fn of_box_placeholders(columns: &Columns, turns: &Turns) -> Result<()> {
    if columns.is_filled("objects") || turns.unused.iter().any(|(name, _)| name.ends_with(".objects")) {
        for text in turns.turns.iter().flat_map(|turn| &turn.pieces).filter_map(Piece::text) {
            if let Some(placeholder) = ["<bbox>", "<ref-object>"].into_iter().find(|tag| text.contains(tag)) {
                bail!(
                    "{placeholder} stands for a value in \"objects\", which vlft does not fill in; write the boxes and \
                     names into the text, in the model's own coordinates, and remove \"objects\""
                );
            }
        }
    }
    Ok(())
}
