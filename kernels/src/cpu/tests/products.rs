//! Matmuls, and the formats that they read.

use half::{bf16, f16};

use super::*;
use crate::format::affine::Coding;
use crate::format::{Sample, nf4};

fn with_each_format(rows: usize, cols: usize, mut test: impl FnMut(&str, Matrix)) {
    let values = random(rows * cols, 1);
    let brain: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
    let half: Vec<_> = values.iter().map(|&value| f16::from_f32(value)).collect();
    let fp8: Vec<_> =
        values.iter().map(|value| ((value.abs() * 127.0) as u8).min(126) | u8::from(*value < 0.0) << 7).collect();
    let fp8_scales = scaled(random(rows.div_ceil(7) * cols.div_ceil(48), 2), 0.01);
    let blocks = values.len().div_ceil(nf4::BLOCK);
    let mut codes = vec![0; blocks * nf4::BLOCK_BYTES];
    let mut scales = vec![0.0; blocks];
    Cpu::fastest().quantize_nf4(&values, &mut codes, &mut scales);
    for (name, elements) in [
        ("f32", Elements::F32(&values)),
        ("bf16", Elements::Bf16(&brain)),
        ("f16", Elements::F16(&half)),
        ("fp8", Elements::Fp8 { codes: &fp8, scales: &fp8_scales, block: [7, 48] }),
        ("nf4", Elements::Nf4 { codes: &codes, scales: &scales }),
    ] {
        test(name, Matrix::new(elements, rows, cols));
    }
    for (name, sample) in Sample::of_each_kind(32, [rows, cols], 5) {
        test(name, Matrix::new(sample.elements(), rows, cols));
    }
}

#[test]
fn any_window_of_a_grouped_layout_unpacks_exactly() {
    let shape @ [rows, cols] = [5, 1104];
    let mut samples = vec![Sample::fp4(shape)];
    for coding in [Coding::ZeroPoint, Coding::Bf16Bias, Coding::F16Bias, Coding::WideZeroPoint, Coding::WideBias] {
        for (bits, group) in [4, 8].into_iter().flat_map(|bits| [8, 16, 32, 48, 128, cols].map(|group| (bits, group))) {
            samples
                .extend([Sample::affine(bits, group, coding, shape), Sample::shuffled(bits, group, coding, shape, 2)]);
        }
    }
    for (index, sample) in samples.iter().enumerate() {
        for window in [0..cols, 3..9, 5..300, 144..160, 1090..cols] {
            let matrix = Matrix::new(sample.elements(), rows, cols).slice_cols(window.clone());
            let len = window.len();
            let want: Vec<_> = (0..rows * len).map(|at| matrix.get(at / len, at % len)).collect();
            for cpu in Cpu::available() {
                let mut got = vec![f32::NAN; want.len()];
                cpu.unpack(matrix, &mut got);
                assert_close(&got, &want, 0.0, &format!("sample {index}, columns {window:?} on {cpu:?}"));
            }
        }
    }
}

#[track_caller]
fn compare_matmul(x: &[f32], matrices: &[Matrix], grouping: Grouping, out_rows: usize, case: &str) {
    for dtype in DTYPES {
        compare(
            out_rows * matrices[0].cols(),
            2e-6,
            &format!("{case} in {dtype:?}"),
            |out| reference::matmul(x, matrices, grouping, dtype, out),
            |cpu, out| cpu.matmul(x, matrices, grouping, dtype, out),
        );
    }
}

#[test]
fn matmul_in_every_format_and_orientation() {
    for (rows, stored_rows, stored_cols) in
        [(1, 1, 1), (7, 17, 3), (13, 65, 128), (5, 277, 803), (3, 277, 803), (200, 33, 49)]
    {
        with_each_format(stored_rows, stored_cols, |format, stored| {
            for matrix in [stored, stored.t()] {
                let case = format!("{format} {rows} x {} x {}", matrix.rows(), matrix.cols());
                compare_matmul(&random(rows * matrix.rows(), 3), &[matrix], Grouping::default(), rows, &case);
            }
        });
    }
}

const OFFSETS: [usize; 5] = [0, 9, 9, 10, 29];

