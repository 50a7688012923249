//! Runs cases on one of the CPU's instruction sets.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use super::harness::{Case, DEFAULT_TOLERANCE, KernelTest, largest_magnitude, on_host, relative_error};
use super::mixers::{DeltaSample, packed};
use super::samples::{Random, Sample};
use super::{SampleWeights, indexer, rowwise, streams};
#[cfg(feature = "cuda")]
use crate::cuda::{Gpu, Result, ViewMut};
use crate::format::Format;
use crate::format::affine::Coding;
use crate::{
    Activation, Attention, AttentionGradients, AttentionInputs, Cost, Cpu, Dtype, Grouping, Matrix, Projection, Speed,
    TestResult, reference,
};

/// The self-test repeats each kernel for this long.
const TIMED: Duration = Duration::from_millis(5);

impl Cpu {
    /// Compares each kernel with its reference and times it, on odd shapes that fit the cache.
    pub fn self_test(self) -> Vec<TestResult> {
        const ROWS: usize = 99;
        const SIDE: usize = 192;
        let test = &mut CpuTest { is_self_test: true, ..CpuTest::new(self) };
        for (format, weights) in weights_of_each_kind([SIDE, SIDE], [128, 128], SIDE / 2) {
            for transposed in [false, true] {
                test.matmul(format, &weights.matrices(transposed), Grouping::default(), [ROWS; 2]);
            }
        }
        test.projections(ROWS, SIDE, SIDE);
        test.outer_products(16, SIDE, Grouping::default(), [ROWS; 2]);
        test.attention(&packed(2, 2, 72, true, &[[ROWS, ROWS]]), 1.0);
        let mut sample = DeltaSample::new(test, [1, 2], [20, 18], &[ROWS]);
        sample.inputs.log_rates = Sample::new(vec![-4.0, 0.0]);
        sample.check(test);
        sample.by_channel(test).check(test);
        streams::check_all(test, 19, 202);
        indexer::check(test, [5, 18], 7, &[[ROWS, ROWS]]);
        rowwise::check_all(test, ROWS, 202);
        test.routing([ROWS, 202, 8], 0.0);
        std::mem::take(&mut test.results)
    }
}

/// A matrix in each layout that has its own unpacking loop, by name.
fn weights_of_each_kind(
    [rows, cols]: [usize; 2],
    fp8_block: [usize; 2],
    band_rows: usize,
) -> impl Iterator<Item = (&'static str, SampleWeights)> {
    let shape = [1, rows, cols];
    let formats = Format::ALL.into_iter().filter(move |&format| format != Format::Fp4 || cols.is_multiple_of(16));
    let block = move |format| if format == Format::Fp8 { fp8_block } else { [1, 32] };
    let shuffled = SampleWeights::affine(4, 32, Coding::ZeroPoint, Some(band_rows), shape);
    formats
        .map(move |format| (format.name(), SampleWeights::new(format, shape, block(format))))
        .chain([("int4_shuffled", shuffled)])
}

struct CpuTest {
    cpu: Cpu,
    random: Random,
    /// Each kernel is timed, and as a user's CPU may be of any make, no tolerance is below the default.
    is_self_test: bool,
    results: Vec<TestResult>,
}

impl KernelTest for CpuTest {
    fn random(&mut self) -> &mut Random {
        &mut self.random
    }

    fn storage(&self) -> Dtype {
        Dtype::F32
    }

    fn check<const N: usize>(
        &mut self,
        case: Case,
        lens: [usize; N],
        on_host: impl Fn(Option<Cpu>, [&mut [f32]; N]),
        #[cfg(feature = "cuda")] _: impl Fn(&Gpu, [ViewMut; N]) -> Result<()>,
    ) {
        self.compare(case, lens, on_host);
    }
}

impl CpuTest {
    fn new(cpu: Cpu) -> Self {
        Self { cpu, random: Random::default(), is_self_test: false, results: Vec::new() }
    }

