//! Sequences that grow a token at a time. Each layer keeps what it needs of the tokens so far.

use std::ops::Range;

use anyhow::{Result, ensure};
use vlft_data::{Batch, Sequence};
use vlft_ops::{Engine, RowIndex, Segment, Spans, Tape};

use crate::decoder::Decoder;
use crate::layers::{Capacity, Kept, Past, Placement, Sequences};
use crate::{Flow, Model, Pass, Stage};

pub struct Generation<'a> {
    decoder: &'a Decoder,
    tape: Tape,
    capacity: Capacity,
    layers: Range<usize>,
    /// For each of the layers.
    kept: Vec<Kept>,
    /// In the order in which their prompts were read.
    sequences: Vec<Growing>,
}

struct Growing {
    /// Where its tokens are kept, and where their room ends.
    places: Range<usize>,
    limit: usize,
    /// The next token's rotary position.
    position: usize,
}

impl Model {
    /// In a stage's layers.
    pub fn generation(&self, engine: &Engine, stage: &Stage, capacity: Capacity) -> Generation<'_> {
        let (decoder, layers) = (&self.network.decoder, stage.layers.clone());
        let kept = layers.clone().map(|_| Kept::default()).collect();
        Generation { decoder, tape: Tape::inference(engine), capacity, layers, kept, sequences: Vec::new() }
    }

    /// What a [`Generation`] keeps.
    pub fn generation_bytes(&self, stage: &Stage, capacity: Capacity) -> usize {
        let blocks = &self.network.decoder.blocks[stage.layers.clone()];
        blocks.iter().map(|block| block.remembered(capacity)).sum::<usize>() * size_of::<f32>()
    }
}

impl Generation<'_> {
    /// Reads [`Sequence::prompt`]s, and leaves room for `new_tokens` after each.
    pub fn read(&mut self, prompts: &Batch, flow: Flow, new_tokens: impl Iterator<Item = usize>) -> Result<Flow> {
        let (mut rows, first) = (Vec::new(), self.sequences.len());
        for (prompt, new_tokens) in prompts.sequences.iter().zip(new_tokens) {
            rows.extend(self.admit(prompt, new_tokens)?);
        }
        let (tape, rows) = (&self.tape, RowIndex::new(self.tape.engine(), rows)?);
        let sequences = RowIndex::new(tape.engine(), first..self.sequences.len())?;
        let placement = Placement { capacity: self.capacity, rows, sequences, spans: None };
        let pasts = self.kept.iter_mut().map(|kept| Past { placement: &placement, kept });
        self.decoder.advance(&Pass { tape, recomputed_layers: 0 }, prompts, flow, self.layers.clone(), pasts)
    }

    fn admit(&mut self, prompt: &Sequence, new_tokens: usize) -> Result<Range<usize>> {
        let start = self.sequences.last().map_or(0, |last| last.limit);
        let (places, limit) = (start..start + prompt.ids.len(), start + prompt.ids.len() + new_tokens);
        let Capacity { tokens, sequences } = self.capacity;
        ensure!(limit <= tokens && self.sequences.len() < sequences, "a generation was given more than it holds");
        let position = self.decoder.rope.positions(prompt).iter().flatten().max().map_or(0, |last| last + 1);
        self.sequences.push(Growing { places: places.clone(), limit, position });
        Ok(places)
    }

    /// The tokens of [`Generation::extend`], before the first layer.
    pub fn embed(&self, tokens: &[(usize, u32)]) -> Result<Flow> {
        self.decoder.look_up(self.tape.engine(), tokens.iter().map(|&(_, id)| Some(id))).map(Flow::from)
    }

    /// After the last layer: the logits that follow each sequence.
    pub fn logits(&self, flow: Flow) -> Result<Vec<Vec<f32>>> {
        self.decoder.logits(&self.tape, &flow.rows)
    }

    /// Adds a token to each of some sequences, named by their numbers.
    pub fn extend(&mut self, tokens: &[(usize, u32)], flow: Flow) -> Result<Flow> {
        let (tape, engine, mut positions) = (&self.tape, self.tape.engine(), Vec::new());
        for &(number, _) in tokens {
            let sequence = &mut self.sequences[number];
            ensure!(sequence.places.end < sequence.limit, "a sequence has outgrown its room");
            positions.push([sequence.position; 3]);
            sequence.position += 1;
            sequence.places.end += 1;
        }
        let places = tokens.iter().map(|&(number, _)| self.sequences[number].places.clone());
        let rows = RowIndex::new(engine, places.clone().map(|places| places.end - 1))?;
        let sequences = RowIndex::new(engine, tokens.iter().map(|&(number, _)| number))?;
        let placement =
            Placement { capacity: self.capacity, rows, sequences, spans: Some(Spans::new(engine, places)?) };
        let angles = Some(self.decoder.rope.angles(engine, positions.into_iter())?);
        let segments = vec![Segment::whole(1); tokens.len()];
        let sequences = Sequences { segments, causal: true, angles, tails: None };

        let mut x = flow.rows;
        for (block, kept) in self.decoder.blocks[self.layers.clone()].iter().zip(&mut self.kept) {
            x = block.forward(tape, &x, &sequences, Some(Past { placement: &placement, kept }))?;
        }
        Ok(x.into())
    }
}
