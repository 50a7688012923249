//! Decides which markers are places, and gives each place its image.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::markers::{PAD_TOKEN, mentions};
use super::piece::{Marker, MarkerKind, Piece, Turn, Which};
use crate::ReadOptions;
use crate::conversation::{Message, Part, Role};
use crate::image::Source;
use crate::limits::{MIB, RECORD_BYTES};
use crate::value::excerpt;

/// The fields of [`crate::conversation::Conversation`] of the same names.
pub(super) struct Placed {
    pub(super) messages: Vec<Message>,
    pub(super) images: Vec<Source>,
    pub(super) mentioned_images: Vec<Source>,
    pub(super) stray_marker: Option<String>,
}

/// `listed` are the images of the record's column. There are none if its messages name their own.
pub(super) fn place(
    mut turns: Vec<Turn>,
    listed: Vec<Source>,
    has_parts: bool,
    options: &ReadOptions,
) -> Result<Placed> {
    let mut mentioned_images = Vec::new();
    let mut stray_marker = None;
    if pieces(&mut turns).any(|piece| matches!(piece, Piece::Marker(_))) {
        if !options.is_text_only() {
            mentioned_images = follow_links(&mut turns, &listed)?;
        }
        turns.iter_mut().for_each(|turn| move_images_to_markers(turn, has_parts));
        stray_marker = accept_markers(&mut turns, listed.len(), options)?;
    }
    let places = pieces(&mut turns).filter_map(|piece| match piece {
        Piece::Image(which) => Some(std::mem::take(which)),
        _ => None,
    });
    let images = in_order(places.collect(), listed)?;
    let mut messages = Vec::from_iter(turns.into_iter().map(|Turn { role, pieces, reasoning, is_context }| Message {
        reasoning_content: reasoning,
        is_context,
        ..Message::new(role, pieces.into_iter().map(Piece::into_part))
    }));
    if !has_parts {
        open_with_images(&mut messages, images.len());
    }
    if images.is_empty() && !options.is_text_only() {
        let texts = messages.iter().filter(|message| message.role != Role::Assistant).flat_map(Message::texts);
        mentioned_images.extend(texts.flat_map(mentions).flat_map(Source::parse));
    }
    Ok(Placed { messages, images, mentioned_images, stray_marker })
}

/// As in TRL, a conversation without places has its images at the start of the first question.
pub(super) fn open_with_images(messages: &mut [Message], count: usize) {
    if messages.iter().all(|message| message.images() == 0)
        && let Some(first) = messages.iter_mut().find(|message| message.role == Role::User)
    {
        first.content.splice(..0, vec![Part::Image; count]);
    }
}

fn pieces(turns: &mut [Turn]) -> impl Iterator<Item = &mut Piece> {
    turns.iter_mut().flat_map(|turn| &mut turn.pieces)
}

/// In a record without other images, each link is one. Otherwise a link marks the place of the listed image that it
/// names, or is text, as where a prompt shows how to write a figure. Returns the local images of such links.
fn follow_links(turns: &mut [Turn], listed: &[Source]) -> Result<Vec<Source>> {
    let named = Vec::from_iter(turns.iter().flat_map(Turn::named_images).cloned());
    let mut mentioned = Vec::new();
    for piece in pieces(turns) {
        let Piece::Marker(Marker { kind, .. }) = piece else { continue };
        let MarkerKind::Link(target) = kind else { continue };
        if listed.is_empty() && named.is_empty() {
            *piece = Piece::Image(Which::Named(Source::parse(target)?));
        } else if let Ok(source) = Source::parse(target) {
            let exact = listed.iter().position(|image| *image == source);
            match exact.or_else(|| listed.iter().position(|image| image.has_name_of(&source))) {
                Some(index) => *kind = MarkerKind::Place(Which::Numbered(index)),
                None if named.contains(&source) || matches!(source, Source::Remote(_)) => {}
                None => mentioned.push(source),
            }
        }
    }
    Ok(mentioned)
}

fn is_place_marker(piece: &Piece) -> bool {
    matches!(piece, Piece::Marker(Marker { kind: MarkerKind::Place(_), .. }))
}

