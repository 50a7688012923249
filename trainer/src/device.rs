//! Opens the device that the config names.

use anyhow::{Context, Result};
use vlft_kernels::Cpu;
use vlft_ops::Engine;

use crate::Launch;
use crate::config::{Device, ModelSettings};

pub(crate) fn open(settings: &ModelSettings) -> Result<Engine> {
    let engine = match settings.device {
        Device::Cpu => cpu()?,
        Device::Cuda(number) => cuda(number)?,
        // Ranks on one machine take its GPUs in turn.
        Device::Auto if gpus() > 0 => cuda(Launch::detect().local_rank % gpus())?,
        Device::Auto => {
            if let Some(reason) = why_no_gpu() {
                log::warn!(target: vlft_weights::OF_THIS_MACHINE, "using the CPU: {reason}");
            }
            cpu()?
        }
    };
    Ok(match settings.dtype.dtype() {
        Some(dtype) => engine.with_dtype(dtype),
        None => engine,
    })
}

/// `VLFT_CPU` names an instruction set other than the fastest.
fn cpu() -> Result<Engine> {
    let Some(name) = std::env::var("VLFT_CPU").ok().filter(|name| !name.is_empty()) else { return Ok(Engine::cpu()) };
    let (cpus, names) = (Cpu::available(), Vec::from_iter(Cpu::available().into_iter().map(Cpu::name)).join(", "));
    let cpu = cpus.into_iter().find(|cpu| cpu.name() == name);
    cpu.map(Engine::with_kernels).with_context(|| format!("VLFT_CPU is {name:?}; this CPU has {names}"))
}

#[cfg(feature = "cuda")]
fn cuda(number: usize) -> Result<Engine> {
    Engine::cuda(number).context("model.device")
}

#[cfg(feature = "cuda")]
fn gpus() -> usize {
    vlft_ops::Cuda::count().unwrap_or(0)
}

/// What a user who may expect a GPU should be told, where none is used.
#[cfg(feature = "cuda")]
pub(crate) fn why_no_gpu() -> Option<String> {
    let cause = vlft_ops::Cuda::count().map_or_else(|error| format!("{error:#}"), |_| "there is no GPU".into());
    (gpus() == 0).then(|| format!("{cause}; see what nvidia-smi says, and whether CUDA_VISIBLE_DEVICES is set"))
}

#[cfg(not(feature = "cuda"))]
const CUDA_BUILD: &str = "run `cargo install --locked --path trainer --features cuda` in vlft's source folder";

#[cfg(not(feature = "cuda"))]
fn cuda(_: usize) -> Result<Engine> {
    anyhow::bail!("model.device asks for CUDA, which this build does not have; set it to \"cpu\", or {CUDA_BUILD}")
}

#[cfg(not(feature = "cuda"))]
fn gpus() -> usize {
    0
}

/// What a user who may expect a GPU should be told, where none is used.
#[cfg(not(feature = "cuda"))]
pub(crate) fn why_no_gpu() -> Option<String> {
    advice_for("/".as_ref())
}

/// The driver's files show a GPU: on Linux, in a container, and under WSL.
#[cfg(not(feature = "cuda"))]
fn advice_for(root: &std::path::Path) -> Option<String> {
    let signs = ["proc/driver/nvidia/gpus", "dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"];
    let advice = format!("this machine has an NVIDIA GPU, but this build has no CUDA; to use it, {CUDA_BUILD}");
    signs.iter().any(|sign| root.join(sign).exists()).then_some(advice)
}

#[cfg(all(test, not(feature = "cuda")))]
mod tests {
    #[test]
    fn a_machine_with_a_gpu_is_told_of_the_cuda_build() {
        let root = tempfile::tempdir().unwrap();
        assert_eq!(super::advice_for(root.path()), None);
        std::fs::create_dir_all(root.path().join("proc/driver/nvidia/gpus")).unwrap();
        assert!(super::advice_for(root.path()).unwrap().contains("--features cuda"));
    }
}
