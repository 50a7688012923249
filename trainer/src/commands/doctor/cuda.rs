//! A GPU's long self-test.

use anyhow::Result;
use vlft_kernels::cuda::{Form, TestResult, check_gpu, gpu_count};
use vlft_ops::Cuda;
use vlft_weights::human_bytes;

use super::{Kernel, TestedDevice};

/// Every GPU that can be used. The diagnosis has a notice for one that cannot.
pub(super) fn examine_all() -> impl Iterator<Item = Result<TestedDevice>> {
    (0..gpu_count().unwrap_or(0)).filter(|&number| check_gpu(number).is_ok()).map(examine)
}

fn examine(number: usize) -> Result<TestedDevice> {
    let cuda = Cuda::open(number)?;
    let memory = cuda.memory()?;
    let free = memory.free.map_or("shared with the CPU".into(), |free| format!("{} free", human_bytes(free as u64)));
    let name = format!("{}, {}, {free}", cuda.name(), human_bytes(memory.total as u64));
    log::info!("testing {}", cuda.name());
    // An interpreter would take hours over a real model's shapes.
    let form = if name.contains("interpreter") { Form::LongButSmall } else { Form::Long };
    let kernels = cuda.self_test(form)?.into_iter().map(describe).collect();
    Ok(TestedDevice { name, kernels, modules: cuda.module_origins() })
}

fn describe(TestResult { kernel, error, tolerance, fault, speed }: TestResult) -> Kernel {
    let untimed = Kernel { name: kernel, error, tolerance, fault, ..Kernel::default() };
    let Some(speed) = speed else { return untimed };
    let rate = |count: u64| (count > 0).then(|| count as f64 / speed.seconds);
    Kernel {
        flops_per_second: rate(speed.cost.flops),
        bytes_per_second: rate(speed.cost.bytes),
        share_of_cublas: speed.cublas_seconds.map(|seconds| seconds / speed.seconds),
        shape: Some(speed.shape),
        ..untimed
    }
}
