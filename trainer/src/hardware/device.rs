//! Opens the device that the config names.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use vlft_kernels::Cpu;
use vlft_ops::Engine;

use crate::config::Device;

/// `local_rank` is this rank's number on its machine. With "auto", the ranks of a machine take its GPUs in turn.
pub(crate) fn open(device: Device, local_rank: usize) -> Result<Engine> {
    let gpu_number = match device {
        Device::Cpu => None,
        Device::Cuda(number) => Some(number),
        Device::Auto => gpu::choose("/".as_ref(), local_rank).unwrap_or_else(|reason| {
            log::warn!(target: vlft_weights::OF_THIS_MACHINE, "using the CPU: {reason}");
            None
        }),
    };
    gpu_number.map_or_else(cpu, |number| gpu::open(number).context("model.device"))
}

/// Uses the fastest instruction set, unless `VLFT_CPU` names another.
fn cpu() -> Result<Engine> {
    let Some(name) = std::env::var("VLFT_CPU").ok().filter(|name| !name.is_empty()) else { return Ok(Engine::cpu()) };
    let names = Vec::from_iter(Cpu::available().into_iter().map(Cpu::name)).join(", ");
    let cpu = Cpu::available().into_iter().find(|cpu| cpu.name() == name);
    cpu.map(Engine::with_kernels).with_context(|| format!("VLFT_CPU is {name:?}; this CPU has {names}"))
}

/// The number of the GPU that "auto" takes, or None on a machine without one. The error says why a GPU cannot be used.
type Choice = Result<Option<usize>, String>;

/// Why this machine's GPU cannot be used, and the remedy. None if it can be used, or if there is no GPU.
pub(crate) fn why_no_gpu() -> Option<String> {
    gpu::choose("/".as_ref(), 0).err()
}

#[cfg(feature = "cuda")]
mod gpu {
    use vlft_kernels::cuda::{Unusable, check_gpu, gpu_count};

    use super::*;

    pub(super) fn open(number: usize) -> Result<Engine> {
        Engine::cuda(number)
    }

    pub(super) fn choose(root: &Path, local_rank: usize) -> Choice {
        let number = gpu_count().map(|count| local_rank % count);
        match number.and_then(|number| check_gpu(number).map(|_| number)) {
            Ok(number) => Ok(Some(number)),
            Err(Unusable::NoDriver) if !has_nvidia_gpu(root) => Ok(None),
            Err(reason) => Err(reason.to_string()),
        }
    }
}

#[cfg(not(feature = "cuda"))]
mod gpu {
    use super::*;

    const REMEDY: &str = "install a released binary, or build with `--features cuda`";

    pub(super) fn open(_: usize) -> Result<Engine> {
        anyhow::bail!("this build does not have CUDA; set the device to \"cpu\", or {REMEDY}")
    }

    pub(super) fn choose(root: &Path, _: usize) -> Choice {
        if !has_nvidia_gpu(root) {
            return Ok(None);
        }
        Err(format!("this machine has an NVIDIA GPU, but this build has no CUDA; to use it, {REMEDY}"))
    }
}

/// The driver's files show a GPU on Linux, in a container and under WSL. The PCI bus shows one without any driver.
fn has_nvidia_gpu(root: &Path) -> bool {
    const NVIDIA: &str = "0x10de";
    const DISPLAY_CONTROLLER: &str = "0x03";
    let driver_files = ["proc/driver/nvidia/gpus", "dev/nvidiactl", "usr/lib/wsl/lib/libcuda.so.1"];
    let mut pci_devices = fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    driver_files.iter().any(|file| root.join(file).exists())
        || pci_devices.any(|device| {
            let attribute = |name: &str| fs::read_to_string(device.path().join(name)).unwrap_or_default();
            attribute("vendor").starts_with(NVIDIA) && attribute("class").starts_with(DISPLAY_CONTROLLER)
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(not(feature = "cuda"))]
    #[test]
    fn a_machine_with_a_gpu_is_told_of_the_cuda_build() {
        let root = tempfile::tempdir().unwrap();
        assert!(matches!(gpu::choose(root.path(), 0), Ok(None)));
        fs::create_dir_all(root.path().join("proc/driver/nvidia/gpus")).unwrap();
        assert!(matches!(gpu::choose(root.path(), 0), Err(advice) if advice.contains("--features cuda")));
    }

    #[test]
    fn a_gpu_is_seen_with_its_driver_or_without() {
        let has_gpu = |files: &[(&str, &str)]| {
            let root = tempfile::tempdir().unwrap();
            for (name, text) in files {
                fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
                fs::write(root.path().join(name), text).unwrap();
            }
            has_nvidia_gpu(root.path())
        };
        let on_pci = |vendor, class| {
            has_gpu(&[("sys/bus/pci/devices/0/vendor", vendor), ("sys/bus/pci/devices/0/class", class)])
        };
        assert!(!has_gpu(&[]) && has_gpu(&[("dev/nvidiactl", "")]));
        assert!(on_pci("0x10de\n", "0x030200\n"));
        // NVIDIA's PCI bridge, and Intel's graphics.
        assert!(!on_pci("0x10de\n", "0x060400\n") && !on_pci("0x8086\n", "0x030000\n"));
    }
}
