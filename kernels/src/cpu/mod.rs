//! The tuned CPU kernels.
//!
//! Only the matmul's inner loops are written with intrinsics (`simd`). Everything else is plain loops that
//! `vectorized!` compiles once for each instruction set.

/// Evaluates `$body` in code that is compiled for `$cpu`'s instruction set. That holds only for inlined code, so each
/// function in the body's loops is marked `#[inline(always)]`.
macro_rules! vectorized {
    ($cpu:expr, $body:expr) => {
        $cpu.with_target_features(
            #[inline(always)]
            || $body,
        )
    };
}

/// Evaluates `$body` for each row of `$out` and its index, on all cores, and compiled as by `vectorized!`.
macro_rules! for_each_row {
    ($cpu:expr, $out:expr, $width:expr, |$index:pat_param, $row:pat_param| $body:expr) => {
        $cpu.par_rows(
            $out,
            $width,
            #[inline(always)]
            |$index, $row| $body,
        )
    };
}

mod activation;
mod attention;
mod block;
mod cached_attention;
mod delta_net;
mod epilogue;
mod few_rows;
mod gemm;
mod heads;
mod indexer;
mod loss;
mod math;
mod matmul;
mod norm;
mod optimizer;
mod pack;
mod quantize;
mod routing;
mod rows;
mod simd;
mod streams;
mod target;
mod unpack;

use std::sync::atomic::{AtomicU64, Ordering};

use rayon::prelude::*;

pub use simd::Cpu;

/// The values in one task of a row-wise kernel: enough work to be worth waking a thread.
const TASK_VALUES: usize = 1 << 15;

static FLOPS: AtomicU64 = AtomicU64::new(0);

impl Cpu {
    /// The floating-point operations that this process's matmuls and attention have needed so far.
    pub fn flops_done() -> u64 {
        FLOPS.load(Ordering::Relaxed)
    }

    fn count_flops(flops: usize) {
        FLOPS.fetch_add(flops as u64, Ordering::Relaxed);
    }

    /// Call it through `for_each_row!`, which inlines the `kernel`.
    fn par_rows(self, out: &mut [f32], width: usize, kernel: impl Fn(usize, &mut [f32]) + Sync) {
        let task_rows = (TASK_VALUES / width).max(1);
        out.par_chunks_mut(task_rows * width).enumerate().for_each(|(task, rows)| {
            vectorized!(self, {
                for (index, row) in rows.chunks_mut(width).enumerate() {
                    kernel(task * task_rows + index, row);
                }
            });
        });
    }

    /// Sets each `out[i]` to `kernel(out[i], [inputs[0][i], ...])`.
    fn map<const N: usize>(self, inputs: [&[f32]; N], out: &mut [f32], kernel: impl Fn(f32, [f32; N]) -> f32 + Sync) {
        assert!(inputs.iter().all(|input| input.len() == out.len()));
        for_each_row!(self, out, TASK_VALUES, |chunk, out| {
            let mut inputs = inputs;
            for input in &mut inputs {
                *input = &input[chunk * TASK_VALUES..][..out.len()];
            }
            for i in 0..out.len() {
                out[i] = kernel(out[i], std::array::from_fn(|input| inputs[input][i]));
            }
        });
    }
}

#[inline(always)]
fn row(values: &[f32], index: usize, width: usize) -> &[f32] {
    &values[index * width..][..width]
}
