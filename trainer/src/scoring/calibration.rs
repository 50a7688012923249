//! From log-probabilities to the chance of being exactly right, by Platt scaling on held-out answers.
//!
//! `logit(confidence) = slope · logit(probability) + bias + offset[field]`. The fit is the maximum a posteriori under
//! Gaussian priors around the identity, so that a few dozen values cannot lead it far astray.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use vlft_data::answer::are_equal;

use super::likelihood::{FieldLikelihood, Likelihood};
use super::prediction::Prediction;

const FEWEST_FIELDS: usize = 30;
const FEWEST_ANSWERS: usize = 10;
/// A field's name gets an offset of its own if it has this many values.
const FEWEST_OF_A_NAME: usize = 5;
/// The priors' variances.
const SLOPE_VARIANCE: f64 = 0.5;
const BIAS_VARIANCE: f64 = 2.0;
const OFFSET_VARIANCE: f64 = 0.5;
/// Below this, the confidences would no longer be ordered as the probabilities are.
const LEAST_SLOPE: f64 = 0.1;
const SWEEPS: usize = 300;
/// A log-probability is taken to lie within these, as `f32` and bf16 resolve nothing beyond.
const LOGPROBS: [f64; 2] = [-20.0, -1e-5];

/// The default changes no probability.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Calibration {
    /// Each is `None` where too few were held out.
    fields: Option<Scaling>,
    answers: Option<Scaling>,
    /// Why there is none, if not for that.
    #[serde(skip)]
    cause: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Scaling {
    /// How many values it was fitted to.
    count: usize,
    slope: f64,
    bias: f64,
    offsets: BTreeMap<String, f64>,
}

/// Chances of being exactly right.
pub(crate) struct Confidence {
    pub(crate) answer: f64,
    /// One for each of [`Likelihood::fields`].
    pub(crate) fields: Vec<f64>,
}

impl Confidence {
    /// As it is written out.
    pub(crate) fn rounded(chance: f64) -> f64 {
        (chance * 1e4).round() / 1e4
    }

    /// The fields' rounded confidences.
    pub(crate) fn by_name(&self, likelihood: &Likelihood) -> Map<String, Value> {
        likelihood
            .fields
            .iter()
            .zip(&self.fields)
            .map(|(field, &chance)| (field.name(), Self::rounded(chance).into()))
            .collect()
    }
}

/// A confidence, with whether its value was right: 0 or 1, or the confidence again where that is not known.
pub(crate) type Judged = [f64; 2];

/// How much a value needs to be checked.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Doubt {
    /// It is more likely wrong than right.
    Doubtful,
    Unsure,
}

impl Doubt {
    pub(crate) fn of(confidence: f64) -> Option<Self> {
        match confidence {
            ..0.5 => Some(Self::Doubtful),
            ..0.9 => Some(Self::Unsure),
            _ => None,
        }
    }
}

struct Sample {
    name: Option<String>,
    logit: f64,
    is_right: bool,
}

fn logit(logprob: f64) -> f64 {
    let logprob = logprob.clamp(LOGPROBS[0], LOGPROBS[1]);
    logprob - (-logprob.exp_m1()).ln()
}

fn sigmoid(logit: f64) -> f64 {
    (1.0 + (-logit).exp()).recip()
}

impl Scaling {
    fn chance(&self, name: Option<&String>, logit: f64) -> f64 {
        sigmoid(self.slope * logit + self.bias + name.and_then(|name| self.offsets.get(name)).unwrap_or(&0.0))
    }