    /// [`KernelTest::check`] for a case that only the CPU runs.
    fn compare<const N: usize>(&mut self, case: Case, lens: [usize; N], run: impl Fn(Option<Cpu>, [&mut [f32]; N])) {
        let run = |cpu, outputs: &mut [Vec<f32>; N]| run(cpu, outputs.each_mut().map(Vec::as_mut_slice));
        // NaN shows a value that is not written, and random values show an addition that overwrites.
        let blank = lens.map(|len| vec![if case.adds { 0.0 } else { f32::NAN }; len]);
        let mut filled = lens.map(|len| self.random.values(len, 1.0));
        let mut error = 0.0;
        for (mut got, may_be_zero) in [(blank, case.adds), (filled.clone(), false)] {
            let mut want = got.clone();
            run(None, &mut want);
            run(Some(self.cpu), &mut got);
            assert!(may_be_zero || want.iter().all(|want| largest_magnitude(want) > 0.0), "nothing to compare");
            error = got.iter().zip(&want).map(|(got, want)| relative_error(got, want)).fold(error, f64::max);
        }
        let speed = self.is_self_test.then(|| {
            let start = Instant::now();
            let mut calls = 0.0;
            while calls == 0.0 || start.elapsed() < TIMED {
                run(Some(self.cpu), &mut filled);
                calls += 1.0;
            }
            let seconds = start.elapsed().as_secs_f64() / calls;
            Speed { shape: case.shape.clone(), seconds, cost: case.cpu_cost, cublas_seconds: None }
        });
        let tolerance = case.cpu_tolerance.max(if self.is_self_test { DEFAULT_TOLERANCE } else { 0.0 });
        let mut result = TestResult::new(&case.cpu_kernel, error, tolerance, speed);
        result.fault = result.fault.map(|fault| format!("{fault}, on {}", case.shape));
        result.merge_into(&mut self.results);
    }

    fn matmul(&mut self, format: &str, matrices: &[Matrix], grouping: Grouping, [x_rows, out_rows]: [usize; 2]) {
        let depth = matrices[0].rows();
        let width = matrices[0].cols();
        let x = self.sample(x_rows * depth, 1.0);
        for dtype in [Dtype::F32, Dtype::Bf16] {
            let side = if matrices[0].transposed { 't' } else { 'n' };
            let name = format!("matmul_{format}_{side} in {}", Format::of(dtype).name());
            let case = Case::adding(&name, &format!("{x_rows} x {depth} x {width}"));
            let case = case.on_cpu(&name, 2e-6, Cost::once(2 * x.len() * width, 0));
            self.compare(case, [out_rows * width], |cpu, [out]| {
                on_host!(cpu, matmul(&x, matrices, grouping, dtype, out))
            });
        }
    }

    /// One projection with every addend and an activation, and a bare one by the same weights in the other orientation.
    fn projections(&mut self, rows: usize, depth: usize, width: usize) {
        let [x, residual, bias] = [rows * depth, rows * width, width].map(|len| self.sample(len, 1.0));
        let weights = [[width, depth], [depth, width]]
            .map(|[rows, cols]| SampleWeights::new(Format::Bf16, [1, rows, cols], [1, 1]));
        let matrices = [weights[0].matrices(true), weights[1].matrices(false)];
        let bare = Projection { matrices: &matrices[1], residual: None, bias: None, activation: None };
        let activation = Some(Activation::GeluTanh);
        let projections =
            [Projection { matrices: &matrices[0], residual: Some(&residual), bias: Some(&bias), activation }, bare];
        for dtype in [Dtype::F32, Dtype::Bf16] {
            let name = format!("project in {}", Format::of(dtype).name());
            let case = Case::writing(&name, &format!("{rows} x {depth} x {width}"));
            self.compare(
                case.on_cpu(&name, 2e-6, Cost::once(4 * x.len() * width, 0)),
                [rows * width; 2],
                |cpu, outs| {
                    let results = on_host!(cpu, project(&x, &projections, Grouping::default(), dtype));
                    outs.into_iter().zip(results).for_each(|(out, result)| out.copy_from_slice(&result));
                },
            );
        }
    }