/// Converters add an image part and leave the marker in the text. The image then goes where the marker is, and the line
/// break with which LLaVA's layout sets a marker off is dropped. An `<image>` in a string stays where it is, unless the
/// marker is a model's token: `[IMG]` or a link beside it is more likely part of the question.
fn move_images_to_markers(turn: &mut Turn, has_parts: bool) {
    let is_placed = !has_parts && turn.pieces.iter().any(|piece| matches!(piece, Piece::Image(Which::Next)));
    let is_token = |piece: &Piece| matches!(piece, Piece::Marker(Marker { text, .. }) if text.starts_with("<|"));
    if is_placed && !turn.pieces.iter().any(is_token) {
        return;
    }
    let count = turn.pieces.iter().filter(|piece| is_place_marker(piece)).count();
    if count == 0 || count != turn.pieces.iter().filter(|piece| piece.is_image()).count() {
        return;
    }
    let mut images = Vec::from_iter(turn.pieces.extract_if(.., |piece| piece.is_image())).into_iter();
    for at in 0..turn.pieces.len() {
        let Piece::Marker(Marker { kind: MarkerKind::Place(which), .. }) = &mut turn.pieces[at] else { continue };
        turn.pieces[at] = match images.next() {
            Some(Piece::Image(Which::Next)) | None => Piece::Image(std::mem::take(which)),
            Some(image) => image,
        };
        if let Some(Piece::Text(after)) =
            turn.pieces.get_mut(at + 1).filter(|piece| piece.text().is_some_and(|text| text.starts_with('\n')))
        {
            after.remove(0);
        } else if let Some(Piece::Text(before)) =
            turn.pieces[..at].last_mut().filter(|piece| piece.text().is_some_and(|text| text.ends_with('\n')))
        {
            before.pop();
        }
    }
}

/// Makes places of the markers if the `listed` images lack them. Returns the first marker that stays text.
fn accept_markers(turns: &mut [Turn], listed: usize, options: &ReadOptions) -> Result<Option<String>> {
    let places = pieces(turns).filter(|piece| piece.is_image()).count();
    let markers = pieces(turns).filter(|piece| is_place_marker(piece)).count();
    let accepts_markers = listed > 0 && (places == 0 || places + markers == listed);
    let accepts_references = listed > 0 && places + markers == 0;
    let mut stray = None;
    for piece in pieces(turns) {
        let Piece::Marker(Marker { text, kind }) = piece else { continue };
        match kind {
            MarkerKind::Place(which) if accepts_markers => *piece = Piece::Image(std::mem::take(which)),
            MarkerKind::Reference(which) if accepts_references => *piece = Piece::Image(std::mem::take(which)),
            MarkerKind::Link(_) => {}
            _ if listed + places == 0 && text != PAD_TOKEN && !options.is_text_only() => bail!(
                "{:?} marks an image's place, but the record names none; add the image, or put the marker in backticks",
                excerpt(text)
            ),
            MarkerKind::Place(_) => _ = stray.get_or_insert_with(|| text.clone()),
            MarkerKind::Reference(_) => {}
        }
    }
    Ok(stray)
}

/// The image files in the order of their places. The counts are compared later, when the pages are known.
fn in_order(places: Vec<Which>, listed: Vec<Source>) -> Result<Vec<Source>> {
    let place_count = places.len();
    let mut named = Vec::new();
    let mut numbers = Vec::new();
    for which in places {
        match which {
            Which::Named(source) => named.push(source),
            Which::Numbered(number) => numbers.push(number),
            Which::Next => {}
        }
    }
    if !named.is_empty() {
        return Ok(named);
    }
    let distinct = BTreeSet::from_iter(numbers.iter().copied());
    let first = distinct.first().map_or(0, |&least| least.min(1));
    if listed.is_empty() || numbers.iter().copied().eq(first..first + numbers.len()) {
        return Ok(listed);
    }
    // Every image must be used, which also settles whether the numbers start at 0 or at 1.
    ensure!(
        numbers.len() == place_count && distinct.into_iter().eq(first..first + listed.len()),
        "the messages ask for the images with the index {}, but the record names {}; give each image a place, and \
         each place an index",
        excerpt(format_args!("{numbers:?}")),
        listed.len()
    );
    let images = numbers.iter().map(|number| &listed[number - first]);
    let bytes: usize = images.clone().map(|image| if let Source::Bytes(bytes) = image { bytes.len() } else { 0 }).sum();
    ensure!(
        bytes <= RECORD_BYTES,
        "its images are repeated past the limit of {} MiB; keep them in files",
        RECORD_BYTES / MIB
    );
    Ok(images.cloned().collect())
}
