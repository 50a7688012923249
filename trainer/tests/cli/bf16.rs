//! Holds a run in bf16 against one in f32, with PyTorch's own error in bf16 as the measure.
//!
//! The first step's gradients are compared, and not the adapters: Adam's first updates are the gradients' signs, which
//! rounding flips wherever a gradient is near zero.

use serde_json::Value;
use vlft_weights::{TensorFile, files};

use crate::harness::{Job, Tolerance, distance, golden};

pub(crate) const BF16: Tolerance = Tolerance { loss: 3e-3, grad_norm: 3e-2 };
/// What both runs need.
pub(crate) const KEEPING_GRADIENTS: [&str; 2] = ["train.save_every=1", "train.keep_checkpoints=0"];
/// Two programs that round equally well still round in other places.
const TIMES_PYTORCHS_ERROR: f64 = 1.5;

/// How the gradients differ by more than rounding explains, if they do. The measure is from the golden `case`.
pub(crate) fn gradient_fault(rounded: &Job, exact: &Job, case: &str) -> Option<String> {
    // After one step, Adam's first moment is a multiple of the gradient.
    let [rounded, exact] = [rounded, exact]
        .map(|job| TensorFile::read(&job.path("out/checkpoints/step-1/optimizer.safetensors")).unwrap());
    let mut whole_error = 0f64;
    let mut whole_size = 0f64;
    let mut worst = (0.0, "");
    for (name, exact) in exact.0.iter().filter(|(name, _)| name.ends_with(".exp_avg")) {
        let error = distance(&rounded.0[name].values, &exact.values);
        let size = distance(&vec![0.0; exact.values.len()], &exact.values);
        assert!(size > 0.0 && error.is_finite(), "{name}");
        (whole_error, whole_size) = (whole_error.hypot(error), whole_size.hypot(size));
        if error / size > worst.0 {
            worst = (error / size, name);
        }
    }
    let pytorch: Value = files::read_json(&golden("cases").join(case).join("bf16-error.json")).unwrap();
    let errors = [("whole", (whole_error / whole_size, "the gradient")), ("worst_tensor", worst)];
    errors.into_iter().find_map(|(key, (error, name))| {
        let limit = TIMES_PYTORCHS_ERROR * pytorch[key].as_f64().unwrap();
        (error > limit).then(|| format!("{name} is off by {error:.3}, and the limit is {limit:.3}"))
    })
}
