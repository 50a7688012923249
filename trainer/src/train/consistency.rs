//! Makes all ranks start alike: it checks that their inputs agree, and broadcasts the files that only rank 0 reads.

use anyhow::Result;
use vlft_ops::Engine;
use vlft_weights::{Adapter, Array, Factors, TensorFile, human_bytes};

use crate::config::{Scope, Settings};
use crate::distributed::{self, Arrays, ProcessGroup};
use crate::inputs::adapter::AdapterShape;
use crate::inputs::base::Base;
use crate::inputs::data::Data;
use crate::plan::RankPlan;

fn fact(name: &str, value: impl ToString) -> (String, String) {
    (name.to_owned(), value.to_string())
}

fn short(digest: &str) -> &str {
    digest.get(..12).unwrap_or(digest)
}

pub(super) fn check_settings(group: &ProcessGroup, settings: &Settings) -> Result<()> {
    let facts = settings.as_text().filter(|(key, _)| Scope::of(key) != Scope::Machine);
    group.ensure_equal([fact("vlft's version", env!("CARGO_PKG_VERSION"))].into_iter().chain(facts).collect())
}

/// Compares what is known of the model before its weights are downloaded.
pub(super) fn check_model(group: &ProcessGroup, base: &Base, engine: &Engine) -> Result<()> {
    let parameters = fact("model.id: the number of parameters", base.model.schema().parameters());
    group.ensure_equal(vec![parameters, fact("model.dtype", format_args!("{:?}", engine.dtype()))])
}

pub(super) fn check_weights(group: &ProcessGroup, fingerprint: &str) -> Result<()> {
    group.ensure_equal(vec![fact("model.id: the digest of the weights and settings", short(fingerprint))])
}

pub(super) fn check_data(group: &ProcessGroup, data: &Data) -> Result<()> {
    let facts = [("data.train", &data.train), ("data.validation", &data.validation)].map(|(key, dataset)| {
        fact(key, format_args!("{} examples with the digest {}", dataset.len(), short(&dataset.digest())))
    });
    let stop_tokens = fact("model.id: the list of stop tokens", format_args!("{:?}", data.processor.stop_tokens));
    group.ensure_equal(facts.into_iter().chain([stop_tokens]).collect())
}

/// Logs each rank's host, device, share of the model and planned memory.
pub(super) fn log_ranks(group: &ProcessGroup, device: &str, plan: &RankPlan) -> Result<()> {
    let peak = human_bytes(plan.peak() as u64);
    let summary = format!("on {}: {device}; {}; planned memory {peak}", distributed::host(), plan.describe_stage());
    if group.ranks() > 1 {
        group.all_gather(summary)?.iter().enumerate().for_each(|(rank, line)| log::info!("rank {rank} {line}"));
    }
    Ok(())
}

/// Only rank 0 passes an `adapter`. Its factors travel as A and B of each target, in the order of `shape`.
pub(super) fn broadcast_adapter(
    group: &ProcessGroup,
    adapter: Option<Adapter>,
    shape: &AdapterShape,
) -> Result<Adapter> {
    let flat = |values: Vec<f32>| Some(Array { shape: vec![values.len()], values });
    let arrays = adapter.map(|adapter| adapter.factors.into_values().flat_map(|Factors { a, b }| [flat(a), flat(b)]));
    let Arrays(arrays) = group.broadcast(arrays.map(|arrays| Arrays(arrays.collect())))?;
    let mut adapter = shape.empty_adapter();
    let factors = adapter.factors.values_mut().flat_map(|Factors { a, b }| [a, b]);
    factors.zip(arrays.into_iter().flatten()).for_each(|(factor, array)| *factor = array.values);
    Ok(adapter)
}

/// Only rank 0 passes a `file`.
pub(super) fn broadcast_tensors(group: &ProcessGroup, file: Option<TensorFile>) -> Result<TensorFile> {
    let names = group.broadcast(file.as_ref().map(|file| Vec::from_iter(file.0.keys().cloned())))?;
    let Arrays(arrays) = group.broadcast(file.map(|file| Arrays(file.0.into_values().map(Some).collect())))?;
    Ok(TensorFile(names.into_iter().zip(arrays.into_iter().flatten()).collect()))
}
