//! Sparse attention's indexer.

use super::launch::{Argument, Either, Launch, THREADS};
use super::{Buffer, Gpu, Result, View};
use crate::{IndexedSequence, Indexer, IndexerInputs, SelectedKeys};

/// The most queries in a launch, so that their scores take memory in proportion to the keys alone.
const LAUNCH_QUERIES: usize = 1024;

/// Encodes as `SelectedKeys` in `attention.cuh`.
pub(super) struct UploadedSelection(Option<(Buffer<u32>, [usize; 3])>);

impl Argument for UploadedSelection {
    fn encode(&self, words: &mut Vec<u64>) {
        let (bits, sizes) = self.0.as_ref().map(|(bits, sizes)| (bits.view(), *sizes)).unzip();
        (bits, sizes.unwrap_or_default()).encode(words);
    }
}

impl Gpu {
    /// Waits for the device. Only the position biases must be `f32`.
    pub fn select_keys(&self, problem: &Indexer, inputs: IndexerInputs<View>) -> Result<SelectedKeys> {
        let Indexer { heads, head_dim, pool_size, budget, .. } = *problem;
        let IndexerInputs { q, weights, keys, gates, position_biases } = inputs;
        let words = problem.words();
        assert!(weights.len == problem.queries() * heads && q.len == weights.len * head_dim);
        assert!(keys.len == gates.len && position_biases.len == pool_size * head_dim);
        let mut bits = self.allocate::<u32>(problem.queries() * words)?;
        let mut first_row = 0;
        for &IndexedSequence { first_key, segment } in &problem.sequences {
            let count = (segment.keys / pool_size).max(1);
            let own = first_key * head_dim..(first_key + segment.keys / pool_size * pool_size) * head_dim;
            let [keys, gates] = [keys, gates].map(|all| Either(all.slice(own.clone())));
            let sizes = [heads, head_dim, pool_size, budget, count, words];
            let mut pools = self.allocate::<f32>(count * head_dim)?;
            let launch = Launch::per_value("pool_keys", own.len() / pool_size);
            self.launch(launch, &[&sizes, &keys, &gates, &position_biases, &pools.blank()])?;
            for first in (0..segment.queries).step_by(LAUNCH_QUERIES) {
                let rows = first_row + first..first_row + segment.queries.min(first + LAUNCH_QUERIES);
                let of_rows = |width: usize| rows.start * width..rows.end * width;
                let [q, weights] = [q.slice(of_rows(heads * head_dim)), weights.slice(of_rows(heads))].map(Either);
                let position = segment.keys - segment.queries + first;
                let mut scores = self.allocate::<f32>(rows.len() * count)?;
                let launch =
                    Launch::new("select_pools", rows.len(), THREADS).product([rows.len() * heads, head_dim, count]);
                let bits = bits.blank().slice(of_rows(words));
                self.launch(launch, &[&sizes, &q, &weights, &pools.view(), &position, &scores.blank(), &bits])?;
            }
            first_row += segment.queries;
        }
        Ok(problem.selection(self.download(bits.view())?))
    }

    pub(super) fn upload_selection(
        &self,
        selected: Option<&SelectedKeys>,
        queries: usize,
    ) -> Result<UploadedSelection> {
        let Some(&SelectedKeys { pool_size, words, ref bits }) = selected else { return Ok(UploadedSelection(None)) };
        assert_eq!(bits.len(), queries * words);
        Ok(UploadedSelection(Some((self.upload(bits)?, [pool_size, words, queries]))))
    }
}
