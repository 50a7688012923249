use std::ops::Range;

use crate::{Carried, Decay, DeltaHeads, DeltaInputs, DeltaNet};

type Vector = Vec<f64>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn length(x: &[f64]) -> f64 {
    (dot(x, x) + f64::from(DeltaNet::EPSILON)).sqrt()
}

fn scaled(x: &[f64], by: f64) -> Vector {
    x.iter().map(|x| x * by).collect()
}

/// [value_dim, key_dim]
#[derive(Clone)]
struct State(Vec<Vector>);

impl State {
    fn zeros(heads: DeltaHeads) -> Self {
        Self(vec![vec![0.0; heads.key_dim]; heads.value_dim])
    }

    /// With one factor for all columns, or one for each.
    fn scaled(&self, by: &[f64]) -> Self {
        Self(self.0.iter().map(|row| row.iter().zip(by.iter().cycle()).map(|(x, by)| x * by).collect()).collect())
    }

    /// `self + value keyᵀ`
    fn plus(&self, value: &[f64], key: &[f64]) -> Self {
        let row = |(row, value): (&Vector, &f64)| row.iter().zip(key).map(|(old, key)| old + value * key).collect();
        Self(self.0.iter().zip(value).map(row).collect())
    }

    fn times(&self, key: &[f64]) -> Vector {
        self.0.iter().map(|row| dot(row, key)).collect()
    }

    fn transposed_times(&self, value: &[f64]) -> Vector {
        (0..self.0[0].len()).map(|i| self.0.iter().zip(value).map(|(row, value)| row[i] * value).sum()).collect()
    }
}

/// Every intermediate value of one token in one head, in the notation of [`crate::delta_net`].
struct Step {
    /// The convolution's results for the query, the key and the value, before SiLU and after it.
    sums: [Vector; 3],
    activated: [Vector; 3],
    q: Vector,
    k: Vector,
    w: Vector,
    decay: Vector,
    /// The derivative of `ln(decay)` with respect to the token's step.
    decay_slope: Vector,
    strength: f64,
    decayed: State,
    after: State,
}

/// Runs one head over `rows`. `start` has the `taps - 1` rows before them and the initial state; `None` means zeros.
fn steps(
    heads: DeltaHeads,
    inputs: DeltaInputs<&[f32]>,
    rows: Range<usize>,
    head: usize,
    start: Option<(&[f32], State)>,
) -> Vec<Step> {
    let channels = heads.channels();
    let taps = heads.taps;
    let (recent, mut state) =
        start.map_or((vec![0.0; heads.recent_len()], State::zeros(heads)), |(recent, state)| (recent.to_vec(), state));
    let padded = [&recent, &inputs.qkv[rows.start * channels..rows.end * channels]].concat();
    let step = |(position, row): (usize, usize)| {
        let sum = |col: usize| -> f64 {
            let term = |tap| {
                f64::from(padded[(position + tap) * channels + col]) * f64::from(inputs.filters[col * taps + tap])
            };
            (0..taps).map(term).sum()
        };
        let sums = heads.columns(head).map(|cols| Vector::from_iter(cols.map(sum)));
        let activated = sums.each_ref().map(|sums| Vector::from_iter(sums.iter().map(|&x| x * sigmoid(x))));
        let [q, k, v] = &activated;
        let q = scaled(q, f64::from(heads.query_length()) / length(q));
        let k = scaled(k, length(k).recip());
        let at = row * heads.value_heads + head;
        let rate = f64::from(inputs.log_rates[head]).exp();
        let strength = sigmoid(inputs.strengths[at].into());
        let decays = heads.decays();
        let decay_and_slope = |i: usize| {
            let step = f64::from(inputs.steps[at * decays + i]) + f64::from(inputs.step_biases[head * decays + i]);
            match heads.decay {
                Decay::ByHead => ((-rate * step.exp().ln_1p()).exp(), -rate * sigmoid(step)),
                Decay::ByChannel { lowest } => {
                    let log_decay = f64::from(lowest) * sigmoid(rate * step);
                    (log_decay.exp(), log_decay * rate * sigmoid(-rate * step))
                }
            }
        };
        let (decay, decay_slope): (Vector, Vector) = (0..decays).map(decay_and_slope).unzip();
        let decayed = state.scaled(&decay);
        let w = Vector::from_iter(v.iter().zip(decayed.times(&k)).map(|(v, recalled)| v - recalled));
        state = decayed.plus(&scaled(&w, strength), &k);
        Step { sums, activated, q, k, w, decay, decay_slope, strength, decayed, after: state.clone() }
    };
    rows.clone().enumerate().map(step).collect()
}

