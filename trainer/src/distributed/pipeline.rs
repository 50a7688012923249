//! Hands batches from each stage of a pipeline to the next, and their gradients back.

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;
use vlft_models::Flow;
use vlft_ops::{Engine, Var};

use super::{Arrays, Seat, Team, Topic};

pub(crate) struct Relay {
    team: Team,
    engine: Engine,
    /// The ranks of the neighbouring stages.
    previous: Option<usize>,
    next: Option<usize>,
}

impl Relay {
    pub(crate) fn new(team: Team, engine: Engine, seat: Seat) -> Self {
        let previous = (!seat.is_first()).then(|| team.rank() - 1);
        let next = (!seat.is_last()).then(|| team.rank() + 1);
        Self { team, engine, previous, next }
    }

    /// A batch of so many `tiles` as it enters this stage, and the matrices that it came in. The first stage has to
    /// `embed` it.
    pub(crate) fn enter(&self, tiles: usize, embed: impl FnOnce() -> Result<Flow>) -> Result<(Flow, Vec<Var>)> {
        let Some(from) = self.previous else { return Ok((embed()?, Vec::new())) };
        let matrices = self.receive(from, Topic::Forward)?;
        Ok((Flow::from_matrices(&matrices, tiles), matrices))
    }

    /// Sends a batch on, and returns the matrices that it went in. The last stage has to `finish` it.
    pub(crate) fn leave(&self, flow: Flow, finish: impl FnOnce(Flow) -> Result<()>) -> Result<Vec<Var>> {
        let Some(to) = self.next else { return finish(flow).map(|()| Vec::new()) };
        let matrices = flow.into_matrices();
        self.send(to, Topic::Forward, &matrices)?;
        Ok(matrices)
    }

    /// Passes the tokens that the last stage has `chosen` back to all the others.
    pub(crate) fn hear_last<T: Serialize + DeserializeOwned>(&self, chosen: Vec<T>) -> Result<Vec<T>> {
        let chosen = self.next.map_or(Ok(chosen), |from| self.team.receive(from, Topic::Backward))?;
        self.previous.map_or(Ok(()), |to| self.team.send(to, Topic::Backward, &chosen))?;
        Ok(chosen)
    }

    pub(crate) fn receive_gradients(&self, outputs: Vec<Var>) -> Result<()> {
        let Some(from) = self.next else { return Ok(()) };
        let gradients = self.team.receive::<Arrays>(from, Topic::Backward)?.into_tensors(&self.engine)?;
        let mut reached = outputs.iter().zip(gradients).filter_map(|(output, gradient)| Some((output, gradient?)));
        reached.try_for_each(|(output, gradient)| output.add_gradient(&self.engine, &gradient))
    }

    pub(crate) fn send_gradients(&self, inputs: Vec<Var>) -> Result<()> {
        let Some(to) = self.previous else { return Ok(()) };
        let gradients = inputs.iter().map(Var::take_gradient).collect::<Result<Vec<_>>>()?;
        self.team.send(to, Topic::Backward, &Arrays::of(gradients)?)
    }

    /// To the first stage.
    pub(crate) fn send_features(&self, features: Vec<Vec<Var>>) -> Result<()> {
        self.send(0, Topic::Features, &features.concat())
    }

    pub(crate) fn receive_features(&self, from: usize, tiles: usize) -> Result<Vec<Vec<Var>>> {
        Ok(Flow::by_tile(&self.receive(from, Topic::Features)?, tiles))
    }

    /// Says which of them depend on an adapter: no gradient is worked out for the others.
    fn send(&self, to: usize, topic: Topic, matrices: &[Var]) -> Result<()> {
        self.team.send(to, topic, &Vec::from_iter(matrices.iter().map(Var::has_gradient)))?;
        self.team.send(to, topic, &Arrays::of(matrices.iter().map(|matrix| Some(matrix.value().clone())))?)
    }

    fn receive(&self, from: usize, topic: Topic) -> Result<Vec<Var>> {
        let have_gradients: Vec<bool> = self.team.receive(from, topic)?;
        let values = self.team.receive::<Arrays>(from, topic)?.into_tensors(&self.engine)?;
        let var = |(value, has_gradient)| if has_gradient { Var::parameter(value) } else { Var::constant(value) };
        Ok(values.into_iter().flatten().zip(have_gradients).map(var).collect())
    }
}
