//! The columns that hold a record's images, and those that seem to and would go unused.

use anyhow::{Context, Result, ensure};

use super::piece::{Piece, Turn};
use super::turns::Turns;
use crate::columns::{Columns, FILES, IMAGES, is_one_of, is_same_name, suggests_image};
use crate::image::Source;
use crate::value::{Value, excerpt};

/// Messages without images are usual. An empty image cell, or a question without an image, may be a mistake.
pub(super) fn are_expected(columns: &Columns, turns: &Turns) -> bool {
    let is_empty_cell =
        |(name, cell): &(String, Value)| cell.is_blank() && !matches!(cell, Value::List(_)) && is_one_of(name, IMAGES);
    !turns.is_conversation || turns.context.options.image_column.is_some() || columns.unused.iter().any(is_empty_cell)
}

/// Takes the images of `data.image_column`, or else of a column with a usual name: one with embedded bytes first. A
/// column like `path` counts only if an image is needed, or its value is clearly an image.
pub(super) fn take(columns: &mut Columns, turns: &Turns) -> Result<Vec<Source>> {
    let options = turns.context.options;
    let named = Vec::from_iter(turns.turns.iter().flat_map(Turn::named_images));
    if !named.is_empty() {
        let listed = Source::all_in(&columns.take("images")?).context("\"images\"")?;
        let is_same = listed.is_empty() || listed.iter().eq(named);
        ensure!(is_same, "name the images either in the messages or under \"images\"");
        return Ok(Vec::new());
    }
    if options.is_text_only() {
        return Ok(Vec::new());
    }
    let is_needed = turns.needs_image || turns.turns.iter().flat_map(|turn| &turn.pieces).any(Piece::is_image);
    let preferred = if turns.is_conversation { "images" } else { "image_path" };
    let filled = columns.unused.iter().filter(|(_, value)| !value.is_blank());
    let usual = filled.filter_map(|(column, value)| {
        let (rank, name) = IMAGES.iter().chain(FILES).enumerate().find(|(_, name)| is_same_name(column, name))?;
        let is_embedded = value.holds(&|value| matches!(value, Value::Bytes(_)));
        let counts = rank < IMAGES.len() || is_needed || value.holds(&Source::is_image);
        counts.then_some((!is_embedded, *name != preferred, rank, *name))
    });
    let best = usual.min().map(|(.., name)| name);
    let mut images = match columns.choose("image_column", options.image_column.as_deref(), best.as_slice())? {
        Some(name) => Source::all_in(&columns.take(name)?).with_context(|| format!("{name:?}"))?,
        None => Vec::new(),
    };
    if options.image_column.is_none() {
        let is_image =
            |(name, value): &mut (String, Value)| number_of(name).is_some() && value.holds(&Source::is_image);
        let mut numbered = Vec::from_iter(columns.unused.extract_if(.., is_image));
        numbered.sort_by_key(|(name, _)| number_of(name));
        for (name, value) in numbered {
            images.extend(Source::all_in(&value).with_context(|| format!("{name:?}"))?);
        }
    }
    Ok(images)
}

/// The 2 of `image_2` or `Page 2`, where a record has a column for each of its images.
pub(super) fn number_of(name: &str) -> Option<usize> {
    let stem = name.trim_end_matches(|letter: char| letter.is_ascii_digit());
    name[stem.len()..].parse().ok().filter(|_| is_one_of(stem, IMAGES) || is_same_name(stem, "page"))
}

/// Refuses a record with an unused key that looks like an image, unless `data.image_column` says that this is meant.
pub(super) fn refuse_unused(columns: &Columns, turns: &Turns, images: &[Source]) -> Result<()> {
    let options = turns.context.options;
    let looks_like_image = |name: &str, value: &Value| suggests_image(name) || value.holds(&Source::is_image);
    for (name, value) in turns.unused.iter().filter(|_| !options.is_text_only()) {
        let key = name.rsplit('.').next().unwrap_or(name);
        let is_image = if images.is_empty() { looks_like_image(key, value) } else { is_another(value, images, true) };
        let name = excerpt(name);
        ensure!(!is_image, "{name:?} looks like an image, and would go unused; call it \"images\", or remove it");
    }
    for (name, value) in columns.unused.iter().filter(|_| options.image_column.is_none()) {
        let quoted = || excerpt(name);
        ensure!(
            !(images.is_empty() && looks_like_image(name, value)),
            "{:?} would go unused, and the text be trained alone; set data.image_column to it, or to \"\" for none",
            quoted()
        );
        // A column such as `source_pdf` says where an image came from. Beside `image_path`, `images` is passed over.
        let may_be_meant = (suggests_image(name) && name != "images") || is_one_of(name, &["back", "pages", "scan"]);
        ensure!(
            !(may_be_meant && is_another(value, images, false)),
            "{:?} names another image, which would go unused; list all under \"images\", or set data.image_column",
            quoted()
        );
    }
    Ok(())
}

/// Whether the value has an image that is not among `images`. A name beside embedded bytes is likely theirs, and
/// counts only if `counts_any_kind`.
fn is_another(value: &Value, images: &[Source], counts_any_kind: bool) -> bool {
    value.holds(&|value| {
        let sources = if Source::is_image(value) { Source::all_in(value).unwrap_or_default() } else { Vec::new() };
        sources.iter().any(|source| {
            let is_of_its_kind = |image: &Source| std::mem::discriminant(image) == std::mem::discriminant(source);
            (counts_any_kind || images.iter().any(is_of_its_kind))
                && !images.iter().any(|image| image.has_name_of(source))
        })
    })
}
