//! The cases that use the loaded model's weights and head sizes.

use rayon::prelude::*;

use super::UNEVEN_EXPERT_ROWS;
use super::gpu_test::GpuTest;
use super::layout::{Layout, sum_tolerance};
use crate::cuda::attention::fused_kernel;
use crate::cuda::{Gpu, Matrices, Result, ViewMut};
use crate::self_test::harness::{Case, KernelTest};
use crate::self_test::mixers::{packed, sliding, sparse};
use crate::self_test::samples::Routing;
use crate::self_test::upload::OnGpu;
use crate::{Attention, AttentionHeads, Dtype, Grouping, Matrix, TestResult, reference};

/// How many outputs of a product are compared with the reference. All outputs must repeat from run to run.
const SAMPLED_OUTPUTS: usize = 64;
/// The rows of a dense product: more than one tile holds.
const DENSE_ROWS: usize = 130;
/// A very wide matrix, such as the LM head, gets fewer rows, so that its output has at most this many values.
const MOST_DENSE_VALUES: usize = 1 << 22;

impl Gpu {
    /// Multiplies by a stack on the device and by its transpose, with many rows and with few. `on_host` has the same
    /// matrices. A fast kernel that is wrong is switched off, and any other wrong kernel is an error.
    pub fn test_weights(&self, on_device: Matrices, on_host: &[Matrix], dtype: Dtype) -> Result<Vec<TestResult>> {
        let mut test = GpuTest::new(self, dtype);
        let experts = on_host.len();
        let longest_row = on_host[0].rows().max(on_host[0].cols());
        // The last experts, which lie deepest in the stack, have uneven rows. Each of the others has three.
        let uneven = |expert: usize| UNEVEN_EXPERT_ROWS.into_iter().nth_back(experts - 1 - expert).unwrap_or(3);
        let many = Routing::with_rows(&Vec::from_iter((0..experts).map(uneven)));
        let few = Routing::with_rows(&Vec::from_iter((0..experts).map(|expert| usize::from(expert % 8 != 0))));
        let layouts = match experts {
            1 => [Layout::Plain((MOST_DENSE_VALUES / longest_row).clamp(17, DENSE_ROWS)), Layout::Plain(2)],
            _ => [Layout::Gathering(&many), Layout::Gathering(&few)],
        };
        let transposed: Vec<_> = on_host.iter().map(|matrix| matrix.t()).collect();
        for (layout, tiles_only) in layouts.into_iter().zip([true, false]) {
            self.paths().tiles_only = tiles_only;
            test.sampled_matmul(on_device, on_host, layout, dtype);
            if tiles_only && on_device.is_for_cublas(dtype) {
                // With addends, the same matrix goes to the tensor-core kernel.
                test.sampled_matmul(on_device.batch_invariant(true), on_host, layout, dtype);
                test.sampled_matmul(on_device.batch_invariant(true).t(), &transposed, layout, dtype);
            }
            test.sampled_matmul(on_device.t(), &transposed, layout, dtype);
        }
        test.finish()
    }

    /// Attention with the heads of `problem`, on sequences of more than two tiles.
    pub fn test_attention(&self, problem: &Attention, dtype: Dtype) -> Result<Vec<TestResult>> {
        let AttentionHeads { heads, kv_heads, head_dim, .. } = problem.shape;
        let is_fast = dtype == Dtype::Bf16 && fused_kernel(head_dim, "").is_some() && !self.paths().conservative;
        let mut test = GpuTest::new(self, dtype);
        let sample = match problem.mask.window {
            Some(_) => sliding(heads, kv_heads, head_dim, [131, 41]),
            None if problem.mask.selected.is_some() => sparse(&mut test, heads, head_dim, &[[3, 70], [131, 131]]),
            None => packed(heads, kv_heads, head_dim, problem.mask.causal, &[[131, 131], [3, 70]]),
        };
        test.attention(&sample, dtype, is_fast);
        test.finish()
    }
}

impl GpuTest<'_> {
    /// Runs the product once to learn which kernel the GPU chooses, and checks that kernel.
    fn sampled_matmul(&mut self, on_device: Matrices, on_host: &[Matrix], layout: Layout, dtype: Dtype) {
        let [depth, width] = on_device.depth_and_width();
        let rows = layout.product_rows();
        let x = self.activations(layout.input_rows() * depth, 1.0);
        let run = |gpu: &Gpu, [out]: [ViewMut; 1]| gpu.matmul(x.on(gpu)?, on_device, layout.on(gpu)?, dtype, out);

        self.gpu.set_conservative(self.was_conservative);
        self.gpu.take_costs();
        let trial = self.gpu.allocate_in(self.storage, rows * width).and_then(|mut out| run(self.gpu, [out.blank()]));
        let Some(()) = self.or_fail(trial) else { return };
        let launched = self.gpu.take_costs();
        let find = |start: &str| launched.keys().find(|kernel| kernel.starts_with(start));
        let fast = ["matmul_", "few_rows_"].into_iter().find_map(find);
        let kernel = fast.or_else(|| find("unpack_")).or_else(|| find("cublas_")).expect("a product has a kernel");

        let mut indices = vec![0, rows * width - 1];
        indices.resize_with(SAMPLED_OUTPUTS, || self.random.bits() as usize % (rows * width));
        let grouping = layout.on_host();
        let groups = grouping.ranges(rows);
        let x: &[f32] = &x;
        let expected = indices.into_par_iter().map(|index| {
            let row = index / width;
            let col = index % width;
            let expert = groups.partition_point(|rows| rows.end <= row);
            let token = grouping.gather.map_or(row, |tokens| tokens[row] as usize);
            let column = on_host[expert].slice_cols(col..col + 1);
            let mut value = [0.0];
            reference::matmul(&x[token * depth..][..depth], &[column], Grouping::default(), dtype, &mut value);
            (index, value[0])
        });
        // A NaN among the weights is no fault of the kernel, and the first loss reports that NaN.
        let expected: Vec<_> = expected.filter(|(_, value)| value.is_finite()).collect();

        let case = Case {
            fast: fast.is_some(),
            tolerance: sum_tolerance(depth),
            sampled: Some(expected.iter().map(|&(index, _)| index).collect()),
            ..Case::writing(kernel, &format!("the model's {}", layout.describe(depth, width)))
        };
        self.check(case, [rows * width], |_, [out]| expected.iter().for_each(|&(at, value)| out[at] = value), run);
    }
}
