//! How a step's work is divided among the ranks.
//!
//! Data parallelism (dp) divides a step's sequences among replicas of the model, and pipeline parallelism (pp) divides
//! the layers among stages. A run uses one of the two, so either `dp_size` or `pp_size` is 1.

use std::cmp::Reverse;

use crate::config::Parallel;

#[derive(Clone, Copy, Debug)]
pub(crate) struct ParallelDims {
    pub(crate) dp_rank: usize,
    pub(crate) dp_size: usize,
    /// In a pipeline this is also the rank.
    pub(crate) pp_rank: usize,
    pub(crate) pp_size: usize,
    /// How many stages, from the first, load the vision tower. A tower that is trained stays on the first stage.
    tower_stages: usize,
}

impl ParallelDims {
    pub(crate) fn new(parallel: Parallel, rank: usize, ranks: usize, trains_tower: bool) -> Self {
        let pp_size = if parallel == Parallel::Pipeline { ranks } else { 1 };
        let tower_stages = if trains_tower { 1 } else { pp_size };
        Self { dp_rank: rank / pp_size, dp_size: ranks / pp_size, pp_rank: rank % pp_size, pp_size, tower_stages }
    }

    pub(crate) fn is_first(self) -> bool {
        self.pp_rank == 0
    }

    pub(crate) fn is_last(self) -> bool {
        self.pp_rank + 1 == self.pp_size
    }

    pub(crate) fn has_tower(self) -> bool {
        self.pp_rank < self.tower_stages
    }

    /// Assigns each micro-batch's images to the stage with the least work so far. `loads` is each stage's decoder work,
    /// and `batches` each micro-batch's vision work. Stage 0 encodes the first, as it would otherwise wait idle for it.
    pub(crate) fn encoders(self, mut loads: Vec<usize>, batches: impl Iterator<Item = usize>) -> Vec<usize> {
        let choose = |(number, work)| {
            let pp_rank = (0..self.tower_stages).filter(|_| number > 0).min_by_key(|&stage| loads[stage]).unwrap_or(0);
            loads[pp_rank] += work;
            pp_rank
        };
        batches.enumerate().map(choose).collect()
    }

    /// The most micro-batches that wait for their backward pass here: one for this stage, one for each later stage to
    /// work on meanwhile, and one to spare, as batches differ in length.
    pub(crate) fn in_flight(self) -> usize {
        if self.is_last() { 1 } else { self.pp_size - self.pp_rank + 1 }
    }

    /// How many micro-batches ahead this stage encodes images: as far as the first stage can be ahead of it.
    pub(crate) fn lookahead(self) -> usize {
        self.pp_size
    }

    /// Each replica's items, in their order. Longest first, each item goes to the replica with the fewest tokens.
    pub(crate) fn balance<T>(self, items: Vec<T>, tokens: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
        let mut longest_first = Vec::from_iter(0..items.len());
        longest_first.sort_by_key(|&item| Reverse(tokens(&items[item])));
        let mut loads = vec![0; self.dp_size];
        let mut assignments = vec![0; items.len()];
        for item in longest_first {
            assignments[item] = (0..self.dp_size).min_by_key(|&dp_rank| loads[dp_rank]).unwrap_or(0);
            loads[assignments[item]] += tokens(&items[item]);
        }
        let mut shares: Vec<_> = loads.iter().map(|_| Vec::new()).collect();
        items.into_iter().zip(assignments).for_each(|(item, dp_rank)| shares[dp_rank].push(item));
        shares
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_are_balanced_by_their_tokens_and_not_by_their_number() {
        let balance = |ranks, tokens: &[usize]| {
            ParallelDims::new(Parallel::Data, 0, ranks, false).balance(tokens.to_vec(), |&n| n)
        };
        assert_eq!(balance(2, &[10, 90, 30, 20, 40]), [vec![10, 90], vec![30, 20, 40]]);
        assert_eq!(balance(3, &[5, 7]), [vec![7], vec![5], vec![]]);
        assert_eq!(balance(1, &[5, 7, 6]), [[5, 7, 6]]);
    }

    #[test]
    fn images_go_to_the_stage_with_the_least_work_unless_the_tower_is_trained() {
        let encoders = |loads: [usize; 2], trains_tower| {
            ParallelDims::new(Parallel::Pipeline, 0, 2, trains_tower).encoders(loads.into(), [10; 4].into_iter())
        };
        assert_eq!(encoders([50, 51], false), [0, 1, 0, 1]);
        assert_eq!(encoders([50, 10], false), [0, 1, 1, 1]);
        assert_eq!(encoders([50, 10], true), [0; 4]);
    }
}
