//! Runs one check, judges it, and acts on the verdict.

use std::collections::BTreeMap;
use std::time::Instant;

use super::samples::{Random, Sample};
use super::{Speed, TestResult};
use crate::cuda::{CONSERVATIVE_VARIABLE, Cost, Error, Gpu, Result, ViewMut, lock};
use crate::{Cpu, Dtype};

/// What storing outputs in bf16 adds to a tolerance. One rounding costs up to 2^-8 of a value, and a sum may be twice
/// the largest expected value. The terms that a scattering product sums have been rounded as well.
const BF16_STORAGE: f64 = 3.0 / 256.0;

/// What is being checked.
pub(super) struct Case {
    /// The name of the kernel, or what the names of several begin with.
    pub(super) kernel: String,
    pub(super) shape: String,
    pub(super) tolerance: f64,
    /// It has a substitute. All other cases run on the conservative path.
    pub(super) fast: bool,
    /// It adds to its outputs, and is checked both on blank ones and on others.
    pub(super) adds: bool,
    /// How many of its last outputs are `f32` however activations are stored.
    pub(super) wide_outputs: usize,
    /// The only places of its output that are compared with the reference, where that would take too long for all.
    pub(super) sampled: Option<Vec<usize>>,
}

impl Case {
    /// A kernel without a substitute that computes in `f32` and overwrites its outputs.
    pub(super) fn writing(kernel: &str, shape: &str) -> Self {
        Self {
            kernel: kernel.into(),
            shape: shape.into(),
            tolerance: 1e-5,
            fast: false,
            adds: false,
            wide_outputs: 0,
            sampled: None,
        }
    }

    pub(super) fn adding(kernel: &str, shape: &str) -> Self {
        Self { adds: true, ..Self::writing(kernel, shape) }
    }
}

/// Launches the kernel under test on its outputs.
type Run<'a, const N: usize> = &'a dyn Fn(&Gpu, [ViewMut; N]) -> Result<()>;

/// A series of checks. It leaves the GPU's path and costs as it found them.
pub(in crate::cuda) struct KernelTest<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) random: Random,
    /// The type in which activations are stored.
    pub(in crate::cuda) storage: Dtype,
    /// While timing, the calls to average over.
    timed_calls: Option<u32>,
    results: Vec<TestResult>,
    was_conservative: bool,
    earlier_costs: BTreeMap<String, Cost>,
}

impl Drop for KernelTest<'_> {
    fn drop(&mut self) {
        self.restore_path();
        self.gpu.paths().tiles_only = false;
        *lock(&self.gpu.costs) = std::mem::take(&mut self.earlier_costs);
    }
}

impl<'a> KernelTest<'a> {
    pub(in crate::cuda) fn new(gpu: &'a Gpu) -> Self {
        let was_conservative = gpu.paths().conservative;
        let earlier_costs = gpu.take_costs();
        gpu.paths().tiles_only = true;
        Self {
            gpu,
            random: Random::default(),
            storage: Dtype::F32,
            timed_calls: None,
            results: Vec::new(),
            was_conservative,
            earlier_costs,
        }
    }

    /// Each check chooses a path, and leaves the GPU on it.
    pub(super) fn restore_path(&self) {
        self.gpu.set_conservative(self.was_conservative);
    }

    pub(super) fn start_timing(&mut self, calls: u32) {
        self.timed_calls = Some(calls);
    }

    /// Timed products are too large for the plain references, so the CPU's tuned kernels give their expected values.
    pub(super) fn tuned_cpu(&self) -> Option<Cpu> {
        self.timed_calls.map(|_| Cpu::fastest())
    }

    pub(in crate::cuda) fn results(mut self) -> Vec<TestResult> {
        std::mem::take(&mut self.results)
    }

    /// Uniform values in [-`size`, `size`).
    pub(super) fn sample(&mut self, len: usize, size: f32) -> Result<Sample> {
        Sample::new(self.gpu, self.random.values(len, size))
    }

    /// The same, in the exam's storage.
    pub(super) fn activations(&mut self, len: usize, size: f32) -> Result<Sample> {
        Sample::stored_as(self.gpu, self.storage, self.random.values(len, size))
    }

    /// `plain` computes on zeroed outputs of the lengths `lens` what `run` should.
    pub(super) fn check<const N: usize>(
        &mut self,
        mut case: Case,
        lens: [usize; N],
        plain: impl FnOnce([&mut [f32]; N]),
        run: impl Fn(&Gpu, [ViewMut; N]) -> Result<()>,
    ) -> Result<()> {
        if case.fast && (self.was_conservative || self.gpu.paths().switched_off.contains(&case.kernel)) {
            return Ok(());
        }
        if self.storage == Dtype::Bf16 && case.wide_outputs < N {
            case.tolerance += BF16_STORAGE;
        }
        let mut expected = lens.map(|len| vec![0.0; len]);
        plain(expected.each_mut().map(Vec::as_mut_slice));
        self.hold_against(&expected, case, &run)
    }

