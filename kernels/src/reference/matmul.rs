use half::bf16;

use crate::{Dtype, Grouping, Matrix, Projection};

fn pick(index: Option<&[u32]>, row: usize) -> usize {
    index.map_or(row, |index| index[row] as usize)
}

pub fn unpack(matrix: Matrix, out: &mut [f32]) {
    (0..out.len()).for_each(|at| out[at] = matrix.get(at / matrix.cols(), at % matrix.cols()));
}

pub fn matmul(x: &[f32], matrices: &[Matrix], grouping: Grouping, dtype: Dtype, out: &mut [f32]) {
    let round = |value: f32| if dtype == Dtype::Bf16 { bf16::from_f32(value).to_f64() } else { f64::from(value) };
    let depth = matrices[0].rows();
    let width = matrices[0].cols();
    let x: Vec<_> = x.iter().copied().map(round).collect();
    let groups = grouping.ranges(x.len() / depth).into_iter().zip(matrices);
    for (rows, matrix) in groups.filter(|(rows, _)| !rows.is_empty()) {
        for col in 0..width {
            let column: Vec<_> = (0..depth).map(|k| round(matrix.get(k, col))).collect();
            for row in rows.clone() {
                let from = pick(grouping.gather, row);
                let to = pick(grouping.scatter, row);
                let sum: f64 = x[from * depth..].iter().zip(&column).map(|(x, weight)| x * weight).sum();
                out[to * width + col] += sum as f32;
            }
        }
    }
}

pub fn outer_products(narrow: &[f32], rank: usize, wide: &[f32], grouping: Grouping, out: &mut [f32]) {
    let groups = grouping.ranges(narrow.len() / rank);
    let width = out.len() / (groups.len() * rank);
    for (at, out) in out.iter_mut().enumerate() {
        let group = at / width / rank;
        let i = at / width % rank;
        let j = at % width;
        let term =
            |row: usize| f64::from(narrow[row * rank + i]) * f64::from(wide[pick(grouping.gather, row) * width + j]);
        *out += groups[group].clone().map(term).sum::<f64>() as f32;
    }
}

pub fn project(x: &[f32], projections: &[Projection], grouping: Grouping, dtype: Dtype) -> Vec<Vec<f32>> {
    let outputs = projections.iter().map(|&Projection { matrices, residual, bias, activation }| {
        let rows = grouping.gather.map_or(x.len() / matrices[0].rows(), <[u32]>::len);
        let mut out = residual.map_or_else(|| vec![0.0; rows * matrices[0].cols()], <[f32]>::to_vec);
        matmul(x, matrices, grouping, dtype, &mut out);
        bias.into_iter().for_each(|bias| super::add_bias(bias, &mut out));
        activation.into_iter().for_each(|activation| super::activate(activation, &out.clone(), &mut out));
        out
    });
    outputs.collect()
}