#[test]
fn grouped_matmul_gathers_and_scatters() {
    let tokens = token_of_each_row();
    let gathering = Grouping { offsets: Some(&OFFSETS), gather: Some(&tokens), scatter: None };
    with_each_format(4 * 35, 131, |format, stack| {
        let forward: Vec<_> = (0..4).map(|expert| stack.slice_rows(expert * 35..(expert + 1) * 35).t()).collect();
        let backward: Vec<_> = forward.iter().map(|matrix| matrix.t()).collect();
        compare_matmul(&random(19 * 131, 3), &forward, gathering, 29, format);
        compare_matmul(&random(29 * 35, 4), &backward, gathering.reversed(), 19, format);
    });
}

#[test]
fn matmul_does_not_depend_on_the_thread_count() {
    let x = random(401 * 900, 1);
    let weights = random(900 * 333, 2);
    let product = |threads| {
        let mut out = vec![0.0; 401 * 333];
        let matrices = [Matrix::dense(&weights, 900).t()];
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| Cpu::fastest().matmul(&x, &matrices, Grouping::default(), Dtype::F32, &mut out));
        out
    };
    assert!(product(1) == product(7));
}

#[test]
fn outer_products() {
    let tokens = token_of_each_row();
    let grouped = Grouping { offsets: Some(&OFFSETS), gather: Some(&tokens), scatter: None };
    for (grouping, groups, rows, wide_rows) in [(Grouping::default(), 1, 431, 431), (grouped, 4, 29, 19)] {
        let narrow = random(rows * 5, 1);
        let wide = random(wide_rows * 301, 2);
        compare(
            groups * 5 * 301,
            2e-6,
            "outer products",
            |out| reference::outer_products(&narrow, 5, &wide, grouping, out),
            |cpu, out| cpu.outer_products(&narrow, 5, &wide, grouping, out),
        );
    }
}

#[test]
fn unpack_gives_the_exact_values() {
    with_each_format(71, 203, |format, stored| {
        let in_whole_squares = stored.t().slice_rows(5..69);
        for matrix in [stored, stored.t(), in_whole_squares, stored.slice_rows(3..40).slice_cols(50..199)] {
            let cols = matrix.cols();
            let plain = |out: &mut [f32]| (0..out.len()).for_each(|at| out[at] = matrix.get(at / cols, at % cols));
            compare(matrix.rows() * cols, 0.0, format, plain, |cpu, out| cpu.unpack(matrix, out));
        }
    });
}

#[test]
fn nf4_picks_the_nearest_level() {
    let values = random(64 * 37 + 9, 1);
    for cpu in Cpu::available() {
        let mut codes = vec![0; 38 * nf4::BLOCK_BYTES];
        let mut scales = vec![0.0; 38];
        cpu.quantize_nf4(&values, &mut codes, &mut scales);
        for (at, value) in values.iter().enumerate() {
            let scale = values.chunks(64).nth(at / 64).unwrap().iter().fold(0f32, |a, b| a.max(b.abs()));
            let levels = nf4::LEVELS.map(|level| level * scale);
            let nearest = levels.into_iter().min_by(|a, b| (a - value).abs().total_cmp(&(b - value).abs()));
            assert_eq!(Some(nf4::value(&codes, &scales, at)), nearest, "{cpu:?}");
        }
    }
}

/// As in bitsandbytes, which asks whether a value is above each midpoint.
#[test]
fn a_value_midway_between_two_nf4_levels_takes_the_lower() {
    let mut values = [1.0; nf4::BLOCK];
    let mut wanted = [1.0; nf4::BLOCK];
    for (at, pair) in nf4::LEVELS.windows(2).enumerate() {
        let midpoint = (pair[0] + pair[1]) / 2.0;
        values[4 * at..][..3].copy_from_slice(&[midpoint.next_down(), midpoint, midpoint.next_up()]);
        wanted[4 * at..][..3].copy_from_slice(&[pair[0], pair[0], pair[1]]);
    }
    for cpu in Cpu::available() {
        let mut codes = [0; nf4::BLOCK_BYTES];
        let mut scales = [0.0];
        cpu.quantize_nf4(&values, &mut codes, &mut scales);
        assert_eq!(std::array::from_fn(|at| nf4::value(&codes, &scales, at)), wanted, "{cpu:?}");
    }
}
