//! Runs cases on a GPU, and switches off the fast kernels that fail.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::cuda::{Buffer, CONSERVATIVE_VARIABLE, Error, Gpu, Result, ViewMut, lock};
use crate::self_test::harness::{Case, KernelTest, largest_magnitude, relative_error};
use crate::self_test::samples::{Random, Sample};
use crate::self_test::upload::upload_as;
use crate::{Cost, Cpu, Dtype, Speed, TestResult};

/// What storing outputs in bf16 adds to a tolerance. One rounding costs up to 2^-8 of a value, and a sum may be twice
/// the largest expected value. The terms that a scattering product sums have been rounded as well.
const BF16_STORAGE: f64 = 3.0 / 256.0;

/// Launches the kernel under test on its outputs.
type Run<'a, const N: usize> = &'a dyn Fn(&Gpu, [ViewMut; N]) -> Result<()>;

/// A series of cases. Dropping it restores the GPU's choice of path and its count of costs.
pub(super) struct GpuTest<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) random: Random,
    pub(super) storage: Dtype,
    /// While kernels are timed: the number of calls to average over.
    pub(super) timed_calls: Option<u32>,
    pub(super) results: Vec<TestResult>,
    /// The first failure that the conservative path cannot make up for. All later cases are skipped.
    failure: Option<Error>,
    pub(super) was_conservative: bool,
    earlier_costs: BTreeMap<String, Cost>,
}

impl Drop for GpuTest<'_> {
    fn drop(&mut self) {
        self.gpu.set_conservative(self.was_conservative);
        self.gpu.paths().tiles_only = false;
        *lock(&self.gpu.costs) = std::mem::take(&mut self.earlier_costs);
    }
}

impl KernelTest for GpuTest<'_> {
    fn random(&mut self) -> &mut Random {
        &mut self.random
    }

    fn storage(&self) -> Dtype {
        self.storage
    }

    /// Leaves the GPU on the path, fast or conservative, that has passed the case.
    fn check<const N: usize>(
        &mut self,
        mut case: Case,
        lens: [usize; N],
        on_host: impl Fn(Option<Cpu>, [&mut [f32]; N]),
        on_gpu: impl Fn(&Gpu, [ViewMut; N]) -> Result<()>,
    ) {
        let is_unused = case.fast && (self.was_conservative || self.gpu.paths().switched_off.contains(&case.kernel));
        if is_unused || self.failure.is_some() {
            return;
        }
        if self.storage == Dtype::Bf16 && case.f32_outputs < N {
            case.tolerance += BF16_STORAGE;
        }
        let mut expected = lens.map(|len| vec![0.0; len]);
        on_host(self.tuned_cpu().filter(|_| case.has_slow_reference), expected.each_mut().map(Vec::as_mut_slice));
        self.failure = self.compare_or_fall_back(case, &expected, &on_gpu).err();
    }
}

impl<'a> GpuTest<'a> {
    pub(super) fn new(gpu: &'a Gpu, storage: Dtype) -> Self {
        gpu.paths().tiles_only = true;
        Self {
            gpu,
            random: Random::default(),
            storage,
            timed_calls: None,
            results: Vec::new(),
            failure: None,
            earlier_costs: gpu.take_costs(),
            was_conservative: gpu.paths().conservative,
        }
    }

    pub(super) fn finish(mut self) -> Result<Vec<TestResult>> {
        self.failure.take().map_or(Ok(std::mem::take(&mut self.results)), Err)
    }

