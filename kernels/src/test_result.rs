//! What a self-test reports about a kernel.

use crate::Cost;

#[derive(Clone, Debug)]
pub struct TestResult {
    pub kernel: String,
    /// The error of the kernel's worst case, relative to the largest expected value. Infinite for a NaN or a failed
    /// launch.
    pub error: f64,
    /// The error that the worst case allowed.
    pub tolerance: f64,
    /// Why the kernel failed. On a GPU the conservative path has replaced the kernel, and the user should be warned.
    pub fault: Option<String>,
    pub speed: Option<Speed>,
}

/// The time of one call of a kernel, including the small launches that prepare its inputs.
#[derive(Clone, Debug)]
pub struct Speed {
    pub shape: String,
    pub seconds: f64,
    pub cost: Cost,
    /// For a matmul on a GPU: cuBLAS's time to multiply as many rows by a single bf16 matrix of the same shape.
    pub cublas_seconds: Option<f64>,
}

impl TestResult {
    pub(crate) fn new(kernel: &str, error: f64, tolerance: f64, speed: Option<Speed>) -> Self {
        let fault = (error > tolerance).then(|| match error {
            f64::INFINITY => "it gives NaN or infinity".into(),
            _ => format!("its error is {error:.1e}, above {tolerance:.1e}"),
        });
        Self { kernel: kernel.into(), error, tolerance, speed: speed.filter(|_| fault.is_none()), fault }
    }

    /// Keeps one result for each kernel: the error of its worst case, and the speed of its latest.
    pub(crate) fn merge_into(self, results: &mut Vec<Self>) {
        match results.iter_mut().find(|known| known.kernel == self.kernel) {
            None => results.push(self),
            Some(known) if known.fault.is_some() => {}
            Some(known) if self.fault.is_some() || self.error * known.tolerance > known.error * self.tolerance => {
                *known = self;
            }
            Some(known) => known.speed = self.speed,
        }
    }
}
