//! Holds every kernel against its plain reference on the user's own GPU, so that nobody trains on a wrong one.

mod attention;
mod delta_net;
mod kernel_test;
mod lora;
mod model;
mod products;
mod rowwise;
mod samples;

#[cfg(test)]
pub(super) use samples::Stack;
pub(super) use {kernel_test::KernelTest, products::Layout, samples::Routing};

use super::attention::FUSED_SIZES;
use super::weights::Format;
use super::{Cost, Gpu, Result};
use crate::{Attention, DeltaHeads, DeltaNet, Dtype, Segment};

/// An expert without rows, with one, with the mean of the 30B recipe's step, and with one more than a tile.
const UNEVEN_EXPERT_ROWS: [usize; 4] = [0, 1, 78, 129];
/// Qwen's.
const VOCABULARY: usize = 151_936;

/// How much of the self-test to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Each kernel against its reference, on small shapes. Its results must also repeat bit for bit.
    Short,
    /// Then each kernel's speed on a 30B model's shapes, where it must again agree with the CPU.
    Long,
    /// The long form on tiny shapes, for a simulated GPU. Its speeds mean nothing.
    LongButSmall,
}

/// What the self-test found out about one kernel.
#[derive(Clone, Debug)]
pub struct TestResult {
    pub kernel: String,
    /// The largest error of any check, relative to the largest expected value. Infinite for a NaN or a failed launch.
    pub error: f64,
    /// What that check allowed.
    pub tolerance: f64,
    /// Why this fast kernel has been replaced by the conservative path. The user should be warned.
    pub fault: Option<String>,
    pub speed: Option<Speed>,
}

/// One call of a kernel, with the small launches that prepare its inputs.
#[derive(Clone, Debug)]
pub struct Speed {
    pub shape: String,
    pub seconds: f64,
    pub cost: Cost,
    /// For a matmul, cuBLAS's time for as many rows by a single bf16 matrix of the same shape.
    pub cublas_seconds: Option<f64>,
}

impl Gpu {
    /// Switches off each fast kernel that is wrong. Fails if a kernel is wrong that nothing can replace.
    pub fn self_test(&self, form: Form) -> Result<Vec<TestResult>> {
        let mut test = KernelTest::new(self);
        for storage in [Dtype::F32, Dtype::Bf16] {
            test.storage = storage;
            verify(&mut test)?;
        }
        if form != Form::Short {
            test.start_timing(if form == Form::Long { 10 } else { 1 });
            time(&mut test, form == Form::Long)?;
        }
        Ok(test.results())
    }
}

/// The kernels that others need come first, so that an error names the right one.
fn verify(test: &mut KernelTest) -> Result<()> {
    // A row for a warp, and a row for a block.
    test.rowwise(9, 70)?;
    test.rowwise(2, 600)?;
    test.download(1 << 17)?;
    if test.storage == Dtype::F32 {
        test.routing(40, 37, 3)?;
        test.cross_entropy(2, VOCABULARY)?;
    }

    let few = Routing::lopsided(5, 3, 2);
    for dtype in [Dtype::F32, Dtype::Bf16] {
        test.conservative_matmul(Format::of(dtype), [18, 21], true, Layout::Plain(5), dtype)?;
        for (index, format) in Format::ALL.into_iter().enumerate() {
            let layout = if index % 2 == 0 { Layout::Gathering(&few) } else { Layout::Scattering(&few) };
            let cols = if format == Format::Fp4 { 48 } else { 37 };
            test.conservative_matmul(format, [10, cols], index % 2 == 0, layout, dtype)?;
        }
        test.attention(&packed(2, 1, 6, true, &[[2, 35], [3, 3]]), dtype, false)?;
    }
    test.cached_attention()?;
    // A sequence that is shorter than the convolution, and lines that not all of their lanes have a part of.
    test.delta_net(&delta_net([1, 2], [36, 8], &[7, 2]))?;
    test.lora(3, 20, Layout::Gathering(&few), false)?;
    test.lora(16, 2048, Layout::Plain(78), false)?;

    // More than one tile in each direction, more steps than stages, and an expert without tokens.
    let many = Routing::lopsided(140, 3, 1);
    // More experts than a warp searches at a time.
    let crowd = Routing::lopsided(24, 128, 3);
    for (rank, width, layout) in [
        (17, 72, Layout::Gathering(&many)),
        (3, 40, Layout::Gathering(&crowd)),
        (16, 2088, Layout::Plain(19)),
        (4, 8, Layout::Plain(530)),
    ] {
        test.lora_up(rank, width, layout)?;
        if test.storage == Dtype::Bf16 {
            test.lora(rank, width, layout, true)?;
        }
    }
    for format in Format::ALL {
        test.fast_matmul(format, [136, 144], false, Layout::Gathering(&many))?;
        test.fast_matmul(format, [136, 144], true, Layout::Scattering(&many))?;
    }
    // The published FP8 blocks of 128, and a depth of many steps.
    let uneven = Routing::with_rows(&UNEVEN_EXPERT_ROWS);
    test.fast_matmul(Format::Fp8, [520, 144], false, Layout::Gathering(&uneven))?;
    test.fast_matmul(Format::Fp8, [264, 272], true, Layout::Scattering(&uneven))?;
    test.integer_codings(&few)?;
    // An expert with more than one piece of rows, and one with none.
    let handful = Routing::lopsided(6, 3, 1);
    for format in Format::ALL {
        test.few_rows(format, [19, 48], false, Layout::Gathering(&handful))?;
        test.few_rows(format, [19, 48], true, Layout::Scattering(&handful))?;
    }
    // Deep enough for a whole turn of the unrolled loops, and a part of the next.
    for format in Format::ALL {
        test.few_rows(format, [170, 16], false, Layout::Gathering(&handful))?;
        test.few_rows(format, [3, 1328], true, Layout::Scattering(&handful))?;
    }
    test.fast_matmul(Format::Fp8, [32, 48], false, Layout::Gathering(&crowd))?;
    test.fast_matmul(Format::Nf4, [32, 64], true, Layout::Scattering(&crowd))?;
    // A dense projection with more than one band of tiles.
    test.fast_matmul(Format::Fp8, [32, 48], true, Layout::Plain(1100))?;
    test.fast_matmul(Format::Nf4, [32, 64], false, Layout::Plain(1100))?;
    for size in FUSED_SIZES {
        // The size that is padded to 80 is 72.
        let (head_dim, causal) = if size == 80 { (72, false) } else { (size, true) };
        test.attention(&packed(2, 1, head_dim, causal, &[[70, 75], [3, 3]]), Dtype::Bf16, true)?;
    }
    // As many keys as an invoice has tokens.
    test.attention(&packed(2, 1, 128, true, &[[70, 313]]), Dtype::Bf16, true)
}

