//! Matmuls that share a launch with each other, or with the element-wise step that follows.
//!
//! Where no fast kernel can take them, each function runs the separate kernels that it stands for.

use super::epilogue::Epilogue;
use super::matmul::Kernel;
use super::weights::RUN;
use super::{Gpu, Grouping, Part, Result, View, ViewMut};
use crate::{Activation, Dtype};

impl Gpu {
    /// [`Gpu::linear`] for each part and its output.
    pub fn linears(&self, parts: &[Part], grouping: Grouping, dtype: Dtype, outs: Vec<ViewMut>) -> Result<()> {
        assert_eq!(parts.len(), outs.len());
        let views = Vec::from_iter(outs.iter().map(ViewMut::view));
        match self.shared_kernel(parts, grouping, dtype, &views) {
            Some(kernel) => self.multiply_fast(&kernel, parts, grouping, outs, Epilogue::None),
            None => parts.iter().zip(outs).try_for_each(|(&part, out)| self.linear(part, grouping, dtype, out)),
        }
    }

    /// Adds all `parts` to `out`. Their only addends are updates.
    pub fn sum_of_linears(&self, parts: &[Part], grouping: Grouping, dtype: Dtype, mut out: ViewMut) -> Result<()> {
        assert!(parts.iter().all(|part| part.addends.residual.is_none() && part.addends.bias.is_none()));
        match self.shared_kernel(parts, grouping, dtype, &vec![out.view(); parts.len()]) {
            Some(kernel @ Kernel::TensorCores(_)) => {
                self.multiply_fast(&kernel, parts, grouping, vec![out], Epilogue::None)
            }
            _ => parts.iter().try_for_each(|&part| self.linear(part, grouping, dtype, out.next_term())),
        }
    }

    /// Writes `activation(part)`.
    pub fn linear_activated(&self, part: Part, dtype: Dtype, activation: Activation, out: ViewMut) -> Result<()> {
        let grouping = Grouping::default();
        let [rows, _, width] = part.shape(grouping);
        assert_eq!(out.len, rows * width);
        if let Some(kernel) = self.kernel_with_epilogue(part, grouping, dtype, width, &[out.view()]) {
            return self.multiply_fast(&kernel, &[part], grouping, vec![out.blank()], Epilogue::Activate(activation));
        }
        let mut product = self.allocate_in(out.view().stored_as(), out.len)?;
        self.linear(part, grouping, dtype, product.blank())?;
        self.activate(activation, product.view(), out)
    }

    /// Writes `part` to `gate_up`, and its [`Gpu::weighted_glu`] to `hidden`.
    pub fn linear_glu(
        &self,
        part: Part,
        grouping: Grouping,
        dtype: Dtype,
        activation: Activation,
        weights: View,
        [gate_up, hidden]: [ViewMut; 2],
    ) -> Result<()> {
        let [rows, _, width] = part.shape(grouping);
        assert!(weights.len == rows && gate_up.len == rows * width && 2 * hidden.len == gate_up.len);
        let mut gate_up = gate_up.blank();
        if let Some(kernel) =
            self.kernel_with_epilogue(part, grouping, dtype, width / 2, &[gate_up.view(), hidden.view()])
        {
            let epilogue = Epilogue::Glu { activation, weights, hidden: hidden.blank() };
            return self.multiply_fast(&kernel, &[part], grouping, vec![gate_up], epilogue);
        }
        self.linear(part, grouping, dtype, gate_up.next_term())?;
        self.weighted_glu(activation, gate_up.view(), weights, hidden)
    }

    /// [`Gpu::weighted_glu_backward`], where `part` is the output's gradient. It overwrites `d_gate_up`.
    pub fn linear_glu_backward(
        &self,
        part: Part,
        grouping: Grouping,
        dtype: Dtype,
        activation: Activation,
        [gate_up, weights]: [View; 2],
        [d_gate_up, d_weights]: [ViewMut; 2],
    ) -> Result<()> {
        let [rows, _, width] = part.shape(grouping);
        assert!([weights.len, d_weights.len] == [rows; 2] && [gate_up.len, d_gate_up.len] == [2 * rows * width; 2]);
        let d_gate_up = d_gate_up.blank();
        if let Some(kernel) = self.kernel_with_epilogue(part, grouping, dtype, width, &[d_gate_up.view(), gate_up]) {
            let mut terms = self.allocate(rows * width.div_ceil(self.tiling(kernel.name())?.cols))?;
            let epilogue = Epilogue::GluBackward { activation, weights, gate_up, d_weight_terms: terms.blank() };
            self.multiply_fast(&kernel, &[part], grouping, vec![d_gate_up], epilogue)?;
            return self.combine_choices(terms.view(), None, None, 1, d_weights);
        }
        let mut dy = self.allocate_in(gate_up.stored_as(), rows * width)?;
        self.linear(part, grouping, dtype, dy.blank())?;
        self.weighted_glu_backward(activation, gate_up, weights, dy.view(), d_gate_up, d_weights)
    }

    /// The kernel for several parts. `outs` has the output that each is added to.
    fn shared_kernel(&self, parts: &[Part], grouping: Grouping, dtype: Dtype, outs: &[View]) -> Option<Kernel> {
        if parts.len() == 1 || grouping.scatter {
            return None;
        }
        let shapes = parts.iter().map(|part| part.shape(grouping));
        assert!(shapes.zip(outs).all(|([rows, _, width], out)| out.len == rows * width));
        self.fast_kernel(parts, grouping, dtype, outs)
    }

    /// An epilogue takes aligned bf16 `operands`, whose rows or halves of rows have `span` values.
    fn kernel_with_epilogue(
        &self,
        part: Part,
        grouping: Grouping,
        dtype: Dtype,
        span: usize,
        operands: &[View],
    ) -> Option<Kernel> {
        let is_aligned = operands.iter().all(|operand| operand.in_bf16 && operand.address.is_multiple_of(16));
        let suits = is_aligned && span.is_multiple_of(RUN) && !grouping.scatter && part.addends.residual.is_none();
        self.fast_kernel(&[part], grouping, dtype, operands)
            .filter(|kernel| suits && matches!(kernel, Kernel::TensorCores(_)))
    }
}
