//! GFLOP/s of the matmul and of attention at real shapes: `cargo bench -p vlft-kernels [INSTRUCTION SET]`.

mod layouts;
mod peak;

use std::time::Instant;

use vlft_kernels::format::Format;
use vlft_kernels::{
    Attention, AttentionGradients, AttentionHeads, AttentionInputs, AttentionMask, Cpu, Dtype, Grouping, SampleWeights,
    Segment,
};

fn values(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i.wrapping_mul(2_654_435_761) % 1999) as f32 / 1000.0 - 1.0).collect()
}

/// The median of seven runs.
fn gflops(flops: usize, mut work: impl FnMut()) -> f64 {
    let mut seconds = [0.0; 7].map(|_| {
        let started = Instant::now();
        work();
        started.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    flops as f64 / seconds[3] / 1e9
}

fn matmul(cpu: Cpu, dtype: Dtype, name: &str, [experts, rows, inputs, outputs]: [usize; 4]) {
    let offsets: Vec<_> = (0..=experts).map(|expert| expert * rows).collect();
    let grouping = Grouping { offsets: Some(&offsets), ..Grouping::default() };
    print!("{name:<28}");
    for format in [Format::Bf16, Format::Fp8, Format::Nf4] {
        let weights = SampleWeights::new(format, [experts, outputs, inputs], [128, 128]);
        for transposed in [true, false] {
            let matrices = weights.matrices(transposed);
            let x = values(experts * rows * matrices[0].rows());
            let mut out = values(experts * rows * matrices[0].cols());
            let flops = 2 * rows * experts * outputs * inputs;
            print!("{:>9.0}", gflops(flops, || cpu.matmul(&x, &matrices, grouping, dtype, &mut out)));
        }
    }
    println!();
}

fn attention(cpu: Cpu, dtype: Dtype, name: &str, [heads, kv_heads, head_dim, length]: [usize; 4], causal: bool) {
    let shape = AttentionHeads::new(heads, kv_heads, head_dim);
    let mask = AttentionMask { causal, ..AttentionMask::default() };
    let problem = Attention { shape, mask, segments: vec![Segment::whole(length)] };
    let q = values(length * heads * head_dim);
    let kv = values(length * kv_heads * head_dim);
    let inputs = AttentionInputs { q: &q, k: &kv, v: &kv };
    let mut out = q.clone();
    let mut logsumexp = values(length * heads);
    let product = 2 * length * q.len() / if causal { 2 } else { 1 };
    let forward = gflops(2 * product, || cpu.attention(&problem, inputs, dtype, &mut out, &mut logsumexp));
    let mut dq = q.clone();
    let mut dk = kv.clone();
    let mut dv = kv.clone();
    let backward = gflops(5 * product, || {
        let gradients = AttentionGradients { q: &mut dq, k: &mut dk, v: &mut dv };
        cpu.attention_backward(&problem, inputs, dtype, [&out, &logsumexp, &q], gradients);
    });
    println!("{name:<28}{forward:>9.0}{backward:>9.0}");
}

fn main() {
    // The last instruction set is the portable one, which is only timed where there is no other.
    let mut cpus = Cpu::available();
    cpus.truncate((cpus.len() - 1).max(1));
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for cpu in cpus.into_iter().filter(|cpu| wanted.is_empty() || wanted.iter().any(|name| name == cpu.name())) {
        let dtype = if cpu.has_bf16() { Dtype::Bf16 } else { Dtype::F32 };
        if let Some((flops, work)) = peak::work(cpu) {
            println!("\npeak of {}: {:.0} GFLOP/s", cpu.name(), gflops(flops, work));
        }
        println!("{:<28}  bf16 xWᵀ  dy W   fp8 xWᵀ  dy W   nf4 xWᵀ  dy W", format!("{}, {dtype:?}", cpu.name()));
        matmul(cpu, dtype, "SmolVLM vision fc1", [1, 1024, 768, 3072]);
        matmul(cpu, dtype, "SmolVLM q_proj", [1, 1024, 576, 576]);
        matmul(cpu, dtype, "30B-A3B q_proj", [1, 2048, 2048, 4096]);
        matmul(cpu, dtype, "30B-A3B experts, 256 rows", [16, 256, 2048, 1536]);
        matmul(cpu, dtype, "30B-A3B experts, 64 rows", [16, 64, 2048, 1536]);
        layouts::table(cpu, dtype);
        println!("{:<28}  forward backward", "attention");
        attention(cpu, dtype, "SmolVLM vision", [12, 12, 64, 1024], false);
        attention(cpu, dtype, "30B-A3B vision", [16, 16, 72, 4096], false);
        attention(cpu, dtype, "30B-A3B decoder", [32, 4, 128, 1024], true);
    }
}
