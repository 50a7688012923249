//! What the ranks settle among themselves before the first step. Only rank 0 reads an adapter or a checkpoint.

use anyhow::Result;
use vlft_ops::Engine;
use vlft_weights::{Adapter, Array, Factors, TensorFile, human_bytes};

use crate::config::{Scope, Settings};
use crate::distributed::{self, Arrays, ProcessGroup};
use crate::inputs::adapter::AdapterShape;
use crate::inputs::base::Base;
use crate::inputs::data::Data;
use crate::plan::Plan;

fn fact(name: &str, value: impl ToString) -> (String, String) {
    (name.to_owned(), value.to_string())
}

fn short(digest: &str) -> &str {
    digest.get(..12).unwrap_or(digest)
}

pub(super) fn confirm_settings(group: &ProcessGroup, settings: &Settings) -> Result<()> {
    let shared = settings.flattened().into_iter().filter(|(key, _)| Scope::of(key) != Scope::Machine);
    let facts = shared.map(|(key, value)| if value.is_null() { fact(&key, "not set") } else { fact(&key, value) });
    group.ensure_equal([fact("vlft's version", env!("CARGO_PKG_VERSION"))].into_iter().chain(facts).collect())
}

/// As far as it is known before a download.
pub(super) fn confirm_model(group: &ProcessGroup, base: &Base, engine: &Engine) -> Result<()> {
    let parameters = fact("model.id: the number of parameters", base.model.schema().parameters());
    group.ensure_equal(vec![parameters, fact("model.dtype", format_args!("{:?}", engine.dtype()))])
}

pub(super) fn confirm_weights(group: &ProcessGroup, fingerprint: &str) -> Result<()> {
    group.ensure_equal(vec![fact("model.id: the digest of the weights and settings", short(fingerprint))])
}

pub(super) fn confirm_data(group: &ProcessGroup, data: &Data) -> Result<()> {
    let facts = [("data.train", &data.train), ("data.validation", &data.validation)].map(|(key, dataset)| {
        fact(key, format_args!("{} examples with the digest {}", dataset.len(), short(&dataset.digest())))
    });
    let stop_tokens = fact("model.id: the list of stop tokens", format_args!("{:?}", data.processor.stop_tokens));
    group.ensure_equal(facts.into_iter().chain([stop_tokens]).collect())
}

/// Says where each rank runs, and what it holds.
pub(super) fn introduce(group: &ProcessGroup, engine: &Engine, plan: &Plan) -> Result<()> {
    let budget = &plan.ranks[group.rank()];
    let holdings = budget.describe_stage();
    let peak = human_bytes(budget.peak() as u64);
    let summary = format!("on {}: {}; {holdings}; planned memory {peak}", distributed::host(), engine.name());
    if group.ranks() > 1 {
        group.all_gather(summary)?.iter().enumerate().for_each(|(rank, line)| log::info!("rank {rank} {line}"));
    }
    Ok(())
}

/// Gives every rank the adapter that rank 0 has.
pub(super) fn share_adapter(group: &ProcessGroup, given: Option<Adapter>, shape: &AdapterShape) -> Result<Adapter> {
    let flat = |values: Vec<f32>| Some(Array { shape: vec![values.len()], values });
    let arrays = given.map(|given| given.factors.into_values().flat_map(|Factors { a, b }| [a, b].map(flat)).collect());
    let mut arrays = group.broadcast(0, arrays.map(Arrays))?.0.into_iter().flatten().map(|array| array.values);
    let mut adapter = shape.empty_adapter();
    for (factors, a_and_b) in adapter.factors.values_mut().zip(std::iter::from_fn(|| arrays.next().zip(arrays.next())))
    {
        (factors.a, factors.b) = a_and_b;
    }
    Ok(adapter)
}

/// The same for an optimizer's state.
pub(super) fn share_tensors(group: &ProcessGroup, tensors: Option<TensorFile>) -> Result<TensorFile> {
    let (names, arrays) =
        tensors.map(|file| file.0.into_iter().map(|(name, array)| (name, Some(array))).unzip()).unzip();
    let (names, Arrays(arrays)): (Vec<String>, _) =
        (group.broadcast(0, names)?, group.broadcast(0, arrays.map(Arrays))?);
    Ok(TensorFile(names.into_iter().zip(arrays.into_iter().flatten()).collect()))
}
