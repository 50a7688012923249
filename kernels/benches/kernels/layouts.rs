//! Each layout's time for a product and its backward, as a multiple of NF4's.

use std::fs;

use vlft_kernels::format::Format;
use vlft_kernels::format::affine::Coding;
use vlft_kernels::{Cpu, Dtype, Grouping, SampleWeights};

use crate::values;

const ROUNDS: usize = 7;
const NAMES: [&str; 9] = ["nf4", "bf16", "fp8", "int4/128", "int4/32", "mlx4/64", "shuffled", "int8/64", "nvfp4"];

/// The CPU time of all threads, in nanoseconds. Unlike wall time, it hardly depends on what else the machine runs.
fn cpu_time() -> u64 {
    let threads = fs::read_dir("/proc/self/task").expect("this is Linux").flatten();
    let time = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    threads.filter_map(time).sum()
}

pub(crate) fn table(cpu: Cpu, dtype: Dtype) {
    println!("{:<28}{}", "time over NF4's", NAMES[1..].iter().map(|name| format!("{name:>9}")).collect::<String>());
    row(cpu, dtype, "7B down_proj, 256 rows", [1, 256, 18944, 512]);
    row(cpu, dtype, "30B-A3B q_proj, 256 rows", [1, 256, 2048, 4096]);
    row(cpu, dtype, "30B-A3B experts, 64 rows", [8, 64, 2048, 1536]);
    row(cpu, dtype, "30B-A3B experts, 16 rows", [8, 16, 2048, 1536]);
}

fn row(cpu: Cpu, dtype: Dtype, name: &str, [experts, rows, inputs, outputs]: [usize; 4]) {
    let shape = [experts, outputs, inputs];
    let layouts = [
        SampleWeights::new(Format::Nf4, shape, [1, 1]),
        SampleWeights::new(Format::Bf16, shape, [1, 1]),
        SampleWeights::new(Format::Fp8, shape, [128, 128]),
        SampleWeights::affine(4, 128, Coding::ZeroPoint, None, shape),
        SampleWeights::affine(4, 32, Coding::ZeroPoint, None, shape),
        SampleWeights::affine(4, 64, Coding::F16Bias, None, shape),
        SampleWeights::affine(4, 128, Coding::ZeroPoint, Some(outputs), shape),
        SampleWeights::affine(8, 64, Coding::Bf16Bias, None, shape),
        SampleWeights::new(Format::Fp4, shape, [1, 1]),
    ];

    let offsets: Vec<_> = (0..=experts).map(|expert| expert * rows).collect();
    let grouping = Grouping { offsets: Some(&offsets), ..Grouping::default() };
    let [x, dy] = [inputs, outputs].map(|width| values(experts * rows * width));
    let mut dx = x.clone();
    let mut y = dy.clone();
    let mut time = |weights: &SampleWeights| {
        let forward = weights.matrices(true);
        let backward = weights.matrices(false);
        let started = cpu_time();
        cpu.matmul(&x, &forward, grouping, dtype, &mut y);
        cpu.matmul(&dy, &backward, grouping, dtype, &mut dx);
        (cpu_time() - started) as f64
    };
    // The layouts take turns, so that a change in the machine's speed affects them all alike.
    let rounds = [(); ROUNDS].map(|()| layouts.iter().map(&mut time).collect::<Vec<_>>());
    print!("{name:<28}");
    for layout in 1..layouts.len() {
        let mut ratios = rounds.each_ref().map(|times| times[layout] / times[0]);
        ratios.sort_by(f64::total_cmp);
        print!("{:>9.2}", ratios[ROUNDS / 2]);
    }
    println!();
}