    fn hold_against<const N: usize>(&mut self, expected: &[Vec<f32>; N], case: Case, run: Run<N>) -> Result<()> {
        self.gpu.set_conservative(!case.fast);
        let mut result = self.judge(&case, expected, run)?;
        if let Some(fault) = &result.fault {
            let mut failure = format!("the CUDA kernel {} fails its self-test on {}: {fault}", case.kernel, case.shape);
            if !case.fast {
                return Err(Error::Message(failure));
            }
            self.gpu.paths().switched_off.insert(case.kernel.clone());
            self.gpu.set_conservative(true);
            if let Some(fault) = self.judge(&Case { fast: false, ..case }, expected, run)?.fault {
                // A bad address spoils the context for every later launch, so a new process may do better.
                failure += &format!("; and so does its substitute: {fault}. Try {CONSERVATIVE_VARIABLE}=1");
                return Err(Error::Message(failure));
            }
            result.speed = None;
        }
        self.record(result);
        Ok(())
    }

    /// While timing, notes beside `kernel`'s speed that of `run`, which calls cuBLAS.
    pub(super) fn time_cublas(&mut self, kernel: &str, run: impl FnOnce(&Gpu, u32) -> Result<f64>) -> Result<()> {
        let speed = self.results.iter_mut().find(|known| known.kernel == kernel).and_then(|known| known.speed.as_mut());
        if let Some((speed, calls)) = speed.zip(self.timed_calls) {
            speed.cublas_seconds = Some(run(self.gpu, calls)?);
        }
        Ok(())
    }

    fn judge<const N: usize>(&mut self, case: &Case, expected: &[Vec<f32>; N], run: Run<N>) -> Result<TestResult> {
        let Case { kernel, tolerance, .. } = case;
        let (error, speed, fault) = match self.measure(case, expected, run) {
            Ok((error, speed)) if error <= *tolerance => (error, speed, None),
            Ok((error, _)) if error.is_infinite() => (error, None, Some("it gives NaN or infinity".into())),
            Ok((error, _)) => (error, None, Some(format!("its error is {error:.1e}, above {tolerance:.1e}"))),
            Err(Error::OutOfMemory) => return Err(Error::OutOfMemory),
            Err(failure) => (f64::INFINITY, None, Some(failure.to_string())),
        };
        Ok(TestResult { kernel: kernel.clone(), error, tolerance: *tolerance, fault, speed })
    }

    fn measure<const N: usize>(
        &mut self,
        case: &Case,
        expected: &[Vec<f32>; N],
        run: Run<N>,
    ) -> Result<(f64, Option<Speed>)> {
        let lens = expected.each_ref().map(Vec::len);
        let mut outputs = self.outputs_of_nan(case, lens)?;
        self.gpu.take_costs();
        run(self.gpu, blank(&mut outputs))?;
        let first = self.download_all(&outputs)?;
        let launched = self.gpu.take_costs().keys().any(|name| name.starts_with(&case.kernel));
        assert!(launched || !case.fast, "the check of {} does not launch it", case.kernel);
        let errors = first.iter().zip(expected).map(|(got, want)| match &case.sampled {
            Some(places) => relative_error(&pick(got, places), &pick(want, places)),
            None => relative_error(got, want),
        });
        let mut error = errors.fold(0.0, f64::max);

        // A race shows as results that differ from one run to the next.
        let mut outputs = self.outputs_of_nan(case, lens)?;
        self.gpu.take_costs();
        run(self.gpu, blank(&mut outputs))?;
        let mut cost = Cost::default();
        self.gpu.take_costs().into_values().for_each(|part| cost += part);
        let time = |calls| seconds_a_call(self.gpu, calls, || run(self.gpu, blank(&mut outputs)));
        let seconds = self.timed_calls.map(time).transpose()?;
        let same_bits = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(a, b)| a.to_bits() == b.to_bits());
        if !self.download_all(&outputs)?.iter().zip(&first).all(|(last, first)| same_bits(last, first)) {
            return Err(Error::Message("its results do not repeat".into()));
        }
        if let Some(seconds) = seconds {
            return Ok((error, Some(Speed { shape: case.shape.clone(), seconds, cost, cublas_seconds: None })));
        }
        if case.adds {
            // Starts of the size of what is added, so that neither hides the other.
            let starts = expected.each_ref().map(|want| self.random.values(want.len(), largest(want)));
            let mut outputs = self.upload_all(case, starts)?;
            run(self.gpu, outputs.each_mut().map(Sample::view_mut))?;
            for ((got, start), want) in self.download_all(&outputs)?.iter().zip(&outputs).zip(expected) {
                let added: Vec<_> = got.iter().zip(&start.host).map(|(got, start)| got - start).collect();
                error = error.max(relative_error(&added, want));
            }
        }
        Ok((error, None))
    }

    /// NaN shows any value that a kernel reads, or does not write.
    fn outputs_of_nan<const N: usize>(&self, case: &Case, lens: [usize; N]) -> Result<[Sample; N]> {
        self.upload_all(case, lens.map(|len| vec![f32::NAN; len]))
    }

    fn upload_all<const N: usize>(&self, case: &Case, all: [Vec<f32>; N]) -> Result<[Sample; N]> {
        let dtype = |index: usize| if index + case.wide_outputs < N { self.storage } else { Dtype::F32 };
        array_of(all.into_iter().enumerate().map(|(index, values)| Sample::stored_as(self.gpu, dtype(index), values)))
    }

    fn download_all<const N: usize>(&self, outputs: &[Sample; N]) -> Result<[Vec<f32>; N]> {
        array_of(outputs.iter().map(|output| self.gpu.download_reals(output.view())))
    }

    /// Keeps one finding for each kernel: that of its worst check, with its latest speed.
    fn record(&mut self, new: TestResult) {
        let Some(known) = self.results.iter_mut().find(|known| known.kernel == new.kernel) else {
            return self.results.push(new);
        };
        if new.error * known.tolerance > known.error * new.tolerance {
            *known = new;
        } else {
            known.speed = new.speed;
        }
    }
}

