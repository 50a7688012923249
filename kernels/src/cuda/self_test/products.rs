//! The checks of matrix products.

use super::kernel_test::{Case, KernelTest, seconds_a_call};
use super::samples::{Routing, Sample, Stack};
use crate::cuda::matmul::{few_rows_kernel, tensor_core_kernel};
use crate::cuda::weights::Format;
use crate::cuda::{Addends, Buffer, Gpu, Grouping, Result, Sorted};
use crate::format::affine::Coding;
use crate::{Dtype, format, reference};

/// Of the LoRA update in a product's check.
const RANK: usize = 5;

/// How a product's rows are dealt out.
#[derive(Clone, Copy)]
pub(in crate::cuda) enum Layout<'a> {
    /// So many rows, for one matrix.
    Plain(usize),
    /// From a row for each token to a row for each choice.
    Gathering(&'a Routing),
    /// And back.
    Scattering(&'a Routing),
}

/// A [`Layout`], in the forms that the reference and the GPU take.
pub(super) struct Dealt<'a> {
    layout: Layout<'a>,
    offsets: Vec<usize>,
    lists: Vec<Buffer<u32>>,
}

impl<'a> Layout<'a> {
    fn routing(self) -> Option<&'a Routing> {
        match self {
            Self::Plain(_) => None,
            Self::Gathering(routing) | Self::Scattering(routing) => Some(routing),
        }
    }

    pub(in crate::cuda) fn count(self) -> usize {
        self.routing().map_or(1, |routing| routing.offsets.len() - 1)
    }

    /// Of the input, the product and the output.
    pub(super) fn rows(self) -> [usize; 3] {
        match self {
            Self::Plain(rows) => [rows; 3],
            Self::Gathering(routing) => [routing.token_count, routing.rows.len(), routing.rows.len()],
            Self::Scattering(routing) => [routing.rows.len(), routing.rows.len(), routing.token_count],
        }
    }

    pub(super) fn describe(self, depth: usize, width: usize) -> String {
        let experts = self.routing().map_or(String::new(), |_| format!(", {} experts", self.count()));
        format!("{} x {depth} x {width}{experts}", self.rows()[1])
    }

    pub(super) fn deal(self, gpu: &Gpu) -> Result<Dealt<'a>> {
        let lists = self.routing().into_iter().flat_map(|routing| [&routing.offsets, &routing.tokens, &routing.rows]);
        let offsets = lists.clone().take(1).flatten().map(|&offset| offset as usize).collect();
        Ok(Dealt { layout: self, offsets, lists: lists.map(|list| gpu.upload(list)).collect::<Result<_>>()? })
    }
}

impl Dealt<'_> {
    pub(super) fn on_host(&self) -> crate::Grouping<'_> {
        let Some(routing) = self.layout.routing() else { return crate::Grouping::default() };
        let gathering = crate::Grouping { offsets: Some(&self.offsets), gather: Some(&routing.tokens), scatter: None };
        if matches!(self.layout, Layout::Gathering(_)) { gathering } else { gathering.reversed() }
    }

    pub(super) fn on_device(&self) -> Grouping<'_> {
        let [offsets, tokens, rows] = &self.lists[..] else { return Grouping::default() };
        let sorted = Some(Sorted { offsets: offsets.view(), tokens: tokens.view(), rows: rows.view() });
        let gather = matches!(self.layout, Layout::Gathering(_));
        Grouping { sorted, gather, scatter: !gather }
    }
}

/// The inputs are rounded alike on both sides, so only the sums differ. Tensor cores truncate theirs, which may lose
/// a last bit of `f32` with every term.
pub(super) fn sum_tolerance(terms: usize) -> f64 {
    2e-6 + terms as f64 * f64::from(f32::EPSILON) / 2.0
}

/// The published blocks where they fit several times, and otherwise smaller ones.
fn fp8_block(rows: usize) -> [usize; 2] {
    if rows > 256 { [128, 128] } else { [32, 32] }
}

