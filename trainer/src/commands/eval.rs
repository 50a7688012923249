//! The loss of a model on held-out data, and the scores of its generated answers.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::config::Config;
use crate::generate::{self, Answerer};
use crate::inputs::adapter::AdapterSource;
use crate::inputs::data::Data;
use crate::plan::Task;
use crate::report::answers::AnswersReport;
use crate::report::progress;
use crate::run::predictions;
use crate::runtime::{Inference, Loaded};
use crate::scoring::Scores;

/// By default: the loss of the run's adapter on the config's held-out examples.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EvalOptions {
    pub source: AdapterSource,
    /// A data file in place of the held-out examples.
    pub data: Option<PathBuf>,
    /// Also generate answers, and score them.
    pub generate: bool,
    /// The file for those answers, in place of one in the output folder's predictions/.
    pub predictions: Option<PathBuf>,
}

#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Evaluation {
    pub examples: usize,
    /// The mean over all supervised tokens.
    pub loss: f64,
    /// How many of the examples the adapter was trained on. None, if it has not recorded that.
    pub trained_on: Option<usize>,
    #[serde(flatten)]
    pub scores: Option<Scores>,
    /// The file with each generated answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub predictions: Option<PathBuf>,
    /// The page that shows them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<PathBuf>,
}

pub fn evaluate(config: &Config, options: EvalOptions) -> Result<Evaluation> {
    let inference = Inference::open(config, options.source)?;
    let settings = inference.settings.clone();
    let processor = inference.processor()?;
    let read_options = inference.read_options();
    let data = match &options.data {
        Some(path) => Data::for_evaluation(processor, &settings.data, &read_options, path)?,
        None => {
            Data::held_out(processor, &settings, &read_options, inference.recorded.as_ref(), inference.is_trained())?
        }
    };
    ensure!(
        !data.validation.is_empty(),
        "there are no held-out examples that the adapter was not trained on; name a file with --data"
    );
    let trained_on = inference.trained_on(&data.validation);
    let path = options.predictions.unwrap_or(inference.predictions.clone());
    if options.generate {
        predictions::prepare(&path)?;
    }

    let answerer = options.generate.then(|| Answerer::for_scoring(&inference, &data.processor)).transpose()?;
    let calibration = inference.calibration();
    let task = Task::evaluate(&settings.train, inference.adapter_parameters(), options.generate);
    let Loaded { mut runner, held_out: dataset, .. } = inference.load(&task, data)?;
    let bar = progress::bar("evaluating {wide_bar} {percent}%", 100);
    let mut totals = Default::default();
    let mut answers = Vec::new();
    // The loss and the answers go batch by batch, so that a small feature cache lets each image be encoded only once.
    let chunks = dataset.examples.chunks(if options.generate { settings.generate.batch_size } else { usize::MAX });
    for (done, examples) in chunks.enumerate().map(|(chunk, examples)| (chunk * settings.generate.batch_size, examples))
    {
        let show = |share: f64| {
            bar.set_position((100.0 * (done as f64 + share * examples.len() as f64)) as u64 / dataset.len() as u64)
        };
        runner.measure(examples, &mut totals, |share| show(if options.generate { share / 2.0 } else { share }))?;
        if let Some(answerer) = &answerer {
            answers.extend(generate::answer(&mut runner, answerer, examples, |share| show(0.5 + share / 2.0))?);
            runner.features.forget();
        }
    }
    let loss = totals.mean_loss();
    ensure!(loss.is_finite(), "the loss is {loss}; the adapter has diverged, or the model's weights are damaged");
    if options.generate {
        predictions::write(&path, &answers)?;
    }
    let scores = options.generate.then(|| Scores::of(&answers));
    let page = AnswersReport {
        path: path.with_extension("html"),
        answers: &path,
        model: &settings.model.id,
        calibration: &calibration,
    };
    let report = scores.as_ref().and_then(|scores| page.of_scored(&dataset.examples, &answers, scores, loss));
    Ok(Evaluation {
        examples: dataset.len(),
        loss,
        trained_on,
        scores,
        predictions: options.generate.then_some(path),
        report,
    })
}

impl fmt::Display for Evaluation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "loss {:.4} on {} examples", self.loss, self.examples)?;
        if let Some(count @ 1..) = self.trained_on {
            write!(out, ", of which {count} were trained on")?;
        }
        if let Some((scores, path)) = self.scores.as_ref().zip(self.predictions.as_ref()) {
            write!(out, "\n{scores}answers: {}", path.display())?;
        }
        self.report.iter().try_for_each(|path| write!(out, "\nreport: {}", path.display()))
    }
}