    fn outer_products(&mut self, rank: usize, width: usize, grouping: Grouping, [rows, wide_rows]: [usize; 2]) {
        let narrow = self.sample(rows * rank, 1.0);
        let wide = self.sample(wide_rows * width, 1.0);
        let case = Case::adding("outer_products", &format!("{rank} x {rows} x {width}"));
        let case = case.on_cpu("outer_products", 2e-6, Cost::once(2 * narrow.len() * width, 0));
        self.compare(case, [grouping.ranges(rows).len() * rank * width], |cpu, [out]| {
            on_host!(cpu, outer_products(&narrow, rank, &wide, grouping, out));
        });
    }

    /// The choice of experts and its backward, on logits around `mean`.
    fn routing(&mut self, [tokens, experts, top_k]: [usize; 3], mean: f32) {
        let shape = format!("{tokens} tokens, {top_k} of {experts} experts");
        // The logits are coarse, so that some are equal.
        let logits = self.random.values(tokens * experts, 16.0).into_iter().map(|logit| logit.round() / 4.0 + mean);
        let logits = Vec::from_iter(logits);
        let cost = Cost::once(0, size_of_val(&logits[..]));
        for biases in [None, Some(self.sample(experts, 0.5))] {
            let route = |cpu| match &biases {
                Some(biases) => on_host!(cpu, route_by_sigmoid(&logits, biases, top_k)),
                None => on_host!(cpu, route(&logits, experts, top_k)),
            };
            let case = Case::writing("route", &shape).on_cpu("route", 1e-6, cost);
            self.compare(case, [tokens * top_k; 2], |cpu, [choices, weights]| {
                let routed = route(cpu);
                choices.iter_mut().zip(routed.0).for_each(|(out, choice)| *out = choice as f32);
                weights.copy_from_slice(&routed.1);
            });

            let (choices, weights) = route(None);
            let d_weights = self.sample(tokens * top_k, 1.0);
            let saved = biases.as_ref().map(|_| &logits[..]);
            let case = Case::adding("route_backward", &shape).on_cpu("route_backward", 1e-6, cost);
            self.compare(case, [logits.len()], |cpu, [out]| {
                on_host!(cpu, route_backward(&choices, &weights, &d_weights, top_k, saved, out));
            });
        }
    }

    /// The queries are uniform in [-`range`, `range`).
    fn attention(&mut self, problem: &Attention, range: f32) {
        let [q, d_out] = [range, 1.0].map(|range| self.sample(problem.q_len(), range));
        let [k, v] = [(); 2].map(|()| self.sample(problem.k_len(), 1.0));
        let inputs = AttentionInputs { q: &q, k: &k, v: &v };
        let mut out = vec![0.0; q.len()];
        let mut logsumexp = vec![0.0; q.len() / problem.shape.head_dim];
        reference::attention(problem, inputs, Dtype::F32, &mut out, &mut logsumexp);
        let saved = [&out[..], &logsumexp, &d_out];
        for (dtype, tolerance) in [(Dtype::F32, 1e-5), (Dtype::Bf16, 1e-2)] {
            let case = |new: fn(&str, &str) -> Case, kernel: &str, products: usize| {
                let name = format!("{kernel} in {}", Format::of(dtype).name());
                new(&name, &problem.describe()).on_cpu(&name, tolerance, Cost::once(problem.flops(products), 0))
            };
            self.compare(case(Case::writing, "attention", 2), [out.len(), logsumexp.len()], |cpu, [out, logsumexp]| {
                on_host!(cpu, attention(problem, inputs, dtype, out, logsumexp));
            });
            self.compare(case(Case::adding, "attention_backward", 5), [q.len(), k.len(), v.len()], |cpu, [q, k, v]| {
                on_host!(cpu, attention_backward(problem, inputs, dtype, saved, AttentionGradients { q, k, v }));
            });
        }
    }
}
