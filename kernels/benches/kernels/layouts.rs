//! Each layout's time for a product and its backward, as a multiple of NF4's.

use std::fs;

use half::bf16;
use vlft_kernels::format::affine::Coding;
use vlft_kernels::format::{Sample, nf4};
use vlft_kernels::{Cpu, Dtype, Elements, Grouping, Matrix};

use crate::values;

const ROUNDS: usize = 7;
const NAMES: [&str; 9] = ["nf4", "bf16", "fp8", "int4/128", "int4/32", "mlx4/64", "shuffled", "int8/64", "nvfp4"];

/// Of all threads, in nanoseconds. Unlike the clock's, this time hardly depends on what else the machine runs.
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
    let shape = [experts * outputs, inputs];
    let weights = values(experts * outputs * inputs);
    let brain: Vec<_> = weights.iter().map(|&weight| bf16::from_f32(weight)).collect();
    let fp8: Vec<_> = weights.iter().map(|weight| (weight.abs() * 120.0) as u8).collect();
    let mut codes = vec![0; weights.len() / 2];
    let mut scales = vec![0.0; weights.len() / nf4::BLOCK];
    cpu.quantize_nf4(&weights, &mut codes, &mut scales);
    let samples = [
        Sample::affine(4, 128, Coding::ZeroPoint, shape),
        Sample::affine(4, 32, Coding::ZeroPoint, shape),
        Sample::affine(4, 64, Coding::F16Bias, shape),
        Sample::shuffled(4, 128, Coding::ZeroPoint, shape, outputs),
        Sample::affine(8, 64, Coding::Bf16Bias, shape),
        Sample::fp4(shape),
    ];
    let mut layouts = vec![
        Elements::Nf4 { codes: &codes, scales: &scales },
        Elements::Bf16(&brain),
        Elements::Fp8 { codes: &fp8, scales: &scales, block: [128, 128] },
    ];
    layouts.extend(samples.iter().map(Sample::elements));

    let offsets: Vec<_> = (0..=experts).map(|expert| expert * rows).collect();
    let grouping = Grouping { offsets: Some(&offsets), ..Grouping::default() };
    let [x, dy] = [inputs, outputs].map(|width| values(experts * rows * width));
    let mut dx = x.clone();
    let mut y = dy.clone();
    let mut time = |elements: &Elements| {
        let stack = Matrix::new(*elements, shape[0], shape[1]);
        let backward: Vec<_> = (0..experts).map(|at| stack.slice_rows(at * outputs..(at + 1) * outputs)).collect();
        let (forward, started): (Vec<_>, _) = (backward.iter().map(|matrix| matrix.t()).collect(), cpu_time());
        cpu.matmul(&x, &forward, grouping, dtype, &mut y);
        cpu.matmul(&dy, &backward, grouping, dtype, &mut dx);
        (cpu_time() - started) as f64
    };
    // The layouts take turns, so that a change in the machine's speed meets them all.
    let rounds = [(); ROUNDS].map(|()| layouts.iter().map(&mut time).collect::<Vec<_>>());
    print!("{name:<28}");
    for layout in 1..layouts.len() {
        let mut ratios = rounds.each_ref().map(|times| times[layout] / times[0]);
        ratios.sort_by(f64::total_cmp);
        print!("{:>9.2}", ratios[ROUNDS / 2]);
    }
    println!();
}
