//! The cases of matrix products.

use super::gpu_test::{GpuTest, mean_seconds};
use super::layout::{Layout, sum_tolerance};
use crate::Dtype;
use crate::cuda::matmul::{few_rows_kernel, tensor_core_kernel};
use crate::cuda::{Gpu, Grouping, Part, Result};
use crate::format::Format;
use crate::format::affine::Coding;
use crate::self_test::SampleWeights;
use crate::self_test::harness::{Case, KernelTest, on_host};
use crate::self_test::upload::{OnGpu, upload_as};

/// The rank of the LoRA update that a case adds to its product: more than the 16 that a kernel takes at a time.
pub(super) const RANK: usize = 19;

/// Each matrix is stored as `[rows, cols]`. FP8 has the usual blocks of 128 where several fit, and otherwise of 32.
pub(super) fn sample_weights(format: Format, [rows, cols]: [usize; 2], layout: Layout) -> SampleWeights {
    SampleWeights::new(format, [layout.matrices(), rows, cols], if rows > 256 { [128, 128] } else { [32, 32] })
}

impl GpuTest<'_> {
    pub(super) fn conservative_matmul(
        &mut self,
        format: Format,
        stored: [usize; 2],
        transposed: bool,
        layout: Layout,
        dtype: Dtype,
    ) {
        let method = if format == Format::of(dtype) { "cublas" } else { "unpack" };
        let kernel = format!("{method}_{}", Format::of(dtype).name());
        self.matmul(&kernel, &sample_weights(format, stored, layout), transposed, layout, dtype);
    }

    pub(super) fn fast_matmul(&mut self, format: Format, stored: [usize; 2], transposed: bool, layout: Layout) {
        let kernel = tensor_core_kernel(format, transposed);
        self.matmul(&kernel, &sample_weights(format, stored, layout), transposed, layout, Dtype::Bf16);
        let timed = self.results.iter().position(|result| result.kernel == kernel && result.speed.is_some());
        let Some((index, calls)) = timed.zip(self.timed_calls) else { return };
        let seconds = time_cublas(self.gpu, self.storage, stored, transposed, layout.product_rows(), calls);
        let seconds = self.or_fail(seconds);
        self.results[index].speed.iter_mut().for_each(|speed| speed.cublas_seconds = seconds);
    }

    pub(super) fn few_rows(&mut self, format: Format, stored: [usize; 2], transposed: bool, layout: Layout) {
        let weights = sample_weights(format, stored, layout);
        self.matmul(&few_rows_kernel(format, transposed), &weights, transposed, layout, Dtype::Bf16);
    }

    /// Shuffled columns, and the codings that [`SampleWeights::new`] does not use. Wide codings have no fast path.
    pub(super) fn integer_codings(&mut self, layout: Layout) {
        for (bits, coding, band_rows, transposed) in [
            (4, Coding::ZeroPoint, Some(9), false),
            (4, Coding::ZeroPoint, Some(9), true),
            (8, Coding::ZeroPoint, Some(9), true),
            (4, Coding::F16Bias, None, true),
            (4, Coding::WideZeroPoint, Some(9), true),
            (8, Coding::WideBias, None, false),
        ] {
            let weights = SampleWeights::affine(bits, 32, coding, band_rows, [layout.matrices(), 18, 80]);
            let format = if bits == 4 { Format::Int4 } else { Format::Int8 };
            let kernels = match coding.words() {
                1 => vec![tensor_core_kernel(format, transposed), few_rows_kernel(format, transposed)],
                _ => vec!["unpack_bf16".into()],
            };
            kernels.iter().for_each(|kernel| self.matmul(kernel, &weights, transposed, layout, Dtype::Bf16));
        }
    }

    /// The name of the `kernel` decides the path that the GPU is made to take.
    pub(super) fn matmul(
        &mut self,
        kernel: &str,
        weights: &SampleWeights,
        transposed: bool,
        layout: Layout,
        dtype: Dtype,
    ) {
        let on_tensor_cores = kernel.starts_with("matmul_");
        let has_few_rows = kernel.starts_with("few_rows_");
        let Some(placed) = self.or_fail(self.gpu.place(weights.elements(), weights.shape)) else { return };
        let on_gpu = if transposed { placed.matrices().t() } else { placed.matrices() };
        let [depth, width] = on_gpu.depth_and_width();
        let x = self.activations(layout.input_rows() * depth, 1.0);
        // Only the fast kernels take addends without rounding a bf16 output once more.
        let has_addends = self.timed_calls.is_none() && (self.storage == Dtype::F32 || on_tensor_cores || has_few_rows);
        let addends = has_addends.then(|| self.addends(RANK, width, layout));
        let case = Case {
            fast: on_tensor_cores || has_few_rows,
            tolerance: sum_tolerance(depth + if has_addends { RANK } else { 0 }),
            has_slow_reference: true,
            ..Case::adding(kernel, &layout.describe(depth, width))
        };
        self.gpu.paths().tiles_only = !has_few_rows;
        self.check(
            case,
            [layout.output_rows() * width],
            |cpu, [out]| {
                addends.iter().for_each(|addends| addends.add_to(layout, dtype, out));
                on_host!(cpu, matmul(&x, &weights.matrices(transposed), layout.on_host(), dtype, out));
            },
            |gpu, [out]| {
                let addends = addends.as_ref().map(|addends| addends.on(gpu)).transpose()?;
                let part = Part { x: x.on(gpu)?, matrices: on_gpu, addends: addends.unwrap_or_default() };
                gpu.linear(part, layout.on(gpu)?, dtype, out)
            },
        );
        self.gpu.paths().tiles_only = true;
    }
}

/// cuBLAS's time to multiply `rows` rows by a single bf16 matrix that is stored as `stored`.
fn time_cublas(
    gpu: &Gpu,
    storage: Dtype,
    stored: [usize; 2],
    transposed: bool,
    rows: usize,
    calls: u32,
) -> Result<f64> {
    let weights = sample_weights(Format::Bf16, stored, Layout::Plain(rows));
    let placed = gpu.place(weights.elements(), weights.shape)?;
    let matrix = if transposed { placed.matrices().t() } else { placed.matrices() };
    let [depth, width] = matrix.depth_and_width();
    let x = upload_as(gpu, storage, &vec![0.7; rows * depth])?;
    let mut out = gpu.allocate_in(storage, rows * width)?;
    let mut call = || gpu.matmul(x.view(), matrix, Grouping::default(), Dtype::Bf16, out.blank());
    call()?;
    mean_seconds(gpu, calls, call)
}
