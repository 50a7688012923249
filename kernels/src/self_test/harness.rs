//! What a test case consists of, whichever device runs it.

use super::samples::{Random, Sample};
#[cfg(feature = "cuda")]
use crate::cuda::{Gpu, Result, ViewMut};
use crate::{Cost, Cpu, Dtype};

/// The relative error that a kernel in `f32` may have, unless its case says otherwise.
pub(super) const DEFAULT_TOLERANCE: f64 = 1e-5;

/// Describes one comparison of a kernel with its reference.
pub(super) struct Case {
    pub(super) shape: String,
    /// The kernel adds to its outputs, so it is run both on blank outputs and on outputs that hold values.
    pub(super) adds: bool,
    pub(super) cpu_kernel: String,
    pub(super) cpu_tolerance: f64,
    /// The work of one call on the CPU. A GPU counts its work as it launches.
    pub(super) cpu_cost: Cost,

    // The rest applies on a GPU only.
    /// The name of the kernel, or the prefix that the names of several share.
    pub(super) kernel: String,
    pub(super) tolerance: f64,
    /// The kernel is on the fast path, so the conservative path can replace it. Other cases run on that path.
    pub(super) fast: bool,
    /// How many of the last outputs are `f32` even when activations are stored in bf16.
    pub(super) f32_outputs: usize,
    /// The reference is too slow for the shapes that are timed, where the CPU's tuned kernel takes its place.
    pub(super) has_slow_reference: bool,
    /// The only indices of the output that are compared, where the reference would take too long for all of them.
    pub(super) sampled: Option<Vec<usize>>,
}

impl Case {
    /// For a kernel that overwrites its outputs.
    pub(super) fn writing(kernel: &str, shape: &str) -> Self {
        Self {
            shape: shape.into(),
            adds: false,
            cpu_kernel: kernel.into(),
            cpu_tolerance: DEFAULT_TOLERANCE,
            cpu_cost: Cost::default(),
            kernel: kernel.into(),
            tolerance: DEFAULT_TOLERANCE,
            fast: false,
            f32_outputs: 0,
            has_slow_reference: false,
            sampled: None,
        }
    }

    pub(super) fn adding(kernel: &str, shape: &str) -> Self {
        Self { adds: true, ..Self::writing(kernel, shape) }
    }

    pub(super) fn on_cpu(self, kernel: &str, tolerance: f64, cost: Cost) -> Self {
        Self { cpu_kernel: kernel.into(), cpu_tolerance: tolerance, cpu_cost: cost, ..self }
    }
}

/// Runs cases on one device, and collects their results.
pub(super) trait KernelTest {
    fn random(&mut self) -> &mut Random;

    /// The type in which the device stores activations.
    fn storage(&self) -> Dtype;

    /// Compares a kernel whose outputs have the lengths `lens` with its reference.
    ///
    /// `on_host` calls the tuned kernel of the instruction set that it is given, or else the reference.
    fn check<const N: usize>(
        &mut self,
        case: Case,
        lens: [usize; N],
        on_host: impl Fn(Option<Cpu>, [&mut [f32]; N]),
        #[cfg(feature = "cuda")] on_gpu: impl Fn(&Gpu, [ViewMut; N]) -> Result<()>,
    );

    /// Uniform values in [-`range`, `range`), stored in `f32`.
    fn sample(&mut self, len: usize, range: f32) -> Sample {
        Sample::new(self.random().values(len, range))
    }

    /// Uniform values in [-`range`, `range`), stored as the device stores activations.
    fn activations(&mut self, len: usize, range: f32) -> Sample {
        Sample::stored_as(self.storage(), self.random().values(len, range))
    }
}

/// Calls the kernel of this name on `cpu`, an `Option<Cpu>`, or its reference for `None`.
macro_rules! on_host {
    ($cpu:expr, $kernel:ident($($argument:expr),*)) => {
        match $cpu {
            Some(cpu) => $crate::Cpu::$kernel(cpu, $($argument),*),
            None => $crate::reference::$kernel($($argument),*),
        }
    };
}

/// [`KernelTest::check`] for a case that is a single call. Without a last closure, a GPU makes the same call.
macro_rules! check {
    ($test:expr, $case:expr, $lens:expr, |$outputs:pat_param| $kernel:ident($($argument:expr),*)) => {
        check!($test, $case, $lens, |$outputs| $kernel($($argument),*), |gpu, $outputs| {
            gpu.$kernel($($crate::self_test::upload::OnGpu::on($argument, gpu)?),*)
        })
    };
    ($test:expr, $case:expr, $lens:expr, |$outputs:pat_param| $kernel:ident($($argument:expr),*), $on_gpu:expr) => {
        $test.check(
            $case,
            $lens,
            |cpu, $outputs| $crate::self_test::harness::on_host!(cpu, $kernel($($argument),*)),
            #[cfg(feature = "cuda")]
            $on_gpu,
        )
    };
}

pub(super) use {check, on_host};

pub(super) fn largest_magnitude(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// The largest difference over the largest expected value. Infinite if either side has a NaN.
pub(super) fn relative_error(got: &[f32], want: &[f32]) -> f64 {
    assert_eq!(got.len(), want.len());
    let differences = got.iter().zip(want).map(|(&got, &want)| (f64::from(got) - f64::from(want)).abs());
    let worst = differences.map(|value| if value.is_nan() { f64::INFINITY } else { value }).fold(0.0, f64::max);
    if worst == 0.0 || worst.is_infinite() { worst } else { worst / f64::from(largest_magnitude(want)) }
}
