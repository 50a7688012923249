//! Made-up inputs, on both the host and the device.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::cuda::weights::Format;
use crate::cuda::{Buffer, Gpu, Result, View, ViewMut};
use crate::format::affine::Coding;
use crate::format::{self, nf4};
use crate::{Dtype, Elements, Matrix, reference};

/// A linear congruential generator, with Knuth's constants.
#[derive(Default)]
pub(in crate::cuda) struct Random(u64);

impl Random {
    pub(super) fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 32) as u32
    }

    /// Uniform in [-`size`, `size`).
    pub(super) fn values(&mut self, len: usize, size: f32) -> Vec<f32> {
        (0..len).map(|_| self.bits().cast_signed() as f32 / 2f32.powi(31) * size).collect()
    }

    pub(super) fn keys(&mut self, len: usize) -> Vec<u64> {
        (0..len).map(|_| u64::from(self.bits()) << 32 | u64::from(self.bits())).collect()
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| (self.bits() >> 24) as u8).collect()
    }
}

pub(super) struct Sample<T = f32> {
    pub(super) host: Vec<T>,
    device: Buffer<T>,
}

impl<T: Pod> Sample<T> {
    pub(super) fn new(gpu: &Gpu, host: Vec<T>) -> Result<Self> {
        Ok(Self { device: gpu.upload(&host)?, host })
    }

    pub(super) fn view(&self) -> View<'_, T> {
        self.device.view()
    }
}

impl Sample {
    /// Activations, which are first rounded to the type that they are stored in.
    pub(super) fn stored_as(gpu: &Gpu, dtype: Dtype, host: Vec<f32>) -> Result<Self> {
        if dtype == Dtype::F32 {
            return Self::new(gpu, host);
        }
        let rounded: Vec<_> = host.into_iter().map(bf16::from_f32).collect();
        let mut device = gpu.allocate_in(dtype, rounded.len())?;
        gpu.write(&rounded, ViewMut::new(device.blank().address, rounded.len()))?;
        Ok(Self { host: rounded.into_iter().map(bf16::to_f32).collect(), device })
    }

    pub(super) fn view_mut(&mut self) -> ViewMut<'_> {
        self.device.view_mut()
    }
}

/// Stored weights on the host.
pub(in crate::cuda) struct Stack {
    /// [matrices, rows, cols]
    pub(super) shape: [usize; 3],
    values: Values,
}

enum Values {
    F32(Vec<f32>),
    Bf16(Vec<bf16>),
    F16(Vec<f16>),
    Fp8(Vec<u8>, Vec<f32>, [usize; 2]),
    Nf4(Vec<u8>, Vec<f32>),
    Grouped(format::Sample),
}

impl Stack {
    /// `block` is FP8's, and its columns are a group of integers.
    pub(in crate::cuda) fn new(format: Format, shape: [usize; 3], block: [usize; 2]) -> Self {
        let [count, rows, cols] = shape;
        let len = shape.iter().product();
        let mut random = Random(len as u64);
        let blocks = usize::div_ceil(len, nf4::BLOCK);
        let values = match format {
            Format::F32 => Values::F32(random.values(len, 1.0)),
            Format::Bf16 => Values::Bf16(random.values(len, 1.0).into_iter().map(bf16::from_f32).collect()),
            Format::F16 => Values::F16(random.values(len, 1.0).into_iter().map(f16::from_f32).collect()),
            Format::Fp8 => {
                let numbers = random.bytes(len).into_iter().map(|code| code - u8::from(code & 0x7f == 0x7f)).collect();
                let scales = random.values(count * rows.div_ceil(block[0]) * cols.div_ceil(block[1]), 0.01);
                Values::Fp8(numbers, scales, block)
            }
            Format::Nf4 => Values::Nf4(random.bytes(blocks * nf4::BLOCK_BYTES), random.values(blocks, 1.0)),
            Format::Int4 => {
                return Self::grouped(shape, |all| format::Sample::affine(4, block[1], Coding::ZeroPoint, all));
            }
            Format::Int8 => {
                return Self::grouped(shape, |all| format::Sample::affine(8, block[1], Coding::Bf16Bias, all));
            }
            Format::Fp4 => return Self::grouped(shape, format::Sample::fp4),
        };
        Self { shape, values }
    }

