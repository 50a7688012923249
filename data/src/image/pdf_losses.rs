//! What hayro would leave out of a page without a word.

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
const UNSEEN: u32 = (1 << 1) | (1 << 5);

/// hayro's own fonts that stood in for ones that the PDF does not embed. They have only Western letters.
#[derive(Default)]
pub(super) struct Substitutes(Arc<Mutex<Vec<FontData>>>);

impl Substitutes {
    /// Settings under which each is noted.
    pub(super) fn noting(&self) -> InterpreterSettings {
        let noted = self.0.clone();
        let settings = InterpreterSettings::default();
        let resolve = settings.font_resolver.clone();
        InterpreterSettings {
            font_resolver: Arc::new(move |query| {
                resolve(query)
                    .inspect(|(font, _)| noted.lock().unwrap_or_else(PoisonError::into_inner).push(font.clone()))
            }),
            ..settings
        }
    }

    /// Of a page that has been drawn under those settings.
    pub(super) fn check(&self, page: &Page) -> Result<()> {
        let fonts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if fonts.is_empty() {
            return Ok(());
        }
        let cache = InterpreterCache::new();
        let area = page.intersected_crop_box().to_kurbo();
        let mut context = Context::new(Affine::IDENTITY, area, &cache, page.xref(), InterpreterSettings::default());
        let mut proofreader = Proofreader { substitutes: &fonts, has_loss: false };
        interpret_page(page, &mut context, &mut proofreader);
        ensure!(
            !proofreader.has_loss,
            "the PDF has text in a font that it does not embed, and that cannot be drawn; save it with its fonts \
             embedded, or save its pages as images"
        );
        Ok(())
    }
}

/// Draws nothing, and looks at each letter that would be seen: a scan's hidden text does not count.
struct Proofreader<'a> {
    substitutes: &'a [FontData],
    has_loss: bool,
}

impl Proofreader<'_> {
    fn is_lost(&self, glyph: &OutlineGlyph) -> bool {
        let letter = glyph.as_unicode().and_then(|text| match text {
            BfString::Char(letter) => Some(letter),
            BfString::String(text) => text.chars().next(),
        });
        let is_left_blank = |letter: char| has_ink(letter) && glyph.outline().elements().is_empty();
        // hayro gives no data for a simple font's substitute. In a composite font's, where it finds no glyph for a
        // letter, it takes whichever has the same number.
        let Some(embedded) = glyph.font_data() else { return letter.is_some_and(is_left_blank) };
        let is_other_script = |letter: char| letter.is_alphabetic() && ('\u{370}'..'\u{fb00}').contains(&letter);
        self.substitutes.iter().any(|font| (**font).as_ref() == (*embedded.data).as_ref())
            && letter.is_none_or(|letter| is_other_script(letter) || is_left_blank(letter))
    }
}

fn has_ink(letter: char) -> bool {
    let is_format = matches!(letter, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}' | '\u{fffd}');
    !(letter.is_whitespace() || letter.is_control() || is_format)
}

impl<'a> Device<'a> for Proofreader<'_> {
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

/// A viewer makes up the appearance of a filled field or a note that has none. hayro does not.
pub(super) fn check_annotations(page: &Page) -> Result<()> {
    let Some(annotations) = page.raw().get::<Array>("Annots") else { return Ok(()) };
    ensure!(
        !annotations.iter::<Dict>().any(|annotation| is_seen(&annotation) && is_undrawn(&annotation)),
        "a filled form field or a note in the PDF has no appearance, and would be drawn blank; print the PDF to a new \
         one, or save its pages as images"
    );
    Ok(())
}

fn is_seen(annotation: &Dict) -> bool {
    let has_area = annotation.get::<Rect>("Rect").is_some_and(|rect| rect.to_kurbo().area() != 0.0);
    has_area && annotation.get::<u32>("F").unwrap_or(0) & UNSEEN == 0
}

fn is_undrawn(annotation: &Dict) -> bool {
    let appearances = annotation.get::<Dict>("AP").filter(|appearances| appearances.contains_key("N"));
    // Some programs fill a field and leave it the appearance that it had when it was empty.
    let shows_text = || {
        let Some(stream) = appearances.as_ref().and_then(|states| states.get::<Stream>("N")) else { return false };
        let Ok(content) = stream.decoded() else { return false };
        content.windows(2).any(|operator| matches!(operator, b"Tj" | b"TJ" | b"Do"))
    };
    let lineage = std::iter::successors(Some(annotation.clone()), |field| field.get::<Dict>("Parent"));
    match annotation.get::<Name>("Subtype").as_ref().map(Name::as_str) {
        Some("Widget") => match lineage.take(NESTING).find_map(|field| field.get::<Object>("V")) {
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
        Some("FreeText" | "Ink" | "Stamp") => appearances.is_none(),
        _ => false,
    }
}
