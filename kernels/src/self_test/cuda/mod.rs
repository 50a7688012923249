//! Checks every kernel on the user's own GPU, so that nobody trains with a wrong one.

mod attention;
mod download;
mod fused;
mod gpu_test;
mod layout;
mod lora;
mod model;
mod products;
mod routing;
#[cfg(test)]
mod tests;

use gpu_test::GpuTest;
use layout::Layout;

use super::mixers::{self, DeltaSample, packed};
use super::samples::Routing;
use super::{indexer, rowwise, streams};
use crate::cuda::attention::FUSED_SIZES;
use crate::cuda::{Form, Gpu, Result};
use crate::format::Format;
use crate::{AttentionHeads, Dtype, TestResult};

/// The rows of four experts: none, one, the mean in a step of a 30B model, and one more than a tile holds.
const UNEVEN_EXPERT_ROWS: [usize; 4] = [0, 1, 78, 129];
/// The size of a large model's vocabulary.
const VOCABULARY: usize = 151_936;

impl Gpu {
    /// Switches off each fast kernel that is wrong. Fails if a kernel is wrong that nothing can replace.
    pub fn self_test(&self, form: Form) -> Result<Vec<TestResult>> {
        let mut test = GpuTest::new(self, Dtype::F32);
        verify(&mut test);
        test.storage = Dtype::Bf16;
        verify(&mut test);
        if form != Form::Short {
            test.timed_calls = Some(if form == Form::Long { 10 } else { 1 });
            time(&mut test, form == Form::Long);
        }
        test.finish()
    }
}

/// Small shapes. Kernels that other cases depend on come first, so that an error names the right kernel.
fn verify(test: &mut GpuTest) {
    // Rows narrow enough for one warp, and rows that take a whole block.
    rowwise::check_all(test, 9, 70);
    rowwise::check_all(test, 2, 600);
    test.bias_and_residual(9, 70);
    test.bias_and_residual(2, 600);
    test.download(1 << 17);
    test.routing([43, 70], 37, 3);
    test.routing([3, 600], 5, 2);
    if test.storage == Dtype::F32 {
        rowwise::random_cross_entropy(test, 2, VOCABULARY);
    }

    let small = Routing::lopsided(5, 3, 2);
    for dtype in [Dtype::F32, Dtype::Bf16] {
        test.conservative_matmul(Format::of(dtype), [18, 21], true, Layout::Plain(5), dtype);
        for (index, format) in Format::ALL.into_iter().enumerate() {
            let layout = if index % 2 == 0 { Layout::Gathering(&small) } else { Layout::Scattering(&small) };
            let cols = if format == Format::Fp4 { 48 } else { 37 };
            test.conservative_matmul(format, [10, cols], index % 2 == 0, layout, dtype);
        }
        test.attention(&packed(2, 1, 6, true, &[[2, 35], [3, 3]]), dtype, false);
    }
    test.attention(&mixers::sliding(2, 1, 6, [15, 3]), Dtype::F32, false);
    // More keys than a block takes at a time, fewer than a warp takes, and a gap between the two sequences.
    mixers::cached_attention(test, AttentionHeads::new(4, 2, 34), &[9, 270, 2, 5]);
    // A sequence that is shorter than the convolution, and heads so small that some lanes hold none of the state.
    DeltaSample::new(test, [1, 2], [36, 8], &[7, 2]).check(test);
    DeltaSample::new(test, [2, 2], [36, 8], &[7, 2]).by_channel(test).check(test);
    streams::check_all(test, 3, 70);
    indexer::check(test, [9, 6], 2, &[[3, 3], [6, 17]]);
    let sparse = mixers::sparse(test, 1, 6, &[[3, 3], [2, 80]]);
    test.attention(&sparse, Dtype::F32, false);
    mixers::sparse_cached_attention(test, AttentionHeads::new(1, 1, 6), &[2, 5, 9, 80]);
    if test.storage == Dtype::Bf16 {
        DeltaSample::remembering(test, [36, 24], &[37, 2]).check_path(test, true);
        DeltaSample::remembering(test, [128, 128], &[20]).check_path(test, true);
        DeltaSample::new(test, [1, 1], [36, 24], &[37, 2]).by_channel(test).check_path(test, true);
    }
    test.lora(3, 20, Layout::Gathering(&small), false);
    test.lora(16, 2048, Layout::Plain(78), false);

    // More than one tile in each direction, more steps than pipeline stages, and an expert without tokens.
    let many_rows = Routing::lopsided(140, 3, 1);
    // More experts than a warp searches at a time.
    let many_experts = Routing::lopsided(24, 128, 3);
    for (rank, width, layout) in [
        (17, 72, Layout::Gathering(&many_rows)),
        (3, 40, Layout::Gathering(&many_experts)),
        (16, 2088, Layout::Plain(19)),
        (4, 8, Layout::Plain(530)),
    ] {
        if test.storage == Dtype::Bf16 {
            test.lora(rank, width, layout, true);
        }
    }
    for format in Format::ALL {
        test.fast_matmul(format, [136, 144], false, Layout::Gathering(&many_rows));
        test.fast_matmul(format, [136, 144], true, Layout::Scattering(&many_rows));
    }
    // The usual FP8 blocks of 128, and a depth of many steps.
    let uneven = Routing::with_rows(&UNEVEN_EXPERT_ROWS);
    test.fast_matmul(Format::Fp8, [520, 144], false, Layout::Gathering(&uneven));
    test.fast_matmul(Format::Fp8, [264, 272], true, Layout::Scattering(&uneven));
    test.integer_codings(Layout::Gathering(&small));
    // An expert with more rows than one block takes, and an expert with none.
    let few_rows = Routing::lopsided(6, 3, 1);
    for format in Format::ALL {
        test.few_rows(format, [19, 48], false, Layout::Gathering(&few_rows));
        test.few_rows(format, [19, 48], true, Layout::Scattering(&few_rows));
    }
    // Deep enough for a whole iteration of the unrolled loops, and a part of the next.
    for format in Format::ALL {
        test.few_rows(format, [170, 16], false, Layout::Gathering(&few_rows));
        test.few_rows(format, [3, 1328], true, Layout::Scattering(&few_rows));
    }
    test.fast_matmul(Format::Fp8, [32, 48], false, Layout::Gathering(&many_experts));
    test.fast_matmul(Format::Nf4, [32, 64], true, Layout::Scattering(&many_experts));
    // A dense projection with more than one band of tiles.
    test.fast_matmul(Format::Fp8, [32, 48], true, Layout::Plain(1100));
    test.fast_matmul(Format::Nf4, [32, 64], false, Layout::Plain(1100));
    for format in [Format::Bf16, Format::Fp8, Format::Nf4] {
        test.shared_launches(format, 20, false);
        test.shared_launches(format, 5, true);
        test.epilogues(format, [48, 144], &many_rows);
    }
    for size in FUSED_SIZES {
        // The kernel for 80 exists for heads of 72, which it pads.
        let (head_dim, causal) = if size == 80 { (72, false) } else { (size, true) };
        test.attention(&packed(2, 1, head_dim, causal, &[[70, 75], [3, 3]]), Dtype::Bf16, true);
    }
    // As many keys as an invoice has tokens.
    test.attention(&packed(2, 1, 128, true, &[[70, 313]]), Dtype::Bf16, true);
    test.attention(&mixers::sliding(2, 1, 64, [100, 21]), Dtype::Bf16, true);
    let sparse = mixers::sparse(test, 1, 64, &[[3, 3], [70, 90]]);
    test.attention(&sparse, Dtype::Bf16, true);
}