impl KernelTest<'_> {
    /// Each matrix is stored as `[rows, cols]`.
    pub(in crate::cuda) fn conservative_matmul(
        &mut self,
        format: Format,
        [rows, cols]: [usize; 2],
        transposed: bool,
        layout: Layout,
        dtype: Dtype,
    ) -> Result<()> {
        let stack = Stack::new(format, [layout.count(), rows, cols], fp8_block(rows));
        let way = if format == Format::of(dtype) { "cublas" } else { "unpack" };
        self.matmul(&format!("{way}_{}", Format::of(dtype).name()), false, &stack, transposed, layout, dtype)
    }

    /// The codings that [`Stack::new`] does not make, and shuffled columns. Wide ones have no fast path.
    pub(in crate::cuda) fn integer_codings(&mut self, routing: &Routing) -> Result<()> {
        let layout = Layout::Gathering(routing);
        for (bits, coding, is_shuffled, transposed) in [
            (4, Coding::ZeroPoint, true, false),
            (4, Coding::ZeroPoint, true, true),
            (8, Coding::ZeroPoint, true, true),
            (4, Coding::F16Bias, false, true),
            (4, Coding::WideZeroPoint, true, true),
            (8, Coding::WideBias, false, false),
        ] {
            let stack = Stack::grouped([layout.count(), 18, 80], |all| match is_shuffled {
                true => format::Sample::shuffled(bits, 32, coding, all, 9),
                false => format::Sample::affine(bits, 32, coding, all),
            });
            let format = if bits == 4 { Format::Int4 } else { Format::Int8 };
            let fast = coding.words() == 1;
            let kernel = if fast { tensor_core_kernel(format, transposed) } else { "unpack_bf16".into() };
            self.matmul(&kernel, fast, &stack, transposed, layout, Dtype::Bf16)?;
            if fast {
                self.few_rows_of(format, &stack, transposed, layout)?;
            }
        }
        Ok(())
    }

    pub(in crate::cuda) fn fast_matmul(
        &mut self,
        format: Format,
        [rows, cols]: [usize; 2],
        transposed: bool,
        layout: Layout,
    ) -> Result<()> {
        let stack = Stack::new(format, [layout.count(), rows, cols], fp8_block(rows));
        let kernel = tensor_core_kernel(format, transposed);
        self.matmul(&kernel, true, &stack, transposed, layout, Dtype::Bf16)?;
        let storage = self.storage;
        self.time_cublas(&kernel, |gpu, calls| {
            let dense = gpu.place(Stack::new(Format::Bf16, [1, rows, cols], [1, 1]).elements(), [1, rows, cols])?;
            let matrix = if transposed { dense.matrices().t() } else { dense.matrices() };
            let [depth, width] = matrix.depth_and_width();
            let count = layout.rows()[1];
            let x = Sample::stored_as(gpu, storage, vec![0.7; count * depth])?;
            let mut out = gpu.allocate_in(storage, count * width)?;
            let mut call = || gpu.matmul(x.view(), matrix, Grouping::default(), Dtype::Bf16, out.blank());
            call()?;
            seconds_a_call(gpu, calls, call)
        })
    }

    pub(in crate::cuda) fn few_rows(
        &mut self,
        format: Format,
        [rows, cols]: [usize; 2],
        transposed: bool,
        layout: Layout,
    ) -> Result<()> {
        let stack = Stack::new(format, [layout.count(), rows, cols], fp8_block(rows));
        self.few_rows_of(format, &stack, transposed, layout)
    }

    fn few_rows_of(&mut self, format: Format, stack: &Stack, transposed: bool, layout: Layout) -> Result<()> {
        self.gpu.paths().tiles_only = false;
        let verdict = self.matmul(&few_rows_kernel(format, transposed), true, stack, transposed, layout, Dtype::Bf16);
        self.gpu.paths().tiles_only = true;
        verdict
    }

    pub(in crate::cuda) fn matmul(
        &mut self,
        kernel: &str,
        fast: bool,
        stack: &Stack,
        transposed: bool,
        layout: Layout,
        dtype: Dtype,
    ) -> Result<()> {
        let weights = self.gpu.place(stack.elements(), stack.shape)?;
        let dealt = layout.deal(self.gpu)?;
        let on_device = if transposed { weights.matrices().t() } else { weights.matrices() };
        let stored = (0..layout.count()).map(|index| stack.matrix(index));
        let on_host: Vec<_> = stored.map(|matrix| if transposed { matrix.t() } else { matrix }).collect();
        let [depth, width] = on_device.depth_and_width();
        let [inputs, _, outputs] = layout.rows();
        let x = self.activations(inputs * depth, 1.0)?;
        let tuned_cpu = self.tuned_cpu();
        // Only the tensor-core kernels take addends without rounding a bf16 output once more.
        let has_addends = tuned_cpu.is_none() && (self.storage == Dtype::F32 || kernel.starts_with("matmul_"));
        let addends = has_addends.then(|| self.addends(RANK, width, layout)).transpose()?;
        let tolerance = sum_tolerance(depth + if has_addends { RANK } else { 0 });
        self.check(
            Case { fast, tolerance, ..Case::adding(kernel, &layout.describe(depth, width)) },
            [outputs * width],
            |[out]| {
                addends.iter().for_each(|addends| addends.add_to(&dealt, dtype, out));
                match tuned_cpu {
                    Some(cpu) => cpu.matmul(&x.host, &on_host, dealt.on_host(), dtype, out),
                    None => reference::matmul(&x.host, &on_host, dealt.on_host(), dtype, out),
                }
            },
            |gpu, [out]| {
                let addends = addends.as_ref().map_or_else(Addends::default, |addends| addends.on_device());
                gpu.linear(x.view(), on_device, dealt.on_device(), dtype, addends, out)
            },
        )
    }
}
