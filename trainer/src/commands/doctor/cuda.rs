//! A GPU's long self-test.

use anyhow::Result;
use vlft_kernels::cuda::{Form, check_gpu, gpu_count};
use vlft_ops::Cuda;
use vlft_weights::human_bytes;

use super::{Kernel, TestedDevice};

/// Tests every GPU that can be used. For one that cannot, the diagnosis has a notice.
pub(super) fn test_gpus() -> impl Iterator<Item = Result<TestedDevice>> {
    (0..gpu_count().unwrap_or(0)).filter(|&number| check_gpu(number).is_ok()).map(test_gpu)
}

fn test_gpu(number: usize) -> Result<TestedDevice> {
    let cuda = Cuda::open(number)?;
    let memory = cuda.memory()?;
    let free = memory.free.map_or("shared with the CPU".into(), |free| format!("{} free", human_bytes(free as u64)));
    let name = format!("{}, {}, {free}", cuda.name(), human_bytes(memory.total as u64));
    log::info!("testing {}", cuda.name());
    // An interpreter would take hours over a real model's shapes.
    let form = if name.contains("interpreter") { Form::LongButSmall } else { Form::Long };
    let kernels = cuda.self_test(form)?.into_iter().map(Kernel::from).collect();
    Ok(TestedDevice { name, kernels, modules: cuda.module_origins() })
}