/// The shapes of a 30B mixture of experts in a step of 4,000 tokens: a quarter of its 128 experts, with uneven rows,
/// and its attention. Heads of 256 and Gated DeltaNet are those of a 35B model. Without `real`, all shapes are tiny.
fn time(test: &mut GpuTest, real: bool) {
    let size = |real_size: usize, small_size: usize| if real { real_size } else { small_size };
    let tokens = size(4000, 8);
    let hidden = size(2048, 48);
    let expert = [size(2048, 48), size(1536, 32)];
    let routing = Routing::uneven(size(1000, 8), size(32, 2), size(8, 1));
    let one_token = Routing::even(1, size(32, 2), size(8, 1));
    test.storage = Dtype::F32;
    rowwise::check_all(test, tokens, hidden);
    test.routing([tokens, hidden], size(128, 4), size(8, 2));
    test.conservative_matmul(Format::F32, [128, hidden], true, Layout::Plain(tokens), Dtype::F32);
    test.storage = Dtype::Bf16;
    test.conservative_matmul(Format::Bf16, [2 * hidden, hidden], true, Layout::Plain(tokens), Dtype::Bf16);
    test.conservative_matmul(Format::Fp8, expert, false, Layout::Gathering(&routing), Dtype::Bf16);
    for format in Format::ALL {
        for transposed in [false, true] {
            test.fast_matmul(format, expert, transposed, Layout::Gathering(&routing));
            test.few_rows(format, expert, transposed, Layout::Gathering(&one_token));
        }
    }
    test.lora(16, hidden, Layout::Plain(tokens), true);
    let segments = [[tokens / 4; 2]; 4];
    let decoder = packed(size(32, 2), size(4, 1), 128, true, &segments);
    test.attention(&decoder, Dtype::Bf16, false);
    test.attention(&decoder, Dtype::Bf16, true);
    test.attention(&packed(size(16, 1), size(2, 1), 256, true, &segments), Dtype::Bf16, true);
    test.attention(&packed(size(16, 1), size(2, 1), 512, true, &segments), Dtype::Bf16, true);
    let delta_net = DeltaSample::new(test, [size(16, 1), size(32, 1)], [size(128, 4); 2], &[size(1000, 5); 4]);
    [false, true].into_iter().for_each(|chunked| delta_net.check_path(test, chunked));
    for head_dim in [64, 72] {
        test.attention(&packed(size(16, 1), size(16, 1), head_dim, false, &segments), Dtype::Bf16, true);
    }
}
