//! A value in the forward pass, with the accumulator of its gradient.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::Result;
use candle_core::{DType, Shape};

use crate::backend::Accumulator;
use crate::{Engine, Tensor};

/// A matrix in a forward pass. It has a gradient only if it depends on a parameter.
#[derive(Clone)]
pub struct Var {
    pub(crate) value: Tensor,
    pub(crate) gradient: Option<Gradient>,
    pub(crate) row_keys: Option<Arc<RowKeys>>,
    /// The value in the engine's compact type, once a matmul has asked for it.
    pub(crate) compact: Arc<OnceLock<Tensor>>,
}

/// The seed of each row's dropout mask. A key moves with its row, so packing does not change the mask.
pub(crate) struct RowKeys {
    host: Vec<i64>,
    pub(crate) device: Tensor,
}

impl RowKeys {
    fn new(engine: &Engine, host: Vec<i64>) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { device: engine.tensor(host.clone(), host.len())?, host }))
    }
}

/// A value's gradient. A backward step that holds only this, and not the [`Var`], lets the value be freed.
#[derive(Clone)]
pub(crate) struct Gradient {
    /// As a constant, whose compact copy a kernel may already have written.
    sum: Arc<Mutex<Option<Var>>>,
    shape: Shape,
    stored_as: DType,
}

impl Var {
    pub fn constant(value: Tensor) -> Self {
        Self { value, gradient: None, row_keys: None, compact: Arc::default() }
    }

    /// A value whose gradient adds up over backward passes until it is taken.
    pub fn parameter(value: Tensor) -> Self {
        Self { gradient: Some(Gradient::new(&value)), ..Self::constant(value) }
    }

    /// Turns dropout on for whatever is computed from this value.
    pub fn with_row_keys(self, engine: &Engine, keys: impl IntoIterator<Item = u64>) -> Result<Self> {
        let keys = keys.into_iter().map(u64::cast_signed).collect();
        Ok(Self { row_keys: Some(RowKeys::new(engine, keys)?), ..self })
    }

    /// In `f32`, or on a GPU perhaps in bf16.
    pub fn value(&self) -> &Tensor {
        &self.value
    }

    /// The values, row by row. This waits for a GPU.
    pub fn to_vec(&self) -> Result<Vec<f32>> {
        self.value.to_vec()
    }

    pub fn rows(&self) -> usize {
        self.value.dims()[0]
    }

    pub fn width(&self) -> usize {
        self.value.dims()[1]
    }

    /// Whether it depends on a parameter.
    pub fn has_gradient(&self) -> bool {
        self.gradient.is_some()
    }

    /// Adds a gradient from outside the tape, such as the next pipeline stage's.
    pub fn add_gradient(&self, engine: &Engine, dy: &Tensor) -> Result<()> {
        self.gradient.as_ref().map_or(Ok(()), |gradient| engine.backend.add_scaled(dy, 1.0, &gradient.sum(engine)?))
    }

    /// Removes the gradient accumulated so far, if there is one.
    pub fn take_gradient(&self) -> Result<Option<Tensor>> {
        self.gradient.as_ref().map_or(Ok(None), Gradient::take)
    }

    /// A constant with this value's dropout keys.
    pub(crate) fn with_value(&self, value: Tensor) -> Self {
        Self { row_keys: self.row_keys.clone(), ..Self::constant(value) }
    }

    /// The same values and gradient in rows of another width, without dropout keys.
    pub(crate) fn reshaped(&self, width: usize) -> Result<Self> {
        let value = self.value.reshape((self.value.elem_count() / width, width))?;
        let gradient = self.gradient.clone().map(|gradient| Gradient { shape: value.shape().clone(), ..gradient });
        Ok(Self { gradient, ..Self::constant(value) })
    }

    pub(crate) fn with_compact_gradient(self, engine: &Engine) -> Self {
        let stored_as = engine.backend.compact_type(engine.dtype);
        Self { gradient: self.gradient.map(|gradient| Gradient { stored_as, ..gradient }), ..self }
    }

    /// [`Engine::compacted`], once for all the matmuls that share this input.
    pub(crate) fn compacted(&self, engine: &Engine) -> Result<Tensor> {
        if let Some(compact) = self.compact.get() {
            return Ok(compact.clone());
        }
        let compact = engine.compacted(&self.value)?;
        Ok(self.compact.get_or_init(|| compact).clone())
    }

    pub(crate) fn keys_of(&self, engine: &Engine, rows: impl Iterator<Item = usize>) -> Result<Option<Arc<RowKeys>>> {
        self.row_keys.as_ref().map(|keys| RowKeys::new(engine, rows.map(|row| keys.host[row]).collect())).transpose()
    }
}

impl Gradient {
    pub(crate) fn new(value: &Tensor) -> Self {
        Self { sum: Arc::default(), shape: value.shape().clone(), stored_as: value.dtype }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Var>> {
        self.sum.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn take(&self) -> Result<Option<Tensor>> {
        Ok(self.take_var()?.map(|sum| sum.value))
    }

    /// [`Gradient::take`] for a matmul, which can use the sum's compact copy.
    pub(crate) fn take_var(&self) -> Result<Option<Var>> {
        let reshaped =
            |sum: Var| if *sum.value.shape() == self.shape { Ok(sum) } else { sum.reshaped(self.shape.dims()[1]) };
        self.lock().take().map(reshaped).transpose()
    }

    /// The sum so far, for a kernel to add to.
    pub(crate) fn sum(&self, engine: &Engine) -> Result<Accumulator> {
        let mut sum = self.lock();
        let out = match &*sum {
            Some(sum) => Accumulator::onto(sum.value.reshape(&self.shape)?),
            None => engine.backend.output(self.shape.clone(), self.stored_as)?,
        };
        *sum = Some(Var::constant(out.clone()));
        Ok(out)
    }

    /// [`Gradient::sum`] for a norm's backward kernel. That adds the last term of the residual stream's gradient, which
    /// a matmul reads next, so it also writes the compact copy.
    pub(crate) fn sum_with_compact_copy(&self, engine: &Engine) -> Result<Accumulator> {
        let out = self.sum(engine)?;
        let is_compact = out.dtype == engine.backend.compact_type(engine.dtype);
        let copy =
            (!is_compact).then(|| engine.compact_output(out.shape()).map(Accumulator::into_tensor)).transpose()?;
        if let Some((sum, copy)) = self.lock().as_mut().zip(copy.clone()) {
            sum.compact = Arc::new(copy.into());
        }
        Ok(out.with_rounded_copy(copy))
    }

    /// Adds `dy`, which nothing else may hold: the first one becomes the sum without a copy.
    pub(crate) fn add(&self, engine: &Engine, dy: Tensor) -> Result<()> {
        if self.lock().is_some() {
            return engine.backend.add_scaled(&dy, 1.0, &self.sum(engine)?);
        }
        *self.lock() = Some(Var::constant(dy));
        Ok(())
    }

    /// [`Gradient::sum`], or scratch space where a fused kernel writes a gradient that nothing needs.
    pub(crate) fn sum_or_scratch(var: &Var, engine: &Engine) -> Result<Accumulator> {
        var.gradient.as_ref().map_or_else(|| engine.output_like(&var.value), |gradient| gradient.sum(engine))
    }
}