    /// Coordinate descent. The logistic loss has a curvature of at most 1/4, so no step overshoots.
    fn fit(samples: &[Sample], fewest: usize) -> Option<Self> {
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        for sample in samples {
            sample.name.iter().for_each(|name| by_name.entry(name).or_default().push(sample));
        }
        by_name.retain(|_, samples| samples.len() >= FEWEST_OF_A_NAME);
        let offsets = by_name.keys().map(|&name| (name.clone(), 0.0)).collect();
        let mut scaling =
            (samples.len() >= fewest).then_some(Self { count: samples.len(), slope: 1.0, bias: 0.0, offsets })?;
        let all = Vec::from_iter(samples);
        for _ in 0..SWEEPS {
            let slope = scaling.slope - scaling.step(&all, |sample| sample.logit, scaling.slope - 1.0, SLOPE_VARIANCE);
            scaling.slope = slope.max(LEAST_SLOPE);
            scaling.bias -= scaling.step(&all, |_| 1.0, scaling.bias, BIAS_VARIANCE);
            for (&name, samples) in &by_name {
                let offset = scaling.offsets[name];
                scaling.offsets.insert(name.clone(), offset - scaling.step(samples, |_| 1.0, offset, OFFSET_VARIANCE));
            }
        }
        Some(scaling)
    }

    /// For the parameter that multiplies `feature`, and lies at `deviation` from its prior's mean.
    fn step(&self, samples: &[&Sample], feature: impl Fn(&Sample) -> f64, deviation: f64, variance: f64) -> f64 {
        let residual = |sample: &Sample| self.chance(sample.name.as_ref(), sample.logit) - f64::from(sample.is_right);
        let gradient: f64 = samples.iter().map(|sample| residual(sample) * feature(sample)).sum();
        let curvature: f64 = samples.iter().map(|sample| feature(sample).powi(2) / 4.0).sum();
        (gradient + deviation / variance) / (curvature + variance.recip())
    }
}

/// Each generated field of an answer that should be JSON, with whether it is right.
fn marked_fields(prediction: &Prediction) -> Vec<(&FieldLikelihood, bool)> {
    let Some((expected, generated)) = prediction.json() else { return Vec::new() };
    let is_right = |field: &FieldLikelihood| {
        let values = field.value_in(&expected).zip(generated.as_ref().and_then(|answer| field.value_in(answer)));
        values.is_some_and(|(expected, generated)| are_equal(expected, generated))
    };
    prediction.likelihood.fields.iter().map(|field| (field, is_right(field))).collect()
}

impl Calibration {
    pub(crate) fn absent(cause: &str) -> Self {
        Self { cause: Some(cause.into()), ..Self::default() }
    }

    pub(crate) fn fit(held_out: &[Prediction]) -> Self {
        let fields = held_out.iter().flat_map(marked_fields).map(|(field, is_right)| Sample {
            name: Some(field.shared_name()),
            logit: logit(field.logprob.into()),
            is_right,
        });
        let of_fields = Self { fields: Scaling::fit(&Vec::from_iter(fields), FEWEST_FIELDS), ..Self::default() };
        let answers = held_out.iter().filter(|prediction| !prediction.likelihood.has_failed).map(|prediction| Sample {
            name: None,
            logit: logit(of_fields.confidence(&prediction.likelihood).answer.ln()),
            is_right: prediction.is_exact(),
        });
        Self { answers: Scaling::fit(&Vec::from_iter(answers), FEWEST_ANSWERS), ..of_fields }
    }

    /// An answer's confidence starts from the product of its fields', and is never above any of them.
    pub(crate) fn confidence(&self, likelihood: &Likelihood) -> Confidence {
        let [of_fields, of_answers] =
            [&self.fields, &self.answers].map(|scaling| scaling.as_ref().filter(|_| !likelihood.is_of_other_question));
        let fields = Vec::from_iter(likelihood.fields.iter().map(|field| match of_fields {
            Some(scaling) => scaling.chance(Some(&field.shared_name()), logit(field.logprob.into())),
            None => f64::from(field.logprob).exp(),
        }));
        let logprob = fields.iter().map(|field| field.ln()).sum::<f64>() + f64::from(likelihood.rest);
        let answer = of_answers.map_or(logprob.exp(), |scaling| scaling.chance(None, logit(logprob)));
        Confidence {
            answer: if likelihood.has_failed { 0.0 } else { fields.iter().copied().fold(answer, f64::min) },
            fields,
        }
    }

