//! Layers declare their tensors here as they are built, so a model knows its whole shape before a weight is read.

use std::cell::RefCell;
use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
use vlft_ops::{Engine, LowRank, Tensor, Weight};
use vlft_weights::{Checkpoint, LogicalWeight, Quantization, Role, Target, TensorSpec};

/// A value that is shared by a layer and the registry, and set once.
pub(crate) struct Slot<T>(Arc<OnceLock<T>>);

impl<T> Clone for Slot<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Slot<T> {
    pub(crate) fn get(&self) -> Option<&T> {
        self.0.get()
    }

    pub(crate) fn loaded(&self) -> Result<&T> {
        self.get().context("the model's weights have not been loaded")
    }

    pub(crate) fn fill(&self, value: T) -> Result<()> {
        self.0.set(value).ok().context("a model is loaded, and takes an adapter, only once")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Component {
    Language,
    Vision,
}

/// Where a tensor goes once it is read.
pub(crate) enum Destination {
    Matrix(Slot<Weight>),
    /// The matrix of this spec's name if the checkpoint has one, and else the given one.
    Tied(Slot<Weight>, TensorSpec),
    Vector(Slot<Tensor>),
    /// A vector to which one is added. MLX's copies have that done already.
    GainLessOne(Slot<Tensor>),
    /// Rows that are looked up on the host.
    Embedding(Slot<LogicalWeight>),
}

pub(crate) struct Declared {
    pub(crate) spec: TensorSpec,
    pub(crate) component: Component,
    pub(crate) destination: Destination,
}

pub(crate) struct Adaptable {
    pub(crate) target: Target,
    pub(crate) component: Component,
    pub(crate) update: Slot<LowRank>,
}

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) tensors: Vec<Declared>,
    pub(crate) adaptable: Vec<Adaptable>,
    /// Of each stack of experts.
    pub(crate) matrices_a_token: usize,
}

impl Declared {
    pub(crate) fn load(&self, checkpoint: &Checkpoint, quantization: Quantization, engine: &Engine) -> Result<()> {
        let read = |spec| checkpoint.read(spec, quantization).map(Arc::new);
        match &self.destination {
            Destination::Tied(slot, other) if !checkpoint.contains(&self.spec) => {
                slot.fill(engine.place(read(other)?)?)
            }
            Destination::Matrix(slot) | Destination::Tied(slot, _) => slot.fill(engine.place(read(&self.spec)?)?),
            Destination::GainLessOne(slot) if !checkpoint.has_whole_gains() => {
                let gains = read(&self.spec)?.values().into_iter().map(|value| value + 1.0).collect();
                slot.fill(engine.tensor(gains, self.spec.elements())?)
            }
            Destination::Vector(slot) | Destination::GainLessOne(slot) => {
                slot.fill(engine.tensor(read(&self.spec)?.values(), self.spec.elements())?)
            }
            Destination::Embedding(slot) => {
                slot.fill(checkpoint.parts(&self.spec).first().context("it is absent")?.clone())
            }
        }
    }
}

/// A module's place in the model: its dotted name, as transformers has it in memory.
#[derive(Clone)]
pub(crate) struct Scope<'a> {
    registry: &'a RefCell<Registry>,
    component: Component,
    pub(crate) name: String,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(registry: &'a RefCell<Registry>, component: Component, name: &str) -> Self {
        Self { registry, component, name: name.to_owned() }
    }

    pub(crate) fn at(&self, child: impl Display) -> Self {
        Self { name: format!("{}.{child}", self.name), ..self.clone() }
    }

    /// A module of the same component that does not stand under this one.
    pub(crate) fn elsewhere(&self, name: &str) -> Self {
        Self::new(self.registry, self.component, name)
    }

    pub(crate) fn is_language(&self) -> bool {
        self.component == Component::Language
    }

    /// Declares the tensor that has this scope's name.
    pub(crate) fn declare<T>(&self, shape: &[usize], role: Role, to: impl FnOnce(Slot<T>) -> Destination) -> Slot<T> {
        let spec = TensorSpec { name: self.name.clone(), shape: shape.to_vec(), role };
        let slot = Slot::default();
        let declared = Declared { spec, component: self.component, destination: to(slot.clone()) };
        self.registry.borrow_mut().tensors.push(declared);
        slot
    }

    pub(crate) fn vector(&self, len: usize) -> Slot<Tensor> {
        self.declare(&[len], Role::Plain, Destination::Vector)
    }

    pub(crate) fn routes_to(&self, experts: usize) {
        self.registry.borrow_mut().matrices_a_token = experts;
    }

    pub(crate) fn adaptable(&self, target: Target) -> Slot<LowRank> {
        let update = Slot::default();
        let adaptable = Adaptable { target, component: self.component, update: update.clone() };
        self.registry.borrow_mut().adaptable.push(adaptable);
        update
    }
}
