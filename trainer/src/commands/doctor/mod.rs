//! Describes the machine, and tests every kernel on it against its plain reference.

#[cfg(feature = "cuda")]
mod cuda;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::Serialize;
use vlft_kernels::{Cpu, TestResult};
use vlft_weights::human_bytes;

use crate::hardware::device;
use crate::hardware::memory;

/// What [`doctor`] found. A number that is unknown is `None`.
#[derive(Debug, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    memory_bytes: Option<usize>,
    /// Capped by the limit of the process's cgroup, if it has one. The page cache counts as available.
    available_memory_bytes: Option<usize>,
    devices: Vec<TestedDevice>,
    /// Why a GPU that is present cannot be used.
    notice: Option<String>,
    /// Empty if all is well.
    pub faults: Vec<String>,
}

/// A GPU, or one of the CPU's instruction sets.
#[derive(Debug, Serialize)]
struct TestedDevice {
    name: String,
    kernels: Vec<Kernel>,
    /// On a GPU, what the driver loaded for each `.cu` file: a cubin, PTX or a file from the user.
    modules: BTreeMap<&'static str, String>,
}

#[derive(Debug, Default, Serialize)]
struct Kernel {
    name: String,
    /// Relative to the largest expected value.
    error: f64,
    tolerance: f64,
    fault: Option<String>,
    /// The shape on which the kernel was timed.
    shape: Option<String>,
    flops_per_second: Option<f64>,
    bytes_per_second: Option<f64>,
    /// A matmul's speed, where 1 is that of cuBLAS with one bf16 matrix.
    share_of_cublas: Option<f64>,
}

impl From<TestResult> for Kernel {
    fn from(TestResult { kernel, error, tolerance, fault, speed }: TestResult) -> Self {
        let untimed = Self { name: kernel, error, tolerance, fault, ..Self::default() };
        let Some(speed) = speed else { return untimed };
        let rate = |count: u64| (count > 0).then(|| count as f64 / speed.seconds);
        Self {
            flops_per_second: rate(speed.cost.flops),
            bytes_per_second: rate(speed.cost.bytes),
            share_of_cublas: speed.cublas_seconds.map(|seconds| seconds / speed.seconds),
            shape: Some(speed.shape),
            ..untimed
        }
    }
}

fn test_cpu(cpu: Cpu) -> TestedDevice {
    let kernels = cpu.self_test().into_iter().map(Kernel::from).collect();
    TestedDevice { name: format!("cpu ({})", cpu.name()), kernels, modules: BTreeMap::new() }
}

pub fn doctor() -> Diagnosis {
    let memory_bytes = memory::total();
    let available_memory_bytes = memory::available();
    let devices = Cpu::available().into_iter().map(|cpu| anyhow::Ok(test_cpu(cpu)));
    #[cfg(feature = "cuda")]
    let devices = devices.chain(cuda::test_gpus());

    let mut tested = Vec::new();
    let mut faults = Vec::new();
    for device in devices {
        match device {
            Ok(device) => {
                let describe =
                    |kernel: &Kernel| Some(format!("{}: {}: {}", device.name, kernel.name, kernel.fault.as_ref()?));
                faults.extend(device.kernels.iter().filter_map(describe));
                tested.push(device);
            }
            Err(error) => faults.push(format!("{error:#}")),
        }
    }
    Diagnosis { memory_bytes, available_memory_bytes, devices: tested, notice: device::why_no_gpu(), faults }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [total, available] = [self.memory_bytes, self.available_memory_bytes]
            .map(|bytes| bytes.map_or("unknown".into(), |bytes| human_bytes(bytes as u64)));
        let version = env!("CARGO_PKG_VERSION");
        let threads = rayon::current_num_threads();
        writeln!(out, "vlft {version} on {}, {threads} threads", std::env::consts::ARCH)?;
        writeln!(out, "memory: {total}, of which {available} is available")?;
        for TestedDevice { name, kernels, modules } in &self.devices {
            writeln!(out, "\n{name}")?;
            BTreeSet::from_iter(modules.values()).iter().try_for_each(|origin| writeln!(out, "  loaded: {origin}"))?;
            let numbers = ["error", "allowed", "GFLOP/s", "GB/s", "of cuBLAS"].map(|title| format!("{title:>10}"));
            writeln!(out, "  {:<28}{}  timed on", "kernel", numbers.concat())?;
            kernels.iter().try_for_each(|kernel| writeln!(out, "  {kernel}"))?;
        }
        writeln!(out)?;
        self.faults.iter().try_for_each(|fault| writeln!(out, "FAULT: {fault}"))?;
        let has_gpu = self.devices.iter().any(|device| device.name.starts_with("cuda"));
        out.write_str(match (self.faults.is_empty(), has_gpu) {
            (false, _) => "please report these faults, with this output",
            (true, true) => "every kernel agrees with its reference",
            (true, false) => "on the CPU, every kernel agrees with its reference",
        })?;
        match &self.notice {
            Some(notice) => write!(out, "\nno GPU was tested: {notice}"),
            // A GPU that fails its self-test is among the faults, and not among the devices.
            None if self.faults.is_empty() && !has_gpu => {
                write!(out, "\nno GPU was tested: found no NVIDIA GPU or driver")
            }
            None => Ok(()),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let rate = |rate: Option<f64>| rate.map_or(String::new(), |rate| format!("{:.1}", rate / 1e9));
        let flops = rate(self.flops_per_second);
        let bytes = rate(self.bytes_per_second);
        let share = self.share_of_cublas.map_or(String::new(), |share| format!("{:.0}%", 100.0 * share));
        let note = if self.fault.is_some() { "FAULT" } else { self.shape.as_deref().unwrap_or_default() };
        let Self { name, error, tolerance, .. } = self;
        write!(out, "{name:<28}{error:>10.1e}{tolerance:>10.1e}{flops:>10}{bytes:>10}{share:>10}  {note}")
    }
}
