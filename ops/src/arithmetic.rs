//! Element-wise arithmetic that no other op's kernel takes in.

use anyhow::Result;
use vlft_kernels::Activation;

use crate::{Tape, Tensor, Var};

impl Tape {
    /// `x ∘ factors`, in the type of `x`.
    pub fn multiply(&self, x: Var, factors: Var) -> Result<Var> {
        self.glu(Activation::IDENTITY, x, factors)
    }

    pub fn scale(&self, x: &Var, factor: f32) -> Result<Var> {
        let y = self.engine().output_like(&x.value)?;
        self.backend().add_scaled(&x.value, factor, &y)?;
        Ok(self.record_unary(y, x, move |backend, dy, dx| backend.add_scaled(dy, factor, dx)))
    }

    /// `(x - means) ∘ scales`, with a mean and a scale for each column.
    pub fn standardize(&self, x: &Var, means: &Tensor, scales: &Tensor) -> Result<Var> {
        let first_row = self.engine().tensor(vec![0u32; x.rows()], x.rows())?;
        let for_each_row = |values: &Tensor| {
            let repeated = self.engine().output_as(values, x.value.shape())?;
            self.backend().gather_rows(&values.reshape((1, x.width()))?, &first_row, &repeated)?;
            anyhow::Ok(repeated.into_tensor())
        };
        let centred = self.engine().output_like(&x.value)?;
        self.backend().add_scaled(&x.value, 1.0, &centred)?;
        self.backend().add_scaled(&for_each_row(means)?, -1.0, &centred)?;
        let centred = self.record_unary(centred, x, |backend, dy, dx| backend.add_scaled(dy, 1.0, dx));
        self.multiply(centred, Var::constant(for_each_row(scales)?))
    }
}
