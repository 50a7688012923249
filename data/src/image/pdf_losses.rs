//! Finds content that hayro would silently leave out of a page: glyphs that its fonts lack, and annotations.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, ensure};
use hayro::hayro_interpret::font::{FontData, Glyph, GlyphRun, OutlineGlyph};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps, InterpreterCache,
    InterpreterSettings, RectExt, SoftMask, interpret_page,
};
use hayro::hayro_syntax::object::{Array, Dict, Name, Object, Rect, Stream};
use hayro::hayro_syntax::page::Page;
use hayro::kurbo::{Affine, BezPath};

use crate::limits::NESTING;

/// An annotation's flags `Hidden` and `NoView`.
const INVISIBLE: u32 = (1 << 1) | (1 << 5);

/// The built-in fonts that hayro used for fonts that the PDF does not embed. They have only Western letters.
#[derive(Default)]
pub(super) struct FallbackFonts(Arc<Mutex<Vec<FontData>>>);

impl FallbackFonts {
    /// Interpreter settings that record each fallback font in `self`.
    pub(super) fn recording_settings(&self) -> InterpreterSettings {
        let recorded = self.0.clone();
        let settings = InterpreterSettings::default();
        let resolve = settings.font_resolver.clone();
        InterpreterSettings {
            font_resolver: Arc::new(move |query| {
                resolve(query)
                    .inspect(|(font, _)| recorded.lock().unwrap_or_else(PoisonError::into_inner).push(font.clone()))
            }),
            ..settings
        }
    }

    /// Fails if a fallback font lacks a glyph of the page, which must have been drawn with the recording settings.
    pub(super) fn check(&self, page: &Page) -> Result<()> {
        let fonts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if fonts.is_empty() {
            return Ok(());
        }
        let cache = InterpreterCache::new();
        let area = page.intersected_crop_box().to_kurbo();
        let mut context = Context::new(Affine::IDENTITY, area, &cache, page.xref(), InterpreterSettings::default());
        let mut checker = GlyphChecker { fallback_fonts: &fonts, has_loss: false };
        interpret_page(page, &mut context, &mut checker);
        ensure!(
            !checker.has_loss,
            "the PDF has text in a font that it does not embed, and that cannot be drawn; save it with its fonts \
             embedded, or save its pages as images"
        );
        Ok(())
    }
}

/// A device that draws nothing, and checks each visible glyph. A scan's hidden OCR text does not count.
struct GlyphChecker<'a> {
    fallback_fonts: &'a [FontData],
    has_loss: bool,
}

impl GlyphChecker<'_> {
    fn is_lost(&self, glyph: &OutlineGlyph) -> bool {
        let letter = glyph.as_unicode().and_then(|text| match text {
            BfString::Char(letter) => Some(letter),
            BfString::String(text) => text.chars().next(),
        });
        let is_left_blank = |letter: char| has_ink(letter) && glyph.outline().elements().is_empty();
        // The fallback for a simple font has no `font_data`, and draws a missing glyph blank. The fallback for a
        // composite font draws whichever glyph has the same id, so there any non-Western letter counts as lost.
        let Some(embedded) = glyph.font_data() else { return letter.is_some_and(is_left_blank) };
        let is_other_script = |letter: char| letter.is_alphabetic() && ('\u{370}'..'\u{fb00}').contains(&letter);
        self.fallback_fonts.iter().any(|font| (**font).as_ref() == (*embedded.data).as_ref())
            && letter.is_none_or(|letter| is_other_script(letter) || is_left_blank(letter))
    }
}

