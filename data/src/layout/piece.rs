//! A message while it is being read, before each place has its image.

use crate::conversation::{Part, Role};
use crate::image::Source;

pub(super) struct Turn {
    pub(super) role: Role,
    pub(super) pieces: Vec<Piece>,
    pub(super) reasoning: Option<String>,
    /// See [`crate::conversation::Message::is_context`].
    pub(super) is_context: bool,
}

pub(super) enum Piece {
    Text(String),
    Image(Which),
    /// Text that is an image's place only if the rest of the record agrees.
    Marker(Marker),
}

/// Which image a place stands for.
#[derive(Clone, Default)]
pub(super) enum Which {
    /// The next of the record's image column.
    #[default]
    Next,
    /// The one with this number in that column, which may count from 0 or from 1.
    Numbered(usize),
    Named(Source),
}

pub(super) struct Marker {
    pub(super) text: String,
    pub(super) kind: MarkerKind,
}

pub(super) enum MarkerKind {
    /// Another trainer's `<image>`, such as `<|image|>` or `<|image_2|>`.
    Place(Which),
    /// Such as `<image 2>`: a place if the record has no other, and otherwise a way to speak of that image.
    Reference(Which),
    /// A Markdown image or an `<img src>`, with its target.
    Link(String),
}

impl Piece {
    pub(super) fn is_image(&self) -> bool {
        matches!(self, Self::Image(_))
    }

    pub(super) fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) | Self::Marker(Marker { text, .. }) => Some(text),
            Self::Image(_) => None,
        }
    }

    pub(super) fn into_part(self) -> Part {
        match self {
            Self::Text(text) | Self::Marker(Marker { text, .. }) => Part::Text { text },
            Self::Image(_) => Part::Image,
        }
    }
}

impl Turn {
    pub(super) fn named_images(&self) -> impl Iterator<Item = &Source> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Image(Which::Named(source)) => Some(source),
            _ => None,
        })
    }
}