pub fn delta_net(
    problem: &DeltaNet,
    inputs: DeltaInputs<&[f32]>,
    mut carried: Option<Carried<&[u32], &mut [f32]>>,
    out: &mut [f32],
) {
    let heads @ DeltaHeads { value_heads, key_dim, value_dim, .. } = problem.heads;
    let recent_len = heads.recent_len();
    let size = value_dim * key_dim;
    for (sequence, rows) in problem.sequences().enumerate() {
        let slot = carried.as_ref().map_or(0, |carried| carried.slots[sequence] as usize);
        for head in 0..value_heads {
            let state_range = (slot * value_heads + head) * size..(slot * value_heads + head + 1) * size;
            let start = carried.as_ref().map(|Carried { recent, states, .. }| {
                let state =
                    states[state_range.clone()].chunks(key_dim).map(|row| row.iter().map(|&x| x.into()).collect());
                (&recent[slot * recent_len..][..recent_len], State(state.collect()))
            });
            let steps = steps(heads, inputs, rows.clone(), head, start);
            for (row, step) in rows.clone().zip(&steps) {
                let out = &mut out[(row * value_heads + head) * value_dim..];
                out.iter_mut().zip(step.after.times(&step.q)).for_each(|(out, value)| *out = value as f32);
            }
            if let Some((carried, last)) = carried.as_mut().filter(|carried| carried.advances).zip(steps.last()) {
                carried.states[state_range]
                    .iter_mut()
                    .zip(last.after.0.concat())
                    .for_each(|(out, value)| *out = value as f32);
            }
        }
        if let Some(carried) = carried.as_mut().filter(|carried| carried.advances) {
            let recent = &mut carried.recent[slot * recent_len..][..recent_len];
            let all = [recent, &inputs.qkv[rows.start * heads.channels()..rows.end * heads.channels()]].concat();
            recent.copy_from_slice(&all[all.len() - recent_len..]);
        }
    }
}

/// Keeps every token's state, and backpropagates one token at a time.
pub fn delta_net_backward(
    problem: &DeltaNet,
    inputs: DeltaInputs<&[f32]>,
    d_out: &[f32],
    [d_qkv, d_steps, d_strengths]: [&mut [f32]; 3],
) {
    let heads @ DeltaHeads { value_heads, value_dim, taps, .. } = problem.heads;
    for (rows, head) in problem.sequences().flat_map(|rows| (0..value_heads).map(move |head| (rows.clone(), head))) {
        let mut d_state = State::zeros(heads);
        for (row, step) in rows.clone().zip(steps(heads, inputs, rows.clone(), head, None)).rev() {
            let at = row * value_heads + head;
            let d_out = Vector::from_iter(d_out[at * value_dim..][..value_dim].iter().map(|&x| f64::from(x)));
            let dq = step.after.transposed_times(&d_out);
            let d_after = d_state.plus(&d_out, &step.q);
            let du = d_after.times(&step.k);
            let dw = scaled(&du, step.strength);
            let as_written = d_after.transposed_times(&scaled(&step.w, step.strength));
            let dk = as_written.iter().zip(step.decayed.transposed_times(&dw)).map(|(written, read)| written - read);
            let d_decayed = d_after.plus(&scaled(&dw, -1.0), &step.k);
            let terms = Vector::from_iter(d_decayed.0.concat().iter().zip(step.decayed.0.concat()).map(|(a, b)| a * b));
            for (i, slope) in step.decay_slope.iter().enumerate() {
                let sum: f64 = terms[i..].iter().step_by(heads.decays()).sum();
                d_steps[at * heads.decays() + i] += (sum * slope) as f32;
            }
            d_strengths[at] += (dot(&du, &step.w) * step.strength * (1.0 - step.strength)) as f32;
            d_state = d_decayed.scaled(&step.decay);

            let unnormalized = |x: &[f64], dy: Vector| -> Vector {
                dy.iter()
                    .zip(x)
                    .map(|(gradient, value)| (gradient - value * dot(x, &dy) / length(x).powi(2)) / length(x))
                    .collect()
            };
            let [q, k, _] = &step.activated;
            let gradients =
                [unnormalized(q, scaled(&dq, heads.query_length().into())), unnormalized(k, dk.collect()), dw];
            for ((col, x), gradient) in
                heads.columns(head).into_iter().flatten().zip(step.sums.concat()).zip(gradients.concat())
            {
                let d_sum = gradient * sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x)));
                for back in 0..taps.min(row - rows.start + 1) {
                    let weight = f64::from(inputs.filters[col * taps + taps - 1 - back]);
                    d_qkv[(row - back) * heads.channels() + col] += (d_sum * weight) as f32;
                }
            }
        }
    }
}
