//! Random inputs for the test cases.

use std::ops::Deref;

use half::bf16;

use crate::{Dtype, reference};

/// A linear congruential generator, with Knuth's constants.
#[derive(Default)]
pub(super) struct Random(pub(super) u64);

impl Random {
    pub(super) fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    /// Uniform in [-`range`, `range`).
    pub(super) fn values(&mut self, len: usize, range: f32) -> Vec<f32> {
        (0..len).map(|_| self.bits().cast_signed() as f32 / 2f32.powi(31) * range).collect()
    }

    pub(super) fn keys(&mut self, len: usize) -> Vec<u64> {
        (0..len).map(|_| u64::from(self.bits()) << 32 | u64::from(self.bits())).collect()
    }

    pub(super) fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| (self.bits() >> 24) as u8).collect()
    }
}

/// A kernel's input: a slice on the host, which is uploaded to the first GPU that asks for it.
pub(super) struct Sample<T = f32> {
    host: Vec<T>,
    pub(super) storage: Dtype,
    #[cfg(feature = "cuda")]
    pub(super) uploaded: std::cell::OnceCell<crate::cuda::Buffer>,
}

impl<T> Sample<T> {
    pub(super) fn new(host: Vec<T>) -> Self {
        Self {
            host,
            storage: Dtype::F32,
            #[cfg(feature = "cuda")]
            uploaded: Default::default(),
        }
    }
}

impl Sample {
    /// Activations that a GPU stores in `storage`. The host's copy is rounded alike.
    pub(super) fn stored_as(storage: Dtype, values: Vec<f32>) -> Self {
        Self { storage, ..Self::new(if storage == Dtype::Bf16 { rounded_to_bf16(values) } else { values }) }
    }
}

impl<T> Deref for Sample<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.host
    }
}

pub(super) fn rounded_to_bf16(values: Vec<f32>) -> Vec<f32> {
    values.into_iter().map(|value| bf16::from_f32(value).to_f32()).collect()
}

/// The tokens' choices of experts, sorted by expert. Each choice is a row of the experts' product.
pub(super) struct Routing {
    pub(super) token_count: usize,
    /// [experts + 1]: each expert's first row.
    pub(super) offsets: Vec<usize>,
    /// Each row's token.
    pub(super) tokens: Sample<u32>,
    /// [tokens, top_k]: each choice's row.
    pub(super) rows: Sample<u32>,
    /// `offsets` in the type that a GPU takes.
    pub(super) gpu_offsets: Sample<u32>,
}

impl Routing {
    /// The reference for the GPU's `sort_choices`.
    pub(super) fn sorted(choices: &[u32], experts: usize, top_k: usize) -> Self {
        let mut order: Vec<usize> = (0..choices.len()).collect();
        order.sort_by_key(|&choice| choices[choice]);
        let first_row = |expert: u32| order.partition_point(|&choice| choices[choice] < expert);
        let offsets: Vec<_> = (0..=experts as u32).map(first_row).collect();
        let mut rows = vec![0; choices.len()];
        order.iter().zip(0..).for_each(|(&choice, row)| rows[choice] = row);
        Self {
            token_count: choices.len() / top_k,
            tokens: Sample::new(order.iter().map(|&choice| (choice / top_k) as u32).collect()),
            rows: Sample::new(rows),
            gpu_offsets: Sample::new(offsets.iter().map(|&offset| offset as u32).collect()),
            offsets,
        }
    }

    /// Routes by random logits, to each of which `adjust(token, expert, logit)` is applied.
    fn from_logits(
        mut random: Random,
        [tokens, experts, top_k]: [usize; 3],
        adjust: impl Fn(usize, usize, f32) -> f32,
    ) -> Self {
        let logits = random.values(tokens * experts, 1.0).into_iter().enumerate();
        let logits: Vec<_> = logits.map(|(at, logit)| adjust(at / experts, at % experts, logit)).collect();
        Self::sorted(&reference::route(&logits, experts, top_k).0, experts, top_k)
    }

    pub(super) fn even(tokens: usize, experts: usize, top_k: usize) -> Self {
        Self::from_logits(Random::default(), [tokens, experts, top_k], |_, _, logit| logit)
    }

    /// As in a trained model, some experts get several times the mean number of tokens, and some almost none.
    pub(super) fn uneven(tokens: usize, experts: usize, top_k: usize) -> Self {
        let mut random = Random::default();
        let biases = random.values(experts, 0.5);
        Self::from_logits(random, [tokens, experts, top_k], |_, expert, logit| logit + biases[expert])
    }

    /// All but one token in 16 choose expert 0, and as few as possible choose expert 1.
    pub(super) fn lopsided(tokens: usize, experts: usize, top_k: usize) -> Self {
        Self::from_logits(Random::default(), [tokens, experts, top_k], |token, expert, logit| match expert {
            0 if token % 16 == 1 => -2.0,
            0 => 2.0,
            1 => -3.0,
            _ => logit,
        })
    }

    /// Each token chooses one expert, and expert `e` gets `rows[e]` tokens, which are not neighbours.
    pub(super) fn with_rows(rows: &[usize]) -> Self {
        let mut choices: Vec<u32> = (0..).zip(rows).flat_map(|(expert, &rows)| vec![expert; rows]).collect();
        let mut random = Random::default();
        choices.sort_by_cached_key(|_| random.bits());
        Self::sorted(&choices, rows.len(), 1)
    }
}
