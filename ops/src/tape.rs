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
    /// Absent where no gradients are wanted.
    steps: Option<RefCell<Vec<Step>>>,
    /// By their first row, their step and their end.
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

    /// Adds every parameter's gradient to its sum. Each step frees what it saved as soon as it has run.
    pub fn backward(self) -> Result<()> {
        let steps = self.steps.map(RefCell::into_inner).unwrap_or_default();
        steps.into_iter().rev().try_for_each(|step| step(&self.engine))
    }

    /// Runs `block` without keeping its activations, and again when its gradient is due.
    pub fn checkpoint(&self, block: impl Fn(&Tape) -> Result<Var> + 'static) -> Result<Var> {
        if self.steps.is_none() {
            return block(self);
        }
        let out = block(&Self::training(&self.engine))?;
        Ok(self.record(out.value.clone(), &out, out.gradient.is_some(), move |engine, dy| {
            let tape = Self::training(engine);
            if let Some(gradient) = block(&tape)?.gradient {
                gradient.add(engine, dy)?;
            }
            tape.backward()
        }))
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

    /// Makes an op's result, with the rows of `like`. If `needed`, `backward` will be given the result's gradient.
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
        Var { gradient, row_keys: like.row_keys.clone(), ..Var::constant(value) }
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
