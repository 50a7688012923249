//! The device that the interpreter claims to be, and whose limits it enforces.

use std::sync::LazyLock;

pub(crate) const NAME: &str = "NVIDIA GB10 (PTX interpreter)";
pub(crate) const MULTIPROCESSORS: u32 = 48;

pub(crate) const MAX_THREADS: u32 = 1024;
pub(crate) const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub(crate) const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65_535, 65_535];
pub(crate) const MAX_PARAMETER_BYTES: usize = 32_764;

/// Shared memory that a block may use without asking.
pub(crate) const DEFAULT_SHARED_BYTES: usize = 48 << 10;
/// Shared memory that a block may use after `cuFuncSetAttribute`.
pub(crate) const MAX_SHARED_BYTES: usize = 101_376;
/// The start of each block's shared memory, which belongs to the driver.
pub(crate) const RESERVED_SHARED_BYTES: usize = 1024;

/// 121 is 12.1. Another number changes which PTX is taken, and no other limit.
pub(crate) fn compute_capability() -> u32 {
    setting("CUDA_SIM_CAPABILITY", 121) as u32
}

/// The CUDA version that the driver supports: 13000 is 13.0.
pub(crate) fn driver_version() -> i32 {
    setting("CUDA_SIM_DRIVER", 13_000) as i32
}

pub(crate) fn memory_bytes() -> usize {
    static BYTES: LazyLock<usize> = LazyLock::new(|| setting("CUDA_SIM_MEMORY_MIB", 120 << 10) << 20);
    *BYTES
}

fn setting(name: &str, default: usize) -> usize {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    text.map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("cuda-sim: {name} must be a whole number")))
}
