//! Records each op's backward step, and runs them in reverse.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::Result;

use crate::backend::{Accumulator, Backend};
use crate::var::Gradient;
use crate::{Engine, RowIndex, Tensor, Var};

type Step = Box<dyn FnOnce(&Engine) -> Result<()>>;

pub struct Tape {
    engine: Engine,
    /// The backward steps, in forward order. Absent in inference.
    steps: Option<RefCell<Vec<Step>>>,
    /// Row indices that have been uploaded, by [first, step, end].
    pub(crate) strided_rows: RefCell<HashMap<[usize; 3], RowIndex>>,
}

impl Tape {
    pub fn training(engine: &Engine) -> Self {
        Self { steps: Some(RefCell::default()), ..Self::inference(engine) }
    }

    /// A tape that records nothing.
    pub fn inference(engine: &Engine) -> Self {
        Self { engine: engine.clone(), steps: None, strided_rows: RefCell::default() }
    }

    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Accumulates every parameter's gradient. Each step frees what it saved as soon as it has run.
    pub fn backward(self) -> Result<()> {
        let steps = self.steps.map(RefCell::into_inner).unwrap_or_default();
        steps.into_iter().rev().try_for_each(|step| step(&self.engine))
    }

    /// Gradient checkpointing: runs `block` without keeping its activations, and again during the backward pass.
    /// `outputs` lists every value in the block's result.
    pub fn checkpoint<T: 'static>(
        &self,
        block: impl Fn(&Tape) -> Result<T> + 'static,
        outputs: fn(&mut T) -> Vec<&mut Var>,
    ) -> Result<T> {
        if !self.is_recording() {
            return block(self);
        }
        // A tape that is then dropped tells which outputs depend on a parameter.
        let mut result = block(&Self::training(&self.engine))?;
        let detach = |output: &mut Var| {
            output.gradient = output.has_gradient().then(|| Gradient::new(&output.value));
            output.gradient.clone()
        };
        let gradients: Vec<_> = outputs(&mut result).into_iter().map(detach).collect();
        if gradients.iter().any(Option::is_some) {
            self.push(move |engine| {
                let tape = Self::training(engine);
                for (output, gradient) in outputs(&mut block(&tape)?).into_iter().zip(gradients) {
                    if let Some((recomputed, original)) = output.gradient.as_ref().zip(gradient)
                        && let Some(dy) = original.take()?
                    {
                        recomputed.add(engine, dy)?;
                    }
                }
                tape.backward()
            });
        }
        Ok(result)
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.engine.backend
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.steps.is_some()
    }

    pub(crate) fn push(&self, step: impl FnOnce(&Engine) -> Result<()> + 'static) {
        if let Some(steps) = &self.steps {
            steps.borrow_mut().push(Box::new(step));
        }
    }

    /// Makes an op's output, with the dropout keys of `like`. If `needed`, `backward` will get the output's gradient.
    pub(crate) fn record(
        &self,
        value: Tensor,
        like: &Var,
        needed: bool,
        backward: impl FnOnce(&Engine, Tensor) -> Result<()> + 'static,
    ) -> Var {
        let gradient = (needed && self.is_recording()).then(|| Gradient::new(&value));
        if let Some(gradient) = gradient.clone() {
            self.push(move |engine| gradient.take()?.map_or(Ok(()), |dy| backward(engine, dy)));
        }
        Var { gradient, ..like.with_value(value) }
    }

    /// [`Tape::record`] for an op with several outputs, of which those that are `needed` get a gradient. `backward`
    /// gets each output's, which is `None` where the loss does not depend on that output.
    pub(crate) fn record_all(
        &self,
        outputs: &mut [Var],
        needed: impl Fn(usize) -> bool,
        backward: impl FnOnce(&Engine, Vec<Option<Var>>) -> Result<()> + 'static,
    ) {
        for (index, output) in outputs.iter_mut().enumerate() {
            output.gradient = (needed(index) && self.is_recording()).then(|| Gradient::new(&output.value));
        }
        let gradients = Vec::from_iter(outputs.iter().map(|output| output.gradient.clone()));
        if gradients.iter().any(Option::is_some) {
            self.push(move |engine| {
                let dys = gradients.iter().map(|gradient| gradient.as_ref().map_or(Ok(None), Gradient::take_var));
                let dys = dys.collect::<Result<Vec<_>>>()?;
                if dys.iter().any(Option::is_some) { backward(engine, dys) } else { Ok(()) }
            });
        }
    }

    /// [`Tape::record`] for an op with one input: `backward(backend, dy, dx)` adds to `dx`.
    pub(crate) fn record_unary(
        &self,
        value: Accumulator,
        x: &Var,
        backward: impl FnOnce(&dyn Backend, &Tensor, &Accumulator) -> Result<()> + 'static,
    ) -> Var {
        let dx = x.gradient.clone();
        self.record(value.into_tensor(), x, dx.is_some(), move |engine, dy| {
            dx.map_or(Ok(()), |dx| backward(&*engine.backend, &dy, &dx.sum(engine)?))
        })
    }
}