    /// The generated fields or, if no answer has any, the whole answers.
    pub(crate) fn judge(&self, predictions: &[Prediction]) -> Vec<Judged> {
        let confidence = |prediction: &Prediction| self.confidence(&prediction.likelihood);
        let fields = Vec::from_iter(predictions.iter().flat_map(|prediction| {
            confidence(prediction)
                .fields
                .into_iter()
                .zip(marked_fields(prediction).into_iter().map(|(_, is_right)| is_right))
        }));
        let answers = predictions.iter().map(|prediction| (confidence(prediction).answer, prediction.is_exact()));
        let judged = if fields.is_empty() { answers.collect() } else { fields };
        judged.into_iter().map(|(confidence, is_right)| [confidence, f64::from(is_right)]).collect()
    }

    pub(crate) fn is_fitted(&self) -> bool {
        self.fields.is_some() || self.answers.is_some()
    }

    /// What a user should know of the confidences.
    pub(crate) fn describe(&self) -> String {
        match [&self.fields, &self.answers].map(|scaling| scaling.as_ref().map(|scaling| scaling.count)) {
            [Some(fields), Some(answers)] => format!("calibrated on {fields} held-out fields, in {answers} answers"),
            [Some(fields), None] => {
                format!("calibrated on {fields} held-out fields; too few answers to calibrate theirs")
            }
            [None, Some(answers)] => {
                format!("calibrated on {answers} held-out answers; too few fields to calibrate theirs")
            }
            [None, None] => {
                let too_few = format!(
                    "too few held-out answers were scored and whole ({FEWEST_ANSWERS} are needed, or {FEWEST_FIELDS} fields)"
                );
                format!(
                    "not calibrated, as {}; it is the model's own probability",
                    self.cause.as_ref().unwrap_or(&too_few)
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use vlft_data::random;

    use super::*;

    /// The model gives `x` and `y` the same probabilities. `x` is right with the chance `sigmoid(logit / 2)`, and `y`
    /// with `sigmoid(logit / 2 - 2)`.
    fn answers(count: usize) -> Vec<Prediction> {
        let answer = |number| {
            let logit = 6.0 * f64::from(random::uniform(1, number));
            let is_right =
                |key, offset: f64| f64::from(random::uniform(key, number) + 1.0) / 2.0 < sigmoid(logit / 2.0 + offset);
            Prediction {
                expected: format!(r#"{{"x": {}, "y": {}}}"#, is_right(2, 0.0), is_right(3, -2.0)),
                generated: r#"{"x": true, "y": true}"#.into(),
                likelihood: likelihood(logit),
                ..Prediction::default()
            }
        };
        (0..count).map(answer).collect()
    }

    fn likelihood(logit: f64) -> Likelihood {
        let logprob = sigmoid(logit).ln() as f32;
        Likelihood::new(&[(br#"{"x": true"#, logprob), (br#", "y": true}"#, logprob)], false, true)
    }

    #[test]
    fn the_fit_finds_the_true_chances() {
        let calibration = Calibration::fit(&answers(1000));
        for logit in [-4.0, 0.0, 4.0] {
            let Confidence { answer, fields } = calibration.confidence(&likelihood(logit));
            let [x, y] = [0.0, -2.0].map(|offset| sigmoid(logit / 2.0 + offset));
            assert!((fields[0] - x).abs() < 0.05 && (fields[1] - y).abs() < 0.05, "{fields:?}, not {x} and {y}");
            assert!((answer - x * y).abs() < 0.05, "{answer}, not {}", x * y);
        }
    }

    #[test]
    fn too_few_answers_leave_the_model_s_probabilities() {
        let calibration = Calibration::fit(&answers(9));
        let Confidence { answer, fields } = calibration.confidence(&likelihood(0.0));
        assert!(calibration.describe().starts_with("not calibrated"));
        assert!((answer - 0.25).abs() < 1e-6 && (fields[0] - 0.5).abs() < 1e-6);
    }
}
