//! The peak FLOP/s of all cores, measured with every operand in a register.
#![allow(unsafe_code)]

use vlft_kernels::Cpu;

/// A count of FLOPs, and a function that performs them. `None` for an instruction set that has no loop here.
#[cfg(target_arch = "x86_64")]
pub(crate) fn work(cpu: Cpu) -> Option<(usize, impl Fn())> {
    use std::arch::x86_64::*;
    use std::hint::black_box;

    const ROUNDS: usize = 10_000_000;
    /// Independent sums: enough to hide the instruction's latency on every port.
    const CHAINS: usize = 14;

    macro_rules! chains {
        ($name:ident, $features:literal, $splat:ident, |$sum:ident, $x:ident| $step:expr) => {
            #[target_feature(enable = $features)]
            fn $name() {
                let $x = black_box($splat(0.0));
                let mut sums = black_box([$splat(1.0); CHAINS]);
                for _ in 0..ROUNDS {
                    for $sum in &mut sums {
                        *$sum = $step;
                    }
                }
                black_box(sums);
            }
        };
    }
    chains!(avx2, "avx2,fma", _mm256_set1_ps, |sum, x| _mm256_fmadd_ps(*sum, x, x));
    chains!(avx512, "avx512f", _mm512_set1_ps, |sum, x| _mm512_fmadd_ps(*sum, x, x));
    chains!(bf16, "avx512f,avx512bf16", _mm512_set1_ps, |sum, x| {
        let pairs = _mm512_cvtne2ps_pbh(x, x);
        _mm512_dpbf16_ps(*sum, pairs, pairs)
    });

    let (each, run): (usize, unsafe fn()) = match cpu.name() {
        "avx2" => (16, avx2),
        "avx512" => (32, avx512),
        "avx512-bf16" => (64, bf16),
        _ => return None,
    };
    // SAFETY: holding `cpu` proves that this CPU has its instructions.
    let on_all_cores = move || drop(rayon::broadcast(|_| unsafe { run() }));
    Some((each * CHAINS * ROUNDS * rayon::current_num_threads(), on_all_cores))
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn work(_: Cpu) -> Option<(usize, fn())> {
    None
}