/// A quarter of Qwen3-VL-30B-A3B's experts, with their uneven rows in a step of 4,000 tokens, and the
/// mixers of that model and of Qwen3.5-35B-A3B.
fn time(test: &mut KernelTest, real: bool) -> Result<()> {
    let size = |real_size: usize, small_size: usize| if real { real_size } else { small_size };
    let tokens = size(4000, 8);
    let hidden = size(2048, 48);
    let expert = [size(2048, 48), size(1536, 32)];
    let routing = Routing::uneven(size(1000, 8), size(32, 2), size(8, 1));
    let one_token = Routing::even(1, size(32, 2), size(8, 1));
    test.storage = Dtype::F32;
    test.rowwise(tokens, hidden)?;
    test.routing(tokens, size(128, 4), size(8, 2))?;
    test.conservative_matmul(Format::F32, [128, hidden], true, Layout::Plain(tokens), Dtype::F32)?;
    test.storage = Dtype::Bf16;
    test.conservative_matmul(Format::Bf16, [2 * hidden, hidden], true, Layout::Plain(tokens), Dtype::Bf16)?;
    test.conservative_matmul(Format::Fp8, expert, false, Layout::Gathering(&routing), Dtype::Bf16)?;
    for format in Format::ALL {
        for transposed in [false, true] {
            test.fast_matmul(format, expert, transposed, Layout::Gathering(&routing))?;
            test.few_rows(format, expert, transposed, Layout::Gathering(&one_token))?;
        }
    }
    test.lora_up(16, hidden, Layout::Plain(tokens))?;
    test.lora(16, hidden, Layout::Plain(tokens), true)?;
    let segments = [[tokens / 4; 2]; 4];
    let decoder = packed(size(32, 2), size(4, 1), 128, true, &segments);
    test.attention(&decoder, Dtype::Bf16, false)?;
    test.attention(&decoder, Dtype::Bf16, true)?;
    test.attention(&packed(size(16, 1), size(2, 1), 256, true, &segments), Dtype::Bf16, true)?;
    test.delta_net(&delta_net([size(16, 1), size(32, 1)], [size(128, 4); 2], &[tokens / 4; 4]))?;
    for head_dim in [64, 72] {
        test.attention(&packed(size(16, 1), size(16, 1), head_dim, false, &segments), Dtype::Bf16, true)?;
    }
    Ok(())
}

/// `segments`: the queries and the keys of each.
pub(super) fn packed(
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    causal: bool,
    segments: &[[usize; 2]],
) -> Attention {
    let segments = segments.iter().map(|&[queries, keys]| Segment { queries, keys }).collect();
    Attention { heads, kv_heads, head_dim, causal, segments }
}

pub(super) fn delta_net(
    [key_heads, value_heads]: [usize; 2],
    [key_dim, value_dim]: [usize; 2],
    lengths: &[usize],
) -> DeltaNet {
    DeltaNet { heads: DeltaHeads { key_heads, value_heads, key_dim, value_dim, taps: 4 }, lengths: lengths.to_vec() }
}
