//! Activations, plain and gated.

use anyhow::Result;
use vlft_kernels::Activation;

use crate::{Tape, Var};

impl Tape {
    pub fn activate(&self, x: &Var, activation: Activation) -> Result<Var> {
        let input = x.value.clone();
        let y = self.engine().output_like(&x.value)?;
        self.backend().activate(activation, &input, &y)?;
        Ok(self.record_unary(y, x, move |backend, dy, dx| backend.activate_backward(activation, &input, dy, dx)))
    }

    /// A gated linear unit: `activation(gate) ∘ up`
    pub fn glu(&self, activation: Activation, gate: Var, mut up: Var) -> Result<Var> {
        if let Some(clamp) = activation.of_up() {
            up = self.activate(&up, clamp)?;
        }
        let y = self.engine().output_like(&gate.value)?;
        self.backend().glu(activation, &gate.value, &up.value, &y)?;
        let needed = gate.gradient.is_some() || up.gradient.is_some();
        Ok(self.record(y.into_tensor(), &gate.clone(), needed, move |engine, dy| {
            if let Some(d_gate) = &gate.gradient {
                engine.backend.glu_gate_backward(activation, &gate.value, &up.value, &dy, &d_gate.sum(engine)?)?;
            }
            up.gradient.map_or(Ok(()), |d_up| engine.backend.glu(activation, &gate.value, &dy, &d_up.sum(engine)?))
        }))
    }
}
