//! Sends hidden states from each stage of a pipeline to the next, and their gradients back.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vlft_models::HiddenStates;
use vlft_ops::{Engine, Var};

use super::{Arrays, ParallelDims, ProcessGroup, Tag};

pub(crate) struct PipelineComm {
    group: ProcessGroup,
    engine: Engine,
    /// The ranks of the neighbouring stages.
    previous: Option<usize>,
    next: Option<usize>,
}

impl PipelineComm {
    pub(crate) fn new(group: ProcessGroup, engine: Engine, dims: ParallelDims) -> Self {
        let previous = (!dims.is_first()).then(|| group.rank() - 1);
        let next = (!dims.is_last()).then(|| group.rank() + 1);
        Self { group, engine, previous, next }
    }

    /// This stage's input, and the matrices in it that came from the previous stage. The first stage calls `embed`.
    pub(crate) fn enter(&self, embed: impl FnOnce() -> Result<HiddenStates>) -> Result<(HiddenStates, Vec<Var>)> {
        let Some(from) = self.previous else { return Ok((embed()?, Vec::new())) };
        let extra_lengths: Vec<(String, usize)> = self.group.receive(from, Tag::Forward)?;
        let matrices = self.receive(from, Tag::Forward)?;
        let mut rest = matrices[1..].iter().cloned();
        let extra = extra_lengths.into_iter().map(|(name, len)| (name, rest.by_ref().take(len).collect())).collect();
        Ok((HiddenStates { x: matrices[0].clone(), extra }, matrices))
    }

    /// Sends this stage's output to the next, and returns the matrices that were sent. The last stage calls `finish`.
    pub(crate) fn leave(
        &self,
        states: HiddenStates,
        finish: impl FnOnce(HiddenStates) -> Result<()>,
    ) -> Result<Vec<Var>> {
        let Some(to) = self.next else { return finish(states).map(|()| Vec::new()) };
        let extra_lengths = Vec::from_iter(states.extra.iter().map(|(name, vars)| (name.clone(), vars.len())));
        self.group.send(to, Tag::Forward, &extra_lengths)?;
        let matrices = Vec::from_iter(states.vars().cloned());
        self.send(to, Tag::Forward, &matrices)?;
        Ok(matrices)
    }

    /// Passes the tokens that the last stage has `chosen` back to all the others.
    pub(crate) fn broadcast_from_last<T: Serialize + DeserializeOwned>(&self, chosen: Vec<T>) -> Result<Vec<T>> {
        let chosen = self.next.map_or(Ok(chosen), |from| self.group.receive(from, Tag::Backward))?;
        self.previous.map_or(Ok(()), |to| self.group.send(to, Tag::Backward, &chosen))?;
        Ok(chosen)
    }

    pub(crate) fn receive_gradients(&self, outputs: Vec<Var>) -> Result<()> {
        let Some(from) = self.next else { return Ok(()) };
        let gradients = self.group.receive::<Arrays>(from, Tag::Backward)?.into_tensors(&self.engine)?;
        let mut reached = outputs.iter().zip(gradients).filter_map(|(output, gradient)| Some((output, gradient?)));
        reached.try_for_each(|(output, gradient)| output.add_gradient(&self.engine, &gradient))
    }

    pub(crate) fn send_gradients(&self, inputs: Vec<Var>) -> Result<()> {
        let Some(to) = self.previous else { return Ok(()) };
        let gradients = inputs.iter().map(Var::take_gradient).collect::<Result<Vec<_>>>()?;
        self.group.send(to, Tag::Backward, &Arrays::of(gradients)?)
    }

    /// Sends vision features to the first stage.
    pub(crate) fn send_features(&self, features: Vec<Vec<Var>>) -> Result<()> {
        self.send(0, Tag::Features, &features.concat())
    }

    /// Each tile has `levels` matrices.
    pub(crate) fn receive_features(&self, from: usize, levels: usize) -> Result<Vec<Vec<Var>>> {
        Ok(self.receive(from, Tag::Features)?.chunks(levels).map(<[Var]>::to_vec).collect())
    }

    /// Also sends which matrices depend on the adapter, so that the receiver computes no gradient for the others.
    fn send(&self, to: usize, tag: Tag, matrices: &[Var]) -> Result<()> {
        self.group.send(to, tag, &Vec::from_iter(matrices.iter().map(Var::has_gradient)))?;
        self.group.send(to, tag, &Arrays::of(matrices.iter().map(|matrix| Some(matrix.value().clone())))?)
    }

    fn receive(&self, from: usize, tag: Tag) -> Result<Vec<Var>> {
        let have_gradients: Vec<bool> = self.group.receive(from, tag)?;
        let values = self.group.receive::<Arrays>(from, tag)?.into_tensors(&self.engine)?;
        let var = |(value, has_gradient)| if has_gradient { Var::parameter(value) } else { Var::constant(value) };
        Ok(values.into_iter().flatten().zip(have_gradients).map(var).collect())
    }
}
