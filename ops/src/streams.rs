//! Hyper-connections: several residual streams, side by side in `f32`. See [`Connections`].

use anyhow::{Result, bail};
use vlft_kernels::{Connections, STREAMS};

use crate::var::Gradient;
use crate::{Linear, Tape, Tensor, Var, Weight};

impl Tape {
    /// Returns a sublayer's input, and the stream weights for [`Tape::write_streams`]. `matrix` gives their logits.
    pub fn read_streams(&self, x: &Var, matrix: &Weight, connections: Connections<Tensor>) -> Result<[Var; 2]> {
        let products = self.linear(x, Linear { in_f32: true, ..Linear::new(matrix) })?;
        let input = self.engine().output_as(&x.value, (x.rows(), x.width() / STREAMS))?;
        let weights = self.engine().output_like(&products.value)?;
        self.backend().read_streams(&connections, [&x.value, &products.value], [&input, &weights])?;
        let mut outputs = [x.with_value(input.into_tensor()), Var::constant(weights.into_tensor())];
        let inputs = [x.clone(), products];
        self.record_all(
            &mut outputs,
            |_| x.has_gradient(),
            move |engine, gradients| {
                let [Some(d_input), Some(d_weights)] = &gradients[..] else {
                    bail!("a sublayer that reads the streams must write them")
                };
                let [dx, d_products] = inputs.each_ref().map(|input| Gradient::sum_or_scratch(input, engine));
                engine.backend.read_streams_backward(
                    &connections,
                    inputs.each_ref().map(Var::value),
                    [&d_input.value, &d_weights.value],
                    [&dx?, &d_products?],
                )
            },
        );
        Ok(outputs)
    }

    /// The new streams, given a sublayer's output `y`.
    pub fn write_streams(&self, x: &Var, y: Var, weights: Var) -> Result<Var> {
        let out = self.engine().output_like(&x.value)?;
        let inputs = [x.clone(), y, weights];
        self.backend().write_streams(inputs.each_ref().map(Var::value), &out)?;
        Ok(self.record(out.into_tensor(), x, inputs.iter().any(Var::has_gradient), move |engine, d_out| {
            let [dx, dy, d_weights] = inputs.each_ref().map(|input| Gradient::sum_or_scratch(input, engine));
            engine.backend.write_streams_backward(inputs.each_ref().map(Var::value), &d_out, [&dx?, &dy?, &d_weights?])
        }))
    }

    pub fn mean_of_streams(&self, x: &Var) -> Result<Var> {
        self.pool_rows(&x.reshaped(x.width() / STREAMS)?, STREAMS, (STREAMS as f32).recip())
    }
}
