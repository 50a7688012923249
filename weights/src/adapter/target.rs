//! A weight that takes an adapter, its two factors, and how PEFT names and orders them.

use crate::names::{DOWN, GATE_UP};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The module's name, or for a stack of experts the parameter's.
    pub name: String,
    pub experts: Option<usize>,
    pub outputs: usize,
    /// `[inputs]`, or a convolution's channels and kernel.
    pub input_shape: Vec<usize>,
}

/// `A` as [matrices * rank, inputs] and `Bᵀ` as [matrices * rank, outputs]; each expert's rows are consecutive.
#[derive(Clone, Debug, PartialEq)]
pub struct Factors {
    pub a: Vec<f32>,
    pub b: Vec<f32>,
}

impl Target {
    pub fn matrices(&self) -> usize {
        self.experts.unwrap_or(1)
    }

    pub fn inputs(&self) -> usize {
        self.input_shape.iter().product()
    }

    /// The shapes of PEFT's `lora_A` and `lora_B`.
    pub(crate) fn peft_shapes(&self, rank: usize) -> [Vec<usize>; 2] {
        let rows = self.matrices() * rank;
        let kernel = vec![1; self.input_shape.len() - 1];
        [[&[rows], &self.input_shape[..]].concat(), [vec![self.outputs, rows], kernel].concat()]
    }

    /// For each value of [`Factors::b`], its index in PEFT's `B`, whose columns interleave the experts.
    fn peft_b_indices(&self, rank: usize) -> impl Iterator<Item = usize> {
        let experts = self.matrices();
        (0..experts * rank).flat_map(move |row| {
            let column = row % rank * experts + row / rank;
            (0..self.outputs).map(move |output| output * experts * rank + column)
        })
    }

    pub(super) fn b_from_peft(&self, rank: usize, peft_b: &[f32]) -> Vec<f32> {
        self.peft_b_indices(rank).map(|at| peft_b[at]).collect()
    }

    pub(crate) fn b_for_peft(&self, rank: usize, b: &[f32]) -> Vec<f32> {
        let mut peft_b = vec![0.0; b.len()];
        self.peft_b_indices(rank).zip(b).for_each(|(at, &value)| peft_b[at] = value);
        peft_b
    }

    /// The module under which PEFT saves this target's factors.
    pub(crate) fn peft_module(&self, is_adapted: impl Fn(&str) -> bool) -> String {
        if self.experts.is_some() { peft_module_of_stack(&self.name, is_adapted) } else { self.name.clone() }
    }
}

/// PEFT wraps the experts' module once for each adapted parameter. If both are adapted, the factors of `down_proj` are
/// in the outer wrapper, `experts`, and those of `gate_up_proj` in the inner one, `experts.base_layer`.
pub(super) fn peft_module_of_stack(parameter: &str, is_adapted: impl Fn(&str) -> bool) -> String {
    match parameter.rsplit_once('.') {
        Some((module, GATE_UP)) if is_adapted(&format!("{module}.{DOWN}")) => format!("{module}.base_layer"),
        Some((module, _)) => module.to_owned(),
        None => parameter.to_owned(),
    }
}
