//! The losses of some examples, summed over their micro-batches and over the ranks.

use std::collections::BTreeMap;

use anyhow::Result;
use vlft_ops::{Engine, Scalar, TokenLosses};

use crate::distributed::ProcessGroup;

/// Sums over the batches whose loss this rank computed. [`Totals::of_group`] adds up all ranks'.
#[derive(Default)]
pub(crate) struct Totals {
    /// The summed loss and the supervised tokens of each example, by its number.
    examples: BTreeMap<usize, (f64, usize)>,
    /// The losses that are still on the device, and the number of each one's example.
    pub(super) unread: Vec<TokenLosses>,
    pub(super) owners: Vec<usize>,
    pub(crate) tokens: usize,
    /// Among several ranks, the first whose loss is not finite.
    diverged_rank: Option<usize>,
}

impl Totals {
    /// Call [`Totals::read`] first.
    pub(crate) fn mean_loss(&self) -> f64 {
        assert!(self.unread.is_empty());
        self.examples.values().map(|(loss, _)| loss).sum::<f64>() / self.supervised_tokens() as f64
    }

    pub(crate) fn supervised_tokens(&self) -> usize {
        self.examples.values().map(|(_, tokens)| tokens).sum()
    }

    /// Each example's mean loss, in order.
    pub(crate) fn example_losses(&self) -> Vec<f32> {
        self.examples.values().map(|&(loss, tokens)| (loss / tokens as f64) as f32).collect()
    }

    /// Reads the losses from the device, and with the same wait the `others`, whose values it returns.
    pub(crate) fn read<const N: usize>(&mut self, engine: &Engine, others: [&Scalar; N]) -> Result<[f64; N]> {
        let values = engine.read(&others, &std::mem::take(&mut self.unread))?;
        for (example, &loss) in std::mem::take(&mut self.owners).into_iter().zip(&values[N..]) {
            self.add(example, loss, 1);
        }
        Ok(std::array::from_fn(|index| values[index]))
    }

    fn add(&mut self, example: usize, loss: f64, tokens: usize) {
        let sums = self.examples.entry(example).or_default();
        *sums = (sums.0 + loss, sums.1 + tokens);
    }

    /// " on rank N", for a message about a loss that is not finite. Empty for a single process.
    pub(crate) fn diverged_rank_suffix(&self) -> String {
        self.diverged_rank.map_or_else(String::new, |rank| format!(" on rank {rank}"))
    }

    pub(crate) fn of_group(mut self, group: &ProcessGroup, engine: &Engine) -> Result<Self> {
        if group.ranks() == 1 {
            return Ok(self);
        }
        self.read(engine, [])?;
        // As bits, since JSON has no NaN.
        let own =
            Vec::from_iter(self.examples.iter().map(|(&example, &(loss, tokens))| (example, loss.to_bits(), tokens)));
        let mut sum = Self::default();
        for (rank, (examples, tokens)) in group.all_gather((own, self.tokens))?.into_iter().enumerate() {
            sum.tokens += tokens;
            for (example, loss, tokens) in examples {
                sum.add(example, f64::from_bits(loss), tokens);
                sum.diverged_rank = sum.diverged_rank.or((!f64::from_bits(loss).is_finite()).then_some(rank));
            }
        }
        Ok(sum)
    }
}