fn array_of<T, const N: usize>(results: impl Iterator<Item = Result<T>>) -> Result<[T; N]> {
    let mut all = results.collect::<Result<Vec<_>>>()?.into_iter();
    Ok(std::array::from_fn(|_| all.next().expect("there are N outputs")))
}

fn blank<const N: usize>(outputs: &mut [Sample; N]) -> [ViewMut<'_>; N] {
    outputs.each_mut().map(|output| output.view_mut().blank())
}

/// The mean time of `call`, which should have run once before.
pub(super) fn seconds_a_call(gpu: &Gpu, calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    gpu.wait()?;
    let start = Instant::now();
    (0..calls).try_for_each(|_| call())?;
    gpu.wait()?;
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}

fn pick(values: &[f32], places: &[usize]) -> Vec<f32> {
    places.iter().map(|&place| values[place]).collect()
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// Relative to the largest expected value, and infinite if either side has a NaN.
fn relative_error(got: &[f32], want: &[f32]) -> f64 {
    let distance = |(got, want): (&f32, &f32)| (f64::from(*got) - f64::from(*want)).abs();
    let distances = got.iter().zip(want).map(distance).map(|apart| if apart.is_nan() { f64::INFINITY } else { apart });
    let worst = distances.fold(0.0, f64::max);
    if worst == 0.0 || worst.is_infinite() { worst } else { worst / f64::from(largest(want)) }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::cuda::Options;

    /// Checks a kernel that should add ones, and adds `values[0]` on the fast path and `values[1]` on the other.
    /// `None` is a launch that fails.
    fn verdict(fast: bool, values: [Option<f32>; 2]) -> Result<(TestResult, Gpu)> {
        let gpu = Gpu::open(0, &Options::default())?;
        let mut test = KernelTest::new(&gpu);
        let case = Case { fast, ..Case::adding("add_scaled", "3") };
        let x = Sample::new(test.gpu, vec![1.0; 3])?;
        test.check(
            case,
            [3],
            |[out]| out.fill(1.0),
            |gpu, [out]| {
                let value = values[usize::from(!gpu.trusts("add_scaled"))];
                gpu.add_scaled(x.view(), value.ok_or_else(|| Error::Message("refused".into()))?, out)
            },
        )?;
        Ok((test.results().remove(0), gpu))
    }

    #[test]
    fn a_fast_kernel_that_fails_is_switched_off_and_reported() {
        for (value, fault) in [(Some(1.001), "its error is 1.0e-3"), (Some(f32::NAN), "NaN"), (None, "refused")] {
            let (result, gpu) = verdict(true, [value, Some(1.0)]).unwrap();
            assert!(result.fault.unwrap().contains(fault));
            assert!(!gpu.trusts("add_scaled") && gpu.trusts("another"));
        }
    }

    #[test]
    fn a_lack_of_memory_is_no_fault_of_a_kernel() {
        let gpu = Gpu::dry_run();
        let case = Case { fast: true, ..Case::writing("any", "") };
        let outcome = KernelTest::new(&gpu).check(case, [1], |_| (), |_, _| Err(Error::OutOfMemory));
        assert!(matches!(outcome, Err(Error::OutOfMemory)) && gpu.trusts("any"));
    }

    #[test]
    fn a_result_within_the_tolerance_must_still_repeat() {
        let gpu = Gpu::open(0, &Options::default()).unwrap();
        let x = Sample::new(&gpu, vec![1.0; 3]).unwrap();
        let scale = Cell::new(1f32);
        let drifting =
            |gpu: &Gpu, [out]: [ViewMut; 1]| gpu.add_scaled(x.view(), scale.replace(scale.get().next_up()), out);
        let verdict =
            KernelTest::new(&gpu).check(Case::writing("add_scaled", "3"), [3], |[out]| out.fill(1.0), drifting);
        assert!(verdict.unwrap_err().to_string().contains("do not repeat"));
    }

    #[test]
    fn a_failure_without_a_sound_substitute_is_an_error() {
        assert!(verdict(false, [Some(1.0), Some(f32::NAN)]).is_err());
        assert!(verdict(true, [Some(2.0), Some(2.0)]).is_err());
    }
}
