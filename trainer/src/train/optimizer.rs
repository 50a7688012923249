//! AdamW with clipping by the global norm, as in PyTorch.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use vlft_ops::{AdamW, Engine, ParameterUpdate, Scalar, Tensor, Var};
use vlft_weights::{Array, TensorFile};

use crate::config::TrainSettings;

/// PyTorch's names for the two moments. They are part of the checkpoint format.
const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];

pub(crate) struct Optimizer {
    engine: Engine,
    states: Vec<ParameterState>,
    weight_decay: f64,
    max_grad_norm: f64,
}

struct ParameterState {
    name: String,
    parameter: Var,
    moments: [Tensor; 2],
    /// As in PyTorch, a step that gives a parameter no gradient does not update it or count here. That happens to a
    /// vision adapter in a step without images.
    step: usize,
}

impl Optimizer {
    pub(crate) fn new(engine: &Engine, parameters: Vec<(String, Var)>, settings: &TrainSettings) -> Result<Self> {
        let states = parameters.into_iter().map(|(name, parameter)| {
            let moments = [engine.zeros(parameter.value().shape())?, engine.zeros(parameter.value().shape())?];
            Ok(ParameterState { name, parameter, moments, step: 0 })
        });
        let TrainSettings { weight_decay, max_grad_norm, .. } = *settings;
        Ok(Self { engine: engine.clone(), states: states.collect::<Result<_>>()?, weight_decay, max_grad_norm })
    }

    /// Takes the gradients that backward passes have summed.
    pub(crate) fn take_gradients(&self) -> Result<Vec<Option<Tensor>>> {
        self.states.iter().map(|state| state.parameter.take_gradient()).collect()
    }

    /// Returns the sum of the gradients' squares, before clipping. If that is not finite, no parameter changes.
    pub(crate) fn update(&mut self, gradients: &[Option<Tensor>], learning_rate: f64) -> Result<Scalar> {
        let squares = self.engine.sum_of_squares(&gradients.iter().flatten().cloned().collect::<Vec<_>>())?;
        let mut updates = Vec::new();
        for (ParameterState { parameter, moments, step, .. }, gradient) in self.states.iter_mut().zip(gradients) {
            let Some(gradient) = gradient else { continue };
            *step += 1;
            let update = AdamW { learning_rate, weight_decay: self.weight_decay, step: *step };
            updates.push(ParameterUpdate { update, gradient, weights: parameter.value(), moments });
        }
        self.engine.adamw(&updates, &squares, self.max_grad_norm)?;
        Ok(squares)
    }

    /// Whether any of the parameters with these names has had a gradient that is not zero.
    pub(crate) fn has_had_gradient(&self, names: &BTreeSet<String>) -> Result<bool> {
        let group_states = self.states.iter().filter(|state| names.contains(&state.name));
        let squares =
            self.engine.sum_of_squares(&Vec::from_iter(group_states.map(|state| state.moments[0].clone())))?;
        Ok(self.engine.read(&[&squares], &[])?[0] > 0.0)
    }

    /// The sum of the parameters' squares, which is finite only if they all are.
    pub(crate) fn parameter_squares(&self) -> Result<Scalar> {
        self.engine.sum_of_squares(&Vec::from_iter(self.states.iter().map(|state| state.parameter.value().clone())))
    }

    pub(crate) fn state(&self) -> Result<TensorFile> {
        let mut file = TensorFile::default();
        for ParameterState { name, moments, step, .. } in &self.states {
            for (suffix, moment) in MOMENTS.iter().zip(moments) {
                let array = Array { shape: moment.dims().to_vec(), values: moment.to_vec()? };
                file.0.insert(format!("{name}.{suffix}"), array);
            }
            file.0.insert(format!("{name}.step"), Array { shape: vec![], values: vec![*step as f32] });
        }
        Ok(file)
    }

    pub(crate) fn restore(&mut self, TensorFile(mut arrays): TensorFile) -> Result<()> {
        for ParameterState { name, moments, step, .. } in &mut self.states {
            let mut take = |suffix: &str, shape: &[usize]| {
                let array = arrays.remove(&format!("{name}.{suffix}")).filter(|array| array.shape == shape);
                array.map(|array| array.values).with_context(|| format!("the optimizer's state lacks {name}.{suffix}"))
            };
            for (suffix, moment) in MOMENTS.iter().zip(moments) {
                *moment = self.engine.tensor(take(suffix, moment.dims())?, moment.shape())?;
            }
            *step = take("step", &[])?[0] as usize;
        }
        ensure!(arrays.is_empty(), "the optimizer's state belongs to another adapter");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::config::Settings;
    use crate::inputs::sampler::Sampler;
    use crate::train::TrainSchedule;

    fn numbers(value: &Value) -> Vec<f64> {
        match value {
            Value::Array(items) => items.iter().flat_map(numbers).collect(),
            number => vec![number.as_f64().unwrap()],
        }
    }

    fn tensors(engine: &Engine, list: &Value) -> Vec<Tensor> {
        let values = list.as_array().unwrap().iter().map(|row| numbers(row).iter().map(|&x| x as f32).collect());
        values.map(|values: Vec<f32>| engine.tensor(values.clone(), (1, values.len())).unwrap()).collect()
    }

    #[test]
    fn fifty_steps_equal_pytorch_on_every_schedule() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/goldens/optimizer.json");
        let golden = vlft_weights::files::read_json::<Value>(path.as_ref()).unwrap();
        let engine = Engine::cpu();
        for schedule in ["cosine", "linear", "constant"] {
            let text = format!(
                "[train]\nschedule = '{schedule}'\nmax_steps = 50\nwarmup_steps = 5\n\
                 learning_rate = 1e-2\nweight_decay = 0.1"
            );
            let settings = toml::from_str::<Settings>(&text).unwrap();
            let run = &golden["runs"][schedule];
            let parameters: Vec<_> = tensors(&engine, &golden["start"]).into_iter().map(Var::parameter).collect();
            let named = parameters.iter().map(|parameter| (String::new(), parameter.clone())).collect();
            let mut optimizer = Optimizer::new(&engine, named, &settings.train).unwrap();
            let train_schedule = TrainSchedule::new(&settings.train, &Sampler::new(&settings, 1));
            let rates = numbers(&run["learning_rates"]);
            let norms = numbers(&run["grad_norms"]);
            assert!(norms.iter().any(|&norm| norm > 1.0) && norms.iter().any(|&norm| norm < 1.0));
            for done in 0..50 {
                let gradients: Vec<_> = tensors(&engine, &golden["gradients"][done]).into_iter().map(Some).collect();
                let squares = optimizer.update(&gradients, train_schedule.learning_rate(done)).unwrap();
                let norm = engine.read(&[&squares], &[]).unwrap()[0].sqrt();
                assert!((train_schedule.learning_rate(done) - rates[done]).abs() <= 1e-12, "{schedule}, step {done}");
                assert!((norm - norms[done]).abs() <= 1e-6 * norms[done], "{schedule}, step {done}");
            }
            let ours: Vec<_> = parameters.iter().flat_map(|parameter| parameter.to_vec().unwrap()).collect();
            assert_eq!(ours.len(), numbers(&run["end"]).len());
            for (ours, theirs) in ours.into_iter().zip(numbers(&run["end"])) {
                assert!((f64::from(ours) - theirs).abs() <= 1e-6, "{schedule}: {ours}, not {theirs}");
            }
        }
    }
}
