//! Which part of a step falls to which rank.
//!
//! The ranks form lanes of stages. A lane takes a share of the sequences, and a stage a share of the layers. Data mode
//! has a lane for each rank, a pipeline has one lane with a stage for each, and a single process is either.

use std::cmp::Reverse;

use crate::config::Parallel;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Seat {
    pub(crate) lane: usize,
    pub(crate) lanes: usize,
    /// In a pipeline this is also the rank.
    pub(crate) position: usize,
    pub(crate) stages: usize,
    /// The first so many stages share the images. A tower that is trained stays on the first.
    encoders: usize,
}

impl Seat {
    pub(crate) fn new(parallel: Parallel, rank: usize, ranks: usize, trains_tower: bool) -> Self {
        let stages = if parallel == Parallel::Pipeline { ranks } else { 1 };
        let encoders = if trains_tower { 1 } else { stages };
        Self { lane: rank / stages, lanes: ranks / stages, position: rank % stages, stages, encoders }
    }

    pub(crate) fn is_first(self) -> bool {
        self.position == 0
    }

    pub(crate) fn is_last(self) -> bool {
        self.position + 1 == self.stages
    }

    pub(crate) fn has_tower(self) -> bool {
        self.position < self.encoders
    }

    /// For each batch, the position of the stage that encodes its images: the one with the least work so far. `loads`
    /// is the other work of each. The first batch stays with the first stage, which could only wait for it.
    pub(crate) fn encoders(self, mut loads: Vec<usize>, batches: impl Iterator<Item = usize>) -> Vec<usize> {
        let choose = |(number, work)| {
            let position = (0..self.encoders).filter(|_| number > 0).min_by_key(|&own| loads[own]).unwrap_or(0);
            loads[position] += work;
            position
        };
        batches.enumerate().map(choose).collect()
    }

    /// The most batches whose backward pass it still owes: one for itself, one for each later stage to work on
    /// meanwhile, and one to spare, as batches differ in length.
    pub(crate) fn in_flight(self) -> usize {
        if self.is_last() { 1 } else { self.stages - self.position + 1 }
    }

    /// How many batches ahead of its own it encodes images: as far as the first stage can be ahead of it.
    pub(crate) fn lead(self) -> usize {
        self.stages
    }

    /// Each lane's items, in their order. The longest is dealt first, and each to the lane with the fewest tokens.
    pub(crate) fn deal<T>(self, items: Vec<T>, tokens: impl Fn(&T) -> usize) -> Vec<Vec<T>> {
        let mut longest_first = Vec::from_iter(0..items.len());
        longest_first.sort_by_key(|&item| Reverse(tokens(&items[item])));
        let (mut loads, mut lanes) = (vec![0; self.lanes], vec![0; items.len()]);
        for item in longest_first {
            lanes[item] = (0..self.lanes).min_by_key(|&lane| loads[lane]).unwrap_or(0);
            loads[lanes[item]] += tokens(&items[item]);
        }
        let mut hands: Vec<_> = loads.iter().map(|_| Vec::new()).collect();
        items.into_iter().zip(lanes).for_each(|(item, lane)| hands[lane].push(item));
        hands
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sequences_are_dealt_by_their_tokens_and_not_by_their_number() {
        let deal = |ranks, tokens: &[usize]| Seat::new(Parallel::Data, 0, ranks, false).deal(tokens.to_vec(), |&n| n);
        assert_eq!(deal(2, &[10, 90, 30, 20, 40]), [vec![10, 90], vec![30, 20, 40]]);
        assert_eq!(deal(3, &[5, 7]), [vec![7], vec![5], vec![]]);
        assert_eq!(deal(1, &[5, 7, 6]), [[5, 7, 6]]);
    }

    #[test]
    fn images_go_to_the_stage_with_the_least_work_unless_the_tower_is_trained() {
        let encoders = |loads: [usize; 2], trains_tower| {
            Seat::new(Parallel::Pipeline, 0, 2, trains_tower).encoders(loads.into(), [10; 4].into_iter())
        };
        assert_eq!(encoders([50, 51], false), [0, 1, 0, 1]);
        assert_eq!(encoders([50, 10], false), [0, 1, 1, 1]);
        assert_eq!(encoders([50, 10], true), [0; 4]);
    }
}
