//! Hands batches from each stage of a pipeline to the next, and their gradients back.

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

    /// A batch of so many `tiles` as it enters this stage, and the matrices that it came in. The first stage has to
    /// `embed` it.
    pub(crate) fn enter(
        &self,
        tiles: usize,
        embed: impl FnOnce() -> Result<HiddenStates>,
    ) -> Result<(HiddenStates, Vec<Var>)> {
        let Some(from) = self.previous else { return Ok((embed()?, Vec::new())) };
        let matrices = self.receive(from, Tag::Forward)?;
        Ok((HiddenStates::from_matrices(&matrices, tiles), matrices))
    }

    /// Sends a batch on, and returns the matrices that it went in. The last stage has to `finish` it.
    pub(crate) fn leave(
        &self,
        states: HiddenStates,
        finish: impl FnOnce(HiddenStates) -> Result<()>,
    ) -> Result<Vec<Var>> {
        let Some(to) = self.next else { return finish(states).map(|()| Vec::new()) };
        let matrices = states.into_matrices();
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

    /// To the first stage.
    pub(crate) fn send_features(&self, features: Vec<Vec<Var>>) -> Result<()> {
        self.send(0, Tag::Features, &features.concat())
    }

    pub(crate) fn receive_features(&self, from: usize, tiles: usize) -> Result<Vec<Vec<Var>>> {
        Ok(HiddenStates::by_tile(&self.receive(from, Tag::Features)?, tiles))
    }

    /// Says which of them depend on an adapter: no gradient is worked out for the others.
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
