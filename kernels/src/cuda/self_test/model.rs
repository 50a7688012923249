//! The checks on the loaded model's own weights and head sizes.

use rayon::prelude::*;

use super::kernel_test::{Case, KernelTest};
use super::products::{Layout, sum_tolerance};
use super::samples::Routing;
use super::{TestResult, UNEVEN_EXPERT_ROWS, packed};
use crate::cuda::attention::fused_kernel;
use crate::cuda::{Gpu, Matrices, Result, ViewMut};
use crate::{Attention, Dtype, Grouping, Matrix, reference};

/// How many outputs of a product are held against the CPU. All of them must repeat.
const SAMPLED_OUTPUTS: usize = 64;
/// More than one tile, but few enough for the output head that its logits take no more than this many values.
const DENSE_ROWS: usize = 130;
const MOST_DENSE_VALUES: usize = 1 << 22;

impl Gpu {
    /// Multiplies by a stack that is on the device, from both sides, with many rows and with few. `on_host` has the
    /// same matrices. A fast kernel that is wrong is switched off, and any other is an error.
    pub fn test_weights(&self, on_device: Matrices, on_host: &[Matrix], dtype: Dtype) -> Result<Vec<TestResult>> {
        let mut test = KernelTest::new(self);
        test.storage = dtype;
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
            test.sampled_matmul(on_device, on_host, layout, dtype)?;
            test.sampled_matmul(on_device.t(), &transposed, layout, dtype)?;
        }
        Ok(test.results())
    }

    /// Attention with the heads of `problem`, on sequences of more than two tiles.
    pub fn test_attention(&self, problem: &Attention, dtype: Dtype) -> Result<Vec<TestResult>> {
        let Attention { heads, kv_heads, head_dim, causal, .. } = *problem;
        let is_fast = dtype == Dtype::Bf16 && fused_kernel(head_dim, "").is_some() && !self.paths().conservative;
        let mut test = KernelTest::new(self);
        test.storage = dtype;
        test.attention(&packed(heads, kv_heads, head_dim, causal, &[[131, 131], [3, 70]]), dtype, is_fast)?;
        Ok(test.results())
    }
}

impl KernelTest<'_> {
    /// Checks whichever kernel the product is given to.
    fn sampled_matmul(&mut self, on_device: Matrices, on_host: &[Matrix], layout: Layout, dtype: Dtype) -> Result<()> {
        let [depth, width] = on_device.depth_and_width();
        let [inputs, rows, _] = layout.rows();
        let dealt = layout.deal(self.gpu)?;
        let x = self.activations(inputs * depth, 1.0)?;
        let run = |gpu: &Gpu, [out]: [ViewMut; 1]| gpu.matmul(x.view(), on_device, dealt.on_device(), dtype, out);

        self.restore_path();
        self.gpu.take_costs();
        run(self.gpu, [self.gpu.allocate_in(self.storage, rows * width)?.blank()])?;
        let launched = self.gpu.take_costs();
        let find = |start: &str| launched.keys().find(|kernel| kernel.starts_with(start));
        let fast = ["matmul_", "few_rows_"].into_iter().find_map(find);
        let kernel = fast.or_else(|| find("unpack_")).or_else(|| find("cublas_")).expect("a product has a kernel");

        let mut places = vec![0, rows * width - 1];
        places.resize_with(SAMPLED_OUTPUTS, || self.random.bits() as usize % (rows * width));
        let grouping = dealt.on_host();
        let groups = grouping.ranges(inputs);
        let expected = places.into_par_iter().map(|place| {
            let row = place / width;
            let col = place % width;
            let expert = groups.partition_point(|rows| rows.end <= row);
            let token = grouping.gather.map_or(row, |tokens| tokens[row] as usize);
            let column = on_host[expert].slice_cols(col..col + 1);
            let mut value = [0.0];
            reference::matmul(&x.host[token * depth..][..depth], &[column], Grouping::default(), dtype, &mut value);
            (place, value[0])
        });
        // Damaged weights are no fault of the kernel's, and the first loss reports them.
        let expected: Vec<_> = expected.filter(|(_, value)| value.is_finite()).collect();

        let case = Case {
            fast: fast.is_some(),
            tolerance: sum_tolerance(depth),
            sampled: Some(expected.iter().map(|&(place, _)| place).collect()),
            ..Case::writing(kernel, &format!("the model's {}", layout.describe(depth, width)))
        };
        self.check(case, [rows * width], |[out]| expected.iter().for_each(|&(place, value)| out[place] = value), run)
    }
}
