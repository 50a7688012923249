//! The metrics as TensorBoard's scalar events: protocol buffers in TFRecord frames.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use vlft_weights::files;

use super::{Event, Validation};
use crate::scoring::Scores;

const FOLDER: &str = "tensorboard";
const PREFIX: &str = "events.out.tfevents.";
const SUFFIX: &str = ".vlft";

/// The first byte of a protocol buffer's field: its number and its wire type.
const fn tag(field: u8, wire_type: u8) -> u8 {
    field << 3 | wire_type
}
const VARINT: u8 = 0;
const EIGHT_BYTES: u8 = 1;
const DELIMITED: u8 = 2;
const FOUR_BYTES: u8 = 5;

pub(super) struct TensorBoard(File);

impl TensorBoard {
    /// Replaces the file from before a resume, so that no step appears twice. A new name makes TensorBoard reload it.
    pub(super) fn create(output: &Path, history: &[Event]) -> Result<Self> {
        let folder = output.join(FOLDER);
        super::remove_files(&folder, |name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))?;
        files::create_folder(&folder)?;
        let path = folder.join(format!("{PREFIX}{:.0}.{}{SUFFIX}", now().floor(), std::process::id()));
        let seconds = |event: &Event| if let Event::Step(step) = event { step.seconds } else { 0.0 };
        let mut time = now() - history.iter().map(seconds).sum::<f64>();
        let mut bytes = record(time, 0, &delimited(3, b"brain.Event:2"));
        for event in history {
            time += seconds(event);
            bytes.extend(summary(time, event));
        }
        let file = File::create(&path).and_then(|mut file| file.write_all(&bytes).map(|()| file));
        file.map(Self).with_context(|| format!("cannot write {}", path.display()))
    }

    pub(super) fn log(&mut self, event: &Event) -> Result<()> {
        self.0.write_all(&summary(now(), event)).context("cannot write TensorBoard's events")
    }
}

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// `Event.summary` is field 5. It repeats `Value` as field 1, whose tag and number are fields 1 and 2.
fn summary(time: f64, event: &Event) -> Vec<u8> {
    let mut totals = Vec::new();
    let (section, step, scalars) = match event {
        Event::Step(step) => {
            let scalars = [("loss", step.loss), ("grad_norm", step.grad_norm), ("learning_rate", step.learning_rate)];
            ("train", step.step, [&scalars[..], &[("tokens_per_second", step.tokens_per_second())]].concat())
        }
        Event::Eval(Validation { step, loss, scores }) => {
            totals.extend(scores.iter().flat_map(Scores::all).filter(|(metric, _)| !metric.is_field()));
            let totals = totals.iter().map(|(metric, score)| (metric.names().1, *score));
            ("eval", *step, [("loss", *loss)].into_iter().chain(totals).collect())
        }
        Event::Start { .. } | Event::End { .. } => return Vec::new(),
    };
    let values = scalars.into_iter().flat_map(|(name, value)| {
        let name = format!("{section}/{}", name.replace(' ', "_"));
        let number = (value as f32).to_le_bytes();
        delimited(1, &[&delimited(1, name.as_bytes())[..], &[tag(2, FOUR_BYTES)], &number].concat())
    });
    record(time, step, &delimited(5, &values.collect::<Vec<_>>()))
}

/// An `Event`, whose time and step are fields 1 and 2, framed by its length and two masked CRC-32C checksums.
fn record(time: f64, step: usize, content: &[u8]) -> Vec<u8> {
    let event = [&[tag(1, EIGHT_BYTES)][..], &time.to_le_bytes(), &[tag(2, VARINT)], &varint(step), content].concat();
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (event.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), &event, &checksum(&event)].concat()
}

fn delimited(field: u8, content: &[u8]) -> Vec<u8> {
    [&[tag(field, DELIMITED)][..], &varint(content.len()), content].concat()
}

/// Seven bits to a byte, lowest first. A high bit says that more follow.
fn varint(number: usize) -> Vec<u8> {
    if number < 0x80 { vec![number as u8] } else { [vec![number as u8 | 0x80], varint(number >> 7)].concat() }
}
