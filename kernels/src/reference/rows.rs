pub fn add_scaled(x: &[f32], scale: f32, out: &mut [f32]) {
    (0..out.len()).for_each(|at| out[at] += scale * x[at]);
}

pub fn add_bias(bias: &[f32], out: &mut [f32]) {
    (0..out.len()).for_each(|at| out[at] += bias[at % bias.len()]);
}

pub fn gather_rows(x: &[f32], index: &[u32], width: usize, out: &mut [f32]) {
    (0..out.len()).for_each(|at| out[at] += x[index[at / width] as usize * width + at % width]);
}

pub fn scatter_rows(x: &[f32], index: &[u32], width: usize, out: &mut [f32]) {
    (0..x.len()).for_each(|at| out[index[at / width] as usize * width + at % width] += x[at]);
}