    /// The value of a step that prepares a case. An error ends the test, as a failed case does.
    pub(super) fn or_fail<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.failure.get_or_insert(error)).ok()
    }

    /// While kernels are timed, the CPU whose tuned kernels replace the slow references.
    pub(super) fn tuned_cpu(&self) -> Option<Cpu> {
        self.timed_calls.map(|_| Cpu::fastest())
    }

    fn compare_or_fall_back<const N: usize>(
        &mut self,
        case: Case,
        expected: &[Vec<f32>; N],
        run: Run<N>,
    ) -> Result<()> {
        let result = self.compare(&case, expected, run)?;
        if let Some(fault) = &result.fault {
            let mut failure = format!("the CUDA kernel {} fails its self-test on {}: {fault}", case.kernel, case.shape);
            if !case.fast {
                return Err(Error::Message(failure));
            }
            self.gpu.paths().switched_off.insert(case.kernel.clone());
            if let Some(fault) = self.compare(&Case { fast: false, ..case }, expected, run)?.fault {
                // A bad address spoils the context for every later launch, so a new process may do better.
                failure += &format!("; and so does its substitute: {fault}. Try {CONSERVATIVE_VARIABLE}=1");
                return Err(Error::Message(failure));
            }
        }
        result.merge_into(&mut self.results);
        Ok(())
    }

    /// Any error but a lack of memory is a fault of the kernel.
    fn compare<const N: usize>(&mut self, case: &Case, expected: &[Vec<f32>; N], run: Run<N>) -> Result<TestResult> {
        self.gpu.set_conservative(!case.fast);
        let result = |error, speed| TestResult::new(&case.kernel, error, case.tolerance, speed);
        match self.measure(case, expected, run) {
            Ok((error, speed)) => Ok(result(error, speed)),
            Err(Error::OutOfMemory) => Err(Error::OutOfMemory),
            Err(failure) => Ok(TestResult { fault: Some(failure.to_string()), ..result(f64::INFINITY, None) }),
        }
    }

    /// Returns the relative error, and the speed while kernels are timed.
    fn measure<const N: usize>(
        &mut self,
        case: &Case,
        expected: &[Vec<f32>; N],
        run: Run<N>,
    ) -> Result<(f64, Option<Speed>)> {
        let gpu = self.gpu;
        let storage: [_; N] =
            std::array::from_fn(|at| if at + case.f32_outputs < N { self.storage } else { Dtype::F32 });
        // NaN shows any output that the kernel reads, or does not write.
        let nans = || -> Result<Vec<_>> {
            (0..N).map(|at| upload_as(gpu, storage[at], &vec![f32::NAN; expected[at].len()])).collect()
        };
        let run_on = |outputs: &mut [Buffer], blank: bool| {
            let outputs: &mut [Buffer; N] = outputs.try_into().expect("a case has N outputs");
            run(gpu, outputs.each_mut().map(|output| if blank { output.blank() } else { output.view_mut() }))
        };
        let download = |outputs: &[Buffer]| -> Result<Vec<_>> {
            outputs.iter().map(|output| gpu.download_reals(output.view())).collect()
        };

        let mut outputs = nans()?;
        gpu.take_costs();
        run_on(&mut outputs, true)?;
        let first = download(&outputs)?;
        let launched = gpu.take_costs().keys().any(|name| name.starts_with(&case.kernel));
        assert!(launched || !case.fast, "the case of {} does not launch that kernel", case.kernel);
        let errors = first.iter().zip(expected).map(|(got, want)| match &case.sampled {
            Some(indices) => relative_error(&pick(got, indices), &pick(want, indices)),
            None => relative_error(got, want),
        });
        let mut error = errors.fold(0.0, f64::max);

        // A race shows as results that differ from one run to the next.
        let mut outputs = nans()?;
        gpu.take_costs();
        run_on(&mut outputs, true)?;
        let mut cost = Cost::default();
        gpu.take_costs().into_values().for_each(|part| cost += part);
        let seconds =
            self.timed_calls.map(|calls| mean_seconds(gpu, calls, || run_on(&mut outputs, true))).transpose()?;
        let bits = |outputs: &[Vec<f32>]| Vec::from_iter(outputs.iter().flatten().map(|value| value.to_bits()));
        if bits(&download(&outputs)?) != bits(&first) {
            return Err(Error::Message("its results do not repeat".into()));
        }

        if case.adds && seconds.is_none() {
            // The outputs start as large as what is added to them, so that neither term hides an error in the other.
            let starts = expected.iter().map(|want| self.random.values(want.len(), largest_magnitude(want)));
            let starts = Vec::from_iter(starts.zip(storage).map(|(start, storage)| Sample::stored_as(storage, start)));
            let mut outputs: Vec<_> =
                starts.iter().map(|start| upload_as(gpu, start.storage, start)).collect::<Result<_>>()?;
            run_on(&mut outputs, false)?;
            for ((got, start), want) in download(&outputs)?.iter().zip(&starts).zip(expected) {
                let added: Vec<_> = got.iter().zip(start.iter()).map(|(got, start)| got - start).collect();
                error = error.max(relative_error(&added, want));
            }
        }
        Ok((error, seconds.map(|seconds| Speed { shape: case.shape.clone(), seconds, cost, cublas_seconds: None })))
    }
}

