//! AdamW, and the gradient norm that clipping needs.

use rayon::prelude::*;

use super::math::dot;
use super::{Cpu, TASK_VALUES};
use crate::{AdamW, Clipping};

impl Cpu {
    pub fn sum_of_squares(self, values: &[f32]) -> f64 {
        // Short runs are summed in f32, and their sums in f64.
        vectorized!(self, {
            let mut total = 0.0;
            for run in values.chunks(1024) {
                total += f64::from(dot(run, run));
            }
            total
        })
    }

    /// Updates `weights` and both running moments of `gradient`.
    pub fn adamw(
        self,
        update: AdamW,
        clipping: Clipping,
        gradient: &[f32],
        weights: &mut [f32],
        [first, second]: [&mut [f32]; 2],
    ) {
        let Some(gradient_scale) = clipping.scale() else { return };
        let [first_rate, second_rate] = AdamW::BETAS.map(|beta| (1.0 - beta) as f32);
        let [first_correction, second_correction] = update.bias_corrections();
        let decay = (1.0 - update.learning_rate * update.weight_decay) as f32;
        let step_size = (update.learning_rate / first_correction) as f32;
        let root_correction = second_correction.sqrt() as f32;
        let [weights, first, second] = [weights, first, second].map(|values| values.par_chunks_mut(TASK_VALUES));
        (gradient.par_chunks(TASK_VALUES), weights, first, second).into_par_iter().for_each(
            |(gradient, weights, first, second)| {
                for (((gradient, weight), first), second) in gradient.iter().zip(weights).zip(first).zip(second) {
                    let gradient = gradient * gradient_scale;
                    *first += first_rate * (gradient - *first);
                    *second = *second * AdamW::BETAS[1] as f32 + second_rate * gradient * gradient;
                    let denominator = second.sqrt() / root_correction + AdamW::EPSILON as f32;
                    *weight = *weight * decay - step_size * *first / denominator;
                }
            },
        );
    }
}
