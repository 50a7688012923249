//! A mixture of experts: its router, and the experts' two matmuls with a GLU between them.
//!
//! The matmuls read and write tokens' rows through a [`Grouping`], so no sorted copy of the hidden state exists.
//! The routing weight multiplies the experts' activation, which is narrower than their output and gives the same sum.

use std::sync::Arc;

use anyhow::{Result, bail};
use candle_core::DType;
use vlft_kernels::Activation;

use crate::backend::{Grouping, Part, Product, Router};
use crate::linear::Matmuls;
use crate::var::Gradient;
use crate::{Linear, Norm, Tape, Tensor, Var};

/// Every token's choice of experts.
pub struct Routing {
    /// From the tokens' rows to the sorted rows.
    into_experts: Grouping,
    /// Each sorted row's weight: [tokens * top_k, 1].
    weights: Var,
}

impl Tape {
    /// Normalizes `x`, and sends each token to the experts of its `top_k` largest logits, `norm(x) · matrixᵀ`.
    /// With `biases`, the experts are chosen and weighed as in [`vlft_kernels::Cpu::route_by_sigmoid`].
    pub fn route(
        &self,
        x: &Var,
        norm: Norm,
        matrix: &Tensor,
        biases: Option<&Tensor>,
        top_k: usize,
    ) -> Result<(Var, Routing)> {
        let normalized = norm.output(self.engine(), &x.value)?;
        let matrix = matrix.reshape((matrix.elem_count() / x.width(), x.width()))?;
        let router = Router { norm, x: x.value.clone(), matrix, biases: biases.cloned(), top_k };
        let (routes, weights) = self.backend().route(&router, &normalized)?;
        let routes = Arc::new(routes);
        let into_experts = Grouping { routes: Some(routes.clone()), gather: true, scatter: false };

        let mut outputs = [x.with_value(normalized.into_tensor()), Var::constant(weights)];
        let dx = x.gradient.clone();
        self.record_all(
            &mut outputs,
            |_| x.has_gradient(),
            move |engine, gradients| {
                let (Some(dx), [dy, Some(d_weights)]) = (dx, &gradients[..]) else {
                    bail!("a router's weights must go to the experts")
                };
                // The experts may have a norm of their own.
                let dy = dy.as_ref().map_or_else(|| engine.zeros(router.x.shape()), |dy| Ok(dy.value.clone()))?;
                engine.backend.route_backward(
                    &router,
                    &routes,
                    [&dy, &d_weights.value],
                    &dx.sum_with_compact_copy(engine)?,
                )
            },
        );
        let [normalized, weights] = outputs;
        Ok((normalized.with_compact_gradient(self.engine()), Routing { into_experts, weights }))
    }

    pub fn scale_routing(&self, Routing { into_experts, weights }: Routing, factor: f32) -> Result<Routing> {
        Ok(Routing { weights: self.scale(&weights, factor)?, into_experts })
    }

    /// Multiplies each routing weight by its expert's entry in `scales`.
    pub fn scale_by_expert(&self, Routing { into_experts, weights }: Routing, scales: &Tensor) -> Result<Routing> {
        let routes = into_experts.routes.as_ref().expect("a routing has routes");
        let [by_choice, sorted] = [(); 2].map(|()| self.engine().output_like(&weights.value));
        let (by_choice, sorted) = (by_choice?, sorted?);
        self.backend().gather_rows(&scales.reshape((scales.elem_count(), 1))?, &routes.choices, &by_choice)?;
        self.backend().scatter_rows(&by_choice, &routes.rows, &sorted)?;
        Ok(Routing { weights: self.multiply(weights, Var::constant(sorted.into_tensor()))?, into_experts })
    }

    /// For each token, the sum over its experts of `down(weight · activation(gate) ∘ up)`, where
    /// `[gate, up] = gate_up(x)`. `down` has the residual, if there is one.
    pub fn experts(
        &self,
        x: &Var,
        routing: Routing,
        [gate_up, down]: [Linear; 2],
        activation: Activation,
    ) -> Result<Var> {
        let engine = self.engine();
        let Routing { into_experts, weights } = routing;
        let out_of_experts = into_experts.reversed();
        let (first, input) = Matmuls::new(engine, x, &[gate_up], into_experts)?;
        let glu = |parts: &[Part], product: &Product| {
            self.backend().linear_glu(parts[0], product, activation, &weights.value)
        };
        let [gate_and_up, hidden] = first.forward(self, &input, &[gate_up], glu)?;
        let dx = x.gradient.clone();
        let reaches_first =
            self.is_recording() && (dx.is_some() || weights.has_gradient() || gate_up.low_rank.is_some());
        let saved = reaches_first.then_some((first, gate_and_up));

        let (second, hidden) = Matmuls::new(engine, &Var::constant(hidden), &[down], out_of_experts)?;
        let summed = |parts: &[Part], product: &Product| self.backend().linear(parts, product, DType::F32);
        let mut outputs = [x.with_value(second.forward(self, &hidden, &[down], summed)?.remove(0))];

        let d_residual = down.residual.and_then(|residual| residual.gradient.clone());
        let needed = reaches_first || down.low_rank.is_some() || d_residual.is_some();
        self.record_all(
            &mut outputs,
            |_| needed,
            move |engine, mut dys| {
                let (first, gate_and_up) = saved.unzip();
                let kernel = gate_and_up.map(|gate_and_up| {
                    move |parts: &[Part], product: &Product| {
                        let d_weights = Gradient::sum_or_scratch(&weights, engine)?;
                        engine.backend.linear_glu_backward(
                            parts[0],
                            product,
                            activation,
                            [&gate_and_up, &weights.value],
                            &d_weights,
                        )
                    }
                });
                if let Some((d_gate_and_up, first)) = second.backward(engine, &dys, kernel)?.zip(first) {
                    first.add_input_gradient(engine, &[Some(Var::constant(d_gate_and_up))], dx)?;
                }
                d_residual.zip(dys.remove(0)).map_or(Ok(()), |(gradient, dy)| gradient.add(engine, dy.value))
            },
        );
        let [y] = outputs;
        Ok(y)
    }

    /// `weight · activation(gate) ∘ up`, where each row of `gate_up` is the gate followed by `up`.
    pub fn weighted_glu(&self, activation: Activation, gate_up: Var, weights: Var) -> Result<Var> {
        let y = self.engine().output_as(&gate_up.value, (gate_up.rows(), gate_up.width() / 2))?;
        self.backend().weighted_glu(activation, &gate_up.value, &weights.value, &y)?;
        let needed = gate_up.gradient.is_some() || weights.gradient.is_some();
        Ok(self.record(y.into_tensor(), &gate_up.clone(), needed, move |engine, dy| {
            let [d_gate_up, d_weights] = [&gate_up, &weights].map(|input| Gradient::sum_or_scratch(input, engine));
            engine.backend.weighted_glu_backward(
                activation,
                [&gate_up.value, &weights.value, &dy],
                &d_gate_up?,
                &d_weights?,
            )
        }))
    }
}