/// The mean time of `call`, which should have run once before.
pub(super) fn mean_seconds(gpu: &Gpu, calls: u32, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    gpu.wait()?;
    let start = Instant::now();
    (0..calls).try_for_each(|_| call())?;
    gpu.wait()?;
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}

fn pick(values: &[f32], indices: &[usize]) -> Vec<f32> {
    indices.iter().map(|&index| values[index]).collect()
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::cuda::Options;
    use crate::self_test::upload::OnGpu;

    /// Checks a kernel that should add ones, and that adds `value(gpu)` instead.
    fn verdict(fast: bool, value: impl Fn(&Gpu) -> Result<f32>) -> (Result<Vec<TestResult>>, Gpu) {
        let gpu = Gpu::open(0, &Options::default()).unwrap();
        let mut test = GpuTest::new(&gpu, Dtype::F32);
        let ones = Sample::new(vec![1.0; 3]);
        let case = Case { fast, ..Case::adding("add_scaled", "3") };
        test.check(case, [3], |_, [out]| out.fill(1.0), |gpu, [out]| gpu.add_scaled(ones.on(gpu)?, value(gpu)?, out));
        // A later case that passes must not hide a failure.
        test.check(Case::writing("clear", "3"), [3], |_, _| (), |gpu, [out]| gpu.clear(out));
        (test.finish(), gpu)
    }

    #[test]
    fn a_fast_kernel_that_fails_is_switched_off_and_reported() {
        for (value, fault) in [(Some(1.001), "its error is 1.0e-3"), (Some(f32::NAN), "NaN"), (None, "refused")] {
            let on_fast_path = || value.ok_or_else(|| Error::Message("refused".into()));
            let (results, gpu) = verdict(true, |gpu| if gpu.trusts("add_scaled") { on_fast_path() } else { Ok(1.0) });
            assert!(results.unwrap().remove(0).fault.unwrap().contains(fault));
            assert!(!gpu.trusts("add_scaled") && gpu.trusts("another"));
        }
    }

    #[test]
    fn a_lack_of_memory_is_no_fault_of_a_kernel() {
        let (outcome, gpu) = verdict(true, |_| Err(Error::OutOfMemory));
        assert!(matches!(outcome, Err(Error::OutOfMemory)) && gpu.trusts("add_scaled"));
    }

    #[test]
    fn a_result_within_the_tolerance_must_still_repeat() {
        let value = Cell::new(1f32);
        let (outcome, _) = verdict(false, |_| Ok(value.replace(value.get().next_up())));
        assert!(outcome.unwrap_err().to_string().contains("do not repeat"));
    }

    #[test]
    fn a_failure_without_a_sound_substitute_is_an_error() {
        assert!(verdict(false, |gpu| Ok(if gpu.trusts("add_scaled") { 1.0 } else { f32::NAN })).0.is_err());
        assert!(verdict(true, |_| Ok(2.0)).0.is_err());
    }
}
