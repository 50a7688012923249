//! How the rows of a pass divide into sequences, and each row's position.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use vlft_data::MicroBatch;
use vlft_ops::{Engine, RotaryEmbedding, RowIndex, Segment, Tape, Var};

use super::{Position, Rope};

#[derive(Clone)]
pub(crate) struct Sequences {
    pub(crate) segments: Vec<Segment>,
    pub(crate) causal: bool,
    /// The rows of each image tile.
    pub(crate) tile_rows: Vec<Range<usize>>,
    /// Of all rows.
    key_positions: Rc<Positions>,
    /// Of the rows that need an output.
    query_positions: Rc<Positions>,
    /// The rows that need an output, unless all do.
    tails: Option<RowIndex>,
}

struct Positions {
    by_row: Vec<Position>,
    /// Layers with the same RoPE share one table.
    tables: RefCell<Vec<(Rope, RotaryEmbedding)>>,
}

impl Positions {
    fn new(by_row: Vec<Position>) -> Rc<Self> {
        Rc::new(Self { by_row, tables: RefCell::default() })
    }

    fn table(&self, engine: &Engine, rope: &Rope) -> Result<RotaryEmbedding> {
        let mut tables = self.tables.borrow_mut();
        if let Some((_, table)) = tables.iter().find(|(known, _)| known == rope) {
            return Ok(table.clone());
        }
        let table = rope.table(engine, &self.by_row)?;
        tables.push((rope.clone(), table.clone()));
        Ok(table)
    }
}

impl Sequences {
    /// Sequences in which every row attends to every other. `positions` may be empty where there is no RoPE.
    pub(crate) fn bidirectional(lengths: impl IntoIterator<Item = usize>, positions: Vec<Position>) -> Self {
        let segments = lengths.into_iter().map(Segment::whole).collect();
        let key_positions = Positions::new(positions);
        let query_positions = key_positions.clone();
        Self { segments, causal: false, tile_rows: Vec::new(), key_positions, query_positions, tails: None }
    }

    pub(crate) fn causal(batch: &MicroBatch, positions: Vec<Position>) -> Self {
        let lengths = batch.sequences.iter().map(|sequence| sequence.ids.len());
        Self { causal: true, tile_rows: Self::tile_rows(batch).collect(), ..Self::bidirectional(lengths, positions) }
    }

    /// The same rows, divided into sequences of other lengths.
    pub(crate) fn with_lengths(&self, lengths: impl IntoIterator<Item = usize>) -> Self {
        Self { segments: lengths.into_iter().map(Segment::whole).collect(), ..self.clone() }
    }

    /// For the last layers, whose output is needed only in each [`vlft_data::Sequence::tail`].
    pub(crate) fn with_tails_only(&self, engine: &Engine, batch: &MicroBatch) -> Result<Self> {
        let rows =
            Vec::from_iter(batch.placed().flat_map(|(first, sequence)| sequence.tail().map(move |at| first + at)));
        let segments =
            batch.sequences.iter().map(|sequence| Segment { queries: sequence.tail().len(), keys: sequence.ids.len() });
        Ok(Self {
            segments: segments.collect(),
            query_positions: Positions::new(rows.iter().map(|&row| self.key_positions.by_row[row]).collect()),
            tails: Some(RowIndex::new(engine, rows)?),
            ..self.clone()
        })
    }

    pub(crate) fn tile_rows(batch: &MicroBatch) -> impl Iterator<Item = Range<usize>> {
        batch.placed().flat_map(|(first, sequence)| {
            sequence.tiles.iter().map(move |tile| first + tile.start..first + tile.start + tile.tokens())
        })
    }

    /// RoPE's tables for the queries and for the keys.
    pub(crate) fn rotary(&self, engine: &Engine, rope: &Rope) -> Result<[RotaryEmbedding; 2]> {
        Ok([self.query_positions.table(engine, rope)?, self.key_positions.table(engine, rope)?])
    }

    pub(crate) fn needs_all_rows(&self) -> bool {
        self.tails.is_none()
    }

    /// The rows of `x` that need an output. An earlier layer may have left only those.
    pub(crate) fn output_rows(&self, tape: &Tape, x: &Var) -> Result<Var> {
        let tails = self.tails.as_ref().filter(|_| x.rows() == self.key_positions.by_row.len());
        tails.map_or_else(|| Ok(x.clone()), |rows| tape.select_rows(x, rows))
    }
}