fn has_ink(letter: char) -> bool {
    let is_format = matches!(letter, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' | '\u{fffd}');
    !(letter.is_whitespace() || letter.is_control() || is_format)
}

impl<'a> Device<'a> for GlyphChecker<'_> {
    fn draw_glyph_run(&mut self, run: &GlyphRun<'_, 'a>, _: DrawProps<'a>, mode: &DrawMode) {
        let mut glyphs = run.glyphs().iter().filter(|_| !matches!(mode, DrawMode::Invisible));
        self.has_loss =
            self.has_loss || glyphs.any(|glyph| matches!(&**glyph, Glyph::Outline(outline) if self.is_lost(outline)));
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps<'a>, _: &DrawMode) {}
    fn draw_image(&mut self, _: Image<'a, '_>, _: ImageDrawProps<'a>) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(&mut self, _: f32, _: Option<SoftMask<'a>>, _: BlendMode) {}
    fn pop_transparency_group(&mut self) {}
}

/// Fails if a filled form field, a note or a drawn mark has no appearance stream, which hayro does not generate.
pub(super) fn check_annotations(page: &Page) -> Result<()> {
    let Some(annotations) = page.raw().get::<Array>("Annots") else { return Ok(()) };
    ensure!(
        !annotations.iter::<Dict>().any(|annotation| is_visible(&annotation) && is_undrawn(&annotation)),
        "a filled form field, a note, a box or another mark in the PDF has no appearance, and would be drawn blank; \
         print the PDF to a new one, or save its pages as images, such as with `pdftoppm -r 200 -png FILE page`"
    );
    Ok(())
}

fn is_visible(annotation: &Dict) -> bool {
    let has_area = annotation.get::<Rect>("Rect").is_some_and(|rect| rect.to_kurbo().area() != 0.0);
    has_area && annotation.get::<u32>("F").unwrap_or(0) & INVISIBLE == 0
}

fn is_undrawn(annotation: &Dict) -> bool {
    let appearances = annotation.get::<Dict>("AP").filter(|appearances| appearances.contains_key("N"));
    // Of several appearances, the annotation's state picks one.
    let has_appearance = || match appearances.as_ref().and_then(|appearances| appearances.get::<Object>("N")) {
        Some(Object::Dict(states)) => annotation.get::<Name>("AS").is_some_and(|state| states.contains_key(state)),
        normal => matches!(normal, Some(Object::Stream(_))),
    };
    // Some programs fill a field and leave it the appearance that it had when it was empty.
    let shows_text = || {
        let Some(stream) = appearances.as_ref().and_then(|states| states.get::<Stream>("N")) else { return false };
        let Ok(content) = stream.decoded() else { return false };
        content.windows(2).any(|operator| matches!(operator, b"Tj" | b"TJ" | b"Do"))
    };
    let field_and_parents = std::iter::successors(Some(annotation.clone()), |field| field.get::<Dict>("Parent"));
    match annotation.get::<Name>("Subtype").as_ref().map(Name::as_str) {
        Some("Widget") => match field_and_parents.take(NESTING).find_map(|field| field.get::<Object>("V")) {
            // UTF-16 starts with the bytes FE FF.
            Some(Object::String(text)) if text.as_bytes().iter().all(|byte| b"\xfe\xff\0 \t\r\n".contains(byte)) => {
                false
            }
            Some(Object::String(_)) if !annotation.contains_key("AS") => !shows_text(),
            Some(Object::Name(state)) => !matches!(state.as_str(), "" | "Off") && appearances.is_none(),
            Some(Object::Array(choices)) => choices.iter::<Object>().next().is_some() && appearances.is_none(),
            Some(Object::String(_) | Object::Stream(_)) => appearances.is_none(),
            _ => false,
        },
        Some("Square" | "Circle" | "Line" | "Polygon" | "PolyLine") => !has_appearance() && has_paint(annotation),
        Some("Highlight" | "Underline" | "StrikeOut" | "Squiggly" | "Caret") => {
            !has_appearance() && is_opaque(annotation)
        }
        Some("FreeText" | "Ink" | "Stamp" | "Redact" | "Watermark") => !has_appearance(),
        _ => false,
    }
}

/// Whether any of it covers the page.
fn is_opaque(annotation: &Dict) -> bool {
    annotation.get::<f32>("CA") != Some(0.0)
}

/// Whether a shape has a fill or an outline. CAD programs mark their text with boxes that have neither.
fn has_paint(shape: &Dict) -> bool {
    // An empty colour is transparent. Without any, a fill is left out, but an outline is black.
    let is_colored = |key: &str| shape.get::<Array>(key).map(|color| color.iter::<Object>().next().is_some());
    let in_style = shape.get::<Dict>("BS").and_then(|style| style.get::<f32>("W"));
    let width = in_style.or_else(|| shape.get::<Array>("Border")?.iter::<f32>().nth(2));
    let has_outline = width != Some(0.0) && is_colored("C") != Some(false);
    is_opaque(shape) && (has_outline || is_colored("IC") == Some(true))
}