    /// `sample` takes the rows and columns of the whole stack.
    pub(in crate::cuda) fn grouped(shape: [usize; 3], sample: impl FnOnce([usize; 2]) -> format::Sample) -> Self {
        Self { shape, values: Values::Grouped(sample([shape[0] * shape[1], shape[2]])) }
    }

    pub(super) fn elements(&self) -> Elements<'_> {
        match &self.values {
            Values::F32(values) => Elements::F32(values),
            Values::Bf16(values) => Elements::Bf16(values),
            Values::F16(values) => Elements::F16(values),
            Values::Fp8(codes, scales, block) => Elements::Fp8 { codes, scales, block: *block },
            Values::Nf4(codes, scales) => Elements::Nf4 { codes, scales },
            Values::Grouped(sample) => sample.elements(),
        }
    }

    /// As [`Gpu::place`] understands the stack.
    pub(super) fn matrix(&self, index: usize) -> Matrix<'_> {
        let [count, rows, cols] = self.shape;
        match self.elements() {
            Elements::Fp8 { codes, scales, block } => {
                let codes = &codes[index * rows * cols..];
                let scales = &scales[index * scales.len() / count..];
                Matrix::new(Elements::Fp8 { codes, scales, block }, rows, cols)
            }
            elements => Matrix::new(elements, count * rows, cols).slice_rows(index * rows..(index + 1) * rows),
        }
    }
}

/// Tokens' choices of experts, sorted on the host.
pub(in crate::cuda) struct Routing {
    pub(super) token_count: usize,
    pub(super) offsets: Vec<u32>,
    pub(super) tokens: Vec<u32>,
    pub(super) rows: Vec<u32>,
}

impl Routing {
    pub(in crate::cuda) fn even(tokens: usize, experts: usize, top_k: usize) -> Self {
        let logits = Random::default().values(tokens * experts, 1.0);
        Self::sorted(&reference::route(&logits, experts, top_k).0, experts, top_k)
    }

    /// Each token has one expert, and each expert has this many tokens, which are not neighbours.
    pub(in crate::cuda) fn with_rows(rows: &[usize]) -> Self {
        let mut choices: Vec<u32> = (0..).zip(rows).flat_map(|(expert, &rows)| vec![expert; rows]).collect();
        let mut random = Random::default();
        choices.sort_by_cached_key(|_| random.bits());
        Self::sorted(&choices, rows.len(), 1)
    }

    /// As in a trained model, some experts have several times the mean of tokens, and some next to none.
    pub(in crate::cuda) fn uneven(tokens: usize, experts: usize, top_k: usize) -> Self {
        let mut random = Random::default();
        let biases = random.values(experts, 0.5);
        let mut logits = random.values(tokens * experts, 1.0);
        logits.iter_mut().zip(biases.iter().cycle()).for_each(|(logit, bias)| *logit += bias);
        Self::sorted(&reference::route(&logits, experts, top_k).0, experts, top_k)
    }

    /// All but one token in 16 choose expert 0, and as few as can be choose expert 1.
    pub(in crate::cuda) fn lopsided(tokens: usize, experts: usize, top_k: usize) -> Self {
        let mut logits = Random::default().values(tokens * experts, 1.0);
        for (token, logits) in logits.chunks_mut(experts).enumerate() {
            (logits[0], logits[1]) = (if token % 16 == 1 { -2.0 } else { 2.0 }, -3.0);
        }
        Self::sorted(&reference::route(&logits, experts, top_k).0, experts, top_k)
    }

    /// The reference for [`Gpu::sort_choices`].
    pub(super) fn sorted(choices: &[u32], experts: usize, top_k: usize) -> Self {
        let mut order: Vec<usize> = (0..choices.len()).collect();
        order.sort_by_key(|&choice| choices[choice]);
        let first_row = |expert: u32| order.partition_point(|&choice| choices[choice] < expert) as u32;
        let mut rows = vec![0; choices.len()];
        order.iter().zip(0..).for_each(|(&choice, row)| rows[choice] = row);
        Self {
            token_count: choices.len() / top_k,
            offsets: (0..=experts as u32).map(first_row).collect(),
            tokens: order.iter().map(|&choice| (choice / top_k) as u32).collect(),
            rows,
        }
    }
}
