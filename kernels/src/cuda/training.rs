//! The loss, the greedy token, the gradient's norm and AdamW. Totals stay on the device, so that one download serves a
//! whole step.
//!
//! An adapter has hundreds of small tensors. One launch takes them all, from a table.

use super::launch::{Argument, Launch, THREADS};
use super::{Buffer, Gpu, Result, View, ViewMut};
use crate::AdamW;

/// A trained tensor, with its gradient, AdamW's two moments, and the settings of its next update.
pub struct Parameter<'a> {
    pub update: AdamW,
    pub gradient: View<'a>,
    pub weights: ViewMut<'a>,
    pub moments: [ViewMut<'a>; 2],
}

/// Encodes as `Table` in `training.cu`.
struct Table {
    entries: Buffer<u64>,
    count: usize,
    blocks: usize,
    traffic: usize,
}

impl Argument for Table {
    fn encode(&self, words: &mut Vec<u64>) {
        (self.entries.view(), self.count).encode(words);
    }

    fn traffic(&self) -> usize {
        self.traffic
    }
}

impl Argument for AdamW {
    fn encode(&self, words: &mut Vec<u64>) {
        let [beta1, beta2] = Self::BETAS;
        let corrections = self.bias_corrections();
        let factors = [
            1.0 - beta1,
            beta2,
            1.0 - beta2,
            corrections[1].sqrt(),
            Self::EPSILON,
            1.0 - self.learning_rate * self.weight_decay,
            self.learning_rate / corrections[0],
        ];
        factors.map(|factor| factor as f32).encode(words);
    }
}

impl Gpu {
    /// Writes each row's loss, and replaces `logits`, [labels, vocabulary], by its gradient, as [`crate::Cpu::cross_entropy`].
    pub fn cross_entropy(
        &self,
        logits: ViewMut,
        labels: View<u32>,
        soft_cap: Option<f32>,
        losses: ViewMut<f64>,
    ) -> Result<()> {
        assert_eq!(labels.len, losses.len);
        let rows = labels.len;
        let vocabulary = logits.view().width(rows);
        let launch = Launch::per_row("cross_entropy", rows, vocabulary);
        self.launch(launch, &[&logits, &(labels, vocabulary), &soft_cap.unwrap_or(0.0), &rows, &losses])
    }

    /// Writes each row's first column with the largest logit, and that column's log-probability.
    pub fn most_likely(&self, logits: View, columns: ViewMut, logprobs: ViewMut) -> Result<()> {
        assert_eq!(columns.len, logprobs.len);
        let rows = columns.len;
        let vocabulary = logits.width(rows);
        let launch = Launch::per_row("most_likely", rows, vocabulary);
        self.launch(launch, &[&logits, &rows, &vocabulary, &columns.blank(), &logprobs.blank()])
    }

    /// Adds the sum of the squares of all values to `total`.
    pub fn sum_of_squares(&self, tensors: &[View], total: ViewMut<f64>) -> Result<()> {
        let table = self.table("partial_squares", tensors.iter().map(|&values| (values.len, values)))?;
        let mut sums = self.allocate(table.blocks)?;
        self.launch(Launch::new("partial_squares", table.blocks, THREADS), &[&table, &sums.blank()])?;
        self.add_to_total(sums.view(), total)
    }

    /// Updates each parameter's weights and moments. `squares` and `max_norm` are those of [`crate::Clipping`].
    pub fn adamw(&self, parameters: Vec<Parameter>, squares: View<f64>, max_norm: f64) -> Result<()> {
        assert_eq!(squares.len, 1);
        let entries = parameters.into_iter().map(|Parameter { update, gradient, weights, moments }| {
            assert_eq!([weights.len, moments[0].len, moments[1].len], [gradient.len; 3]);
            (gradient.len, (update, gradient, weights, moments))
        });
        let table = self.table("adamw", entries)?;
        self.launch(Launch::new("adamw", table.blocks, THREADS), &[&table, &squares, &(max_norm as f32)])
    }

    /// Uploads a table with an entry for each tensor, given as its length and the fields that `kernel` takes.
    fn table(&self, kernel: &str, tensors: impl Iterator<Item = (usize, impl Argument)>) -> Result<Table> {
        let values_per_block = self.tiling(kernel)?.cols;
        let mut words = Vec::new();
        let mut count = 0;
        let mut blocks = 0;
        let mut traffic = 0;
        for (len, fields) in tensors {
            traffic += fields.traffic();
            (blocks as u64, len as u64, fields).encode(&mut words);
            count += 1;
            blocks += len.div_ceil(values_per_block);
        }
        Ok(Table { entries: self.upload(&words)?, count, blocks, traffic })
    }

    fn add_to_total(&self, terms: View, total: ViewMut<f64>) -> Result<()> {
        assert_eq!(total.len, 1);
        self.launch(Launch::new("add_to_total", 1, THREADS), &[&terms, &(terms.len as u64), &total, &total.blank])
    }
}
