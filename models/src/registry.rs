//! Layers declare their tensors here as they are built, so a model knows its whole shape before a weight is read.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use vlft_ops::{Engine, LowRank, Tensor, Weight, WeightStream};
use vlft_weights::{Checkpoint, Frozen, LogicalWeight, Quantization, Role, Target, TensorSpec};

/// A weight that a layer declares when it is built, and that loading fills in once.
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

/// A weight's LoRA update, which can be switched off to run the base model.
#[derive(Clone, Default)]
pub(crate) struct UpdateSlot {
    pub(crate) update: Slot<LowRank>,
    pub(crate) is_disabled: Arc<AtomicBool>,
}

impl UpdateSlot {
    pub(crate) fn get(&self) -> Option<&LowRank> {
        self.update.get().filter(|_| !self.is_disabled.load(Ordering::Relaxed))
    }
}

/// The part of the model that a tensor belongs to, which decides the pipeline stage that holds it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// The vision tower and its connector.
    Vision,
    /// Token embeddings. They stay in the file, where any stage can look rows up.
    Embedding,
    Layer(usize),
    /// The final norm, the LM head, and token embeddings that are tied to it.
    Head,
}

/// Where a tensor goes once it is read.
#[derive(Clone)]
pub(crate) enum Destination {
    Matrix(Slot<Weight>),
    /// A convolution, [outputs, channels, rows, columns], for patches that have their channels last.
    ChannelsLast(Slot<Weight>),
    /// A matrix that the checkpoint may omit, in which case the given tensor is loaded for it.
    Tied(Slot<Weight>, TensorSpec),
    /// Plain `f32` values, whatever format they are stored in.
    Vector(Slot<Tensor>),
    /// A norm's weight, to which one is added on loading. MLX checkpoints store it with the one added.
    OnePlusVector(Slot<Tensor>),
    /// Values that are multiplied by this factor on loading.
    ScaledVector(Slot<Tensor>, f32),
    /// One value, which kernels take as an argument.
    Scalar(Slot<f32>),
    /// Rows that are looked up on the host.
    Embedding(Slot<LogicalWeight>),
}

impl Destination {
    /// Takes what has been loaded into the same tensor of another model, if anything has.
    pub(crate) fn share(&self, loaded: &Self) -> Result<()> {
        fn share<T: Clone>(slot: &Slot<T>, loaded: &Slot<T>) -> Result<()> {
            loaded.get().cloned().map_or(Ok(()), |value| slot.fill(value))
        }
        match (self, loaded) {
            (Self::Matrix(slot), Self::Matrix(loaded))
            | (Self::ChannelsLast(slot), Self::ChannelsLast(loaded))
            | (Self::Tied(slot, _), Self::Tied(loaded, _)) => share(slot, loaded),
            (Self::Vector(slot), Self::Vector(loaded))
            | (Self::OnePlusVector(slot), Self::OnePlusVector(loaded))
            | (Self::ScaledVector(slot, _), Self::ScaledVector(loaded, _)) => share(slot, loaded),
            (Self::Scalar(slot), Self::Scalar(loaded)) => share(slot, loaded),
            (Self::Embedding(slot), Self::Embedding(loaded)) => share(slot, loaded),
            _ => bail!("the loaded weights are another model's"),
        }
    }
}

pub(crate) struct Declared {
    pub(crate) spec: TensorSpec,
    pub(crate) place: Place,
    pub(crate) destination: Destination,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Projection,
    /// It weighs an expert.
    Router,
    /// It selects keys, and gets no gradient. Another trainer's adapter may still have factors for it.
    Indexer,
}

pub(crate) struct Adaptable {
    pub(crate) target: Target,
    pub(crate) place: Place,
    pub(crate) purpose: Purpose,
    pub(crate) slot: UpdateSlot,
}

#[derive(Default)]
pub(crate) struct Registry {
    pub(crate) tensors: Vec<Declared>,
    pub(crate) adaptable: Vec<Adaptable>,
    /// See [`vlft_weights::Schema`].
    pub(crate) unused_modules: Vec<String>,
    /// Vectors of ones by their length, which no checkpoint holds.
    ones: BTreeMap<usize, Slot<Tensor>>,
}

impl Registry {
    pub(crate) fn load_constants(&self, engine: &Engine) -> Result<()> {
        self.ones.iter().try_for_each(|(&len, slot)| slot.fill(engine.tensor(vec![1f32; len], len)?))
    }

    /// Everything that loading fills in, in a fixed order.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = Destination> {
        let constants = self.ones.values().cloned().map(Destination::Vector);
        self.tensors.iter().map(|declared| declared.destination.clone()).chain(constants)
    }
}

impl Declared {
    /// With a `stream`, experts are left on the disk.
    pub(crate) fn load(
        &self,
        checkpoint: &Checkpoint,
        quantization: Quantization,
        engine: &Engine,
        stream: Option<&WeightStream>,
    ) -> Result<()> {
        let read = |spec| checkpoint.read(spec, quantization);
        let place = |spec| {
            let frozen = read(spec)?;
            // A CPU multiplies straight from the mapped file.
            if !engine.is_gpu() {
                frozen.populate();
            }
            engine.place(Arc::new(frozen)).map(|weight| self.for_place(weight))
        };
        match &self.destination {
            Destination::Tied(slot, other) if !checkpoint.contains(&self.spec) => slot.fill(place(other)?),
            Destination::Matrix(slot) | Destination::Tied(slot, _) => {
                slot.fill(match stream.zip(self.expert_layer()) {
                    Some((stream, layer)) => {
                        let checkpoint = checkpoint.clone();
                        let spec = self.spec.clone();
                        let read = move || {
                            checkpoint.read(&spec, quantization).with_context(|| format!("reading {}", spec.name))
                        };
                        stream.add(engine, layer, self.spec.stack(), read)
                    }
                    None => place(&self.spec)?,
                })
            }
            Destination::ChannelsLast(slot) => {
                let values = read(&self.spec)?.values();
                let shape @ [_, _, inputs] = self.spec.stack();
                let channels = self.spec.shape[1];
                let stored_at = |input: usize| input % channels * (inputs / channels) + input / channels;
                let moved = values.chunks(inputs).flat_map(|row| (0..inputs).map(|input| row[stored_at(input)]));
                slot.fill(self.for_place(engine.place(Arc::new(Frozen::from_values(moved.collect(), shape)))?))
            }
            Destination::OnePlusVector(slot) if !checkpoint.has_one_added_to_norms() => {
                let values = read(&self.spec)?.values().into_iter().map(|value| value + 1.0).collect();
                slot.fill(engine.tensor(values, self.spec.elements())?)
            }
            Destination::Vector(slot) | Destination::OnePlusVector(slot) => {
                slot.fill(engine.tensor(read(&self.spec)?.values(), self.spec.elements())?)
            }
            Destination::ScaledVector(slot, factor) => {
                let values = read(&self.spec)?.values().into_iter().map(|value| value * factor).collect();
                slot.fill(engine.tensor(values, self.spec.elements())?)
            }
            Destination::Scalar(slot) => slot.fill(read(&self.spec)?.values()[0]),
            Destination::Embedding(slot) => {
                slot.fill(checkpoint.parts(&self.spec).first().context("the checkpoint lacks this tensor")?.clone())
            }
        }
    }

    /// The layer whose experts these are, if they are experts.
    pub(crate) fn expert_layer(&self) -> Option<usize> {
        match self.place {
            Place::Layer(layer) if self.spec.role == Role::Experts => Some(layer),
            _ => None,
        }
    }

    /// The tower's matmuls must be batch-invariant for [`crate::Model::packed_image_tokens`].
    fn for_place(&self, weight: Weight) -> Weight {
        if self.place == Place::Vision { weight.batch_invariant() } else { weight }
    }

    /// Loads a placeholder with this tensor's shape and no values. The meta engine never looks up an embedding.
    pub(crate) fn load_meta(&self, engine: &Engine) -> Result<()> {
        match &self.destination {
            Destination::Matrix(slot) | Destination::ChannelsLast(slot) | Destination::Tied(slot, _) => {
                slot.fill(self.for_place(Weight::meta(self.spec.stack())))
            }
            Destination::Vector(slot) | Destination::OnePlusVector(slot) | Destination::ScaledVector(slot, _) => {
                slot.fill(engine.zeros(self.spec.elements())?)
            }
            Destination::Scalar(slot) => slot.fill(0.0),
            Destination::Embedding(_) => Ok(()),
        }
    }
}

/// A module of the model. Its dotted name is the one that transformers has in memory, and that PEFT uses.
#[derive(Clone)]
pub(crate) struct Scope<'a> {
    registry: &'a RefCell<Registry>,
    pub(crate) place: Place,
    pub(crate) name: String,
}

impl<'a> Scope<'a> {
    pub(crate) fn new(registry: &'a RefCell<Registry>, place: Place, name: &str) -> Self {
        Self { registry, place, name: name.to_owned() }
    }

    pub(crate) fn at(&self, child: impl Display) -> Self {
        Self { name: format!("{}.{child}", self.name), ..self.clone() }
    }

    /// A module in the same place whose full `name` does not start with this one's.
    pub(crate) fn elsewhere(&self, name: &str) -> Self {
        Self::new(self.registry, self.place, name)
    }

    pub(crate) fn placed(&self, place: Place) -> Self {
        Self { place, ..self.clone() }
    }

    /// Declares the tensor that has this scope's name.
    pub(crate) fn declare<T>(&self, shape: &[usize], role: Role, to: impl FnOnce(Slot<T>) -> Destination) -> Slot<T> {
        let spec = TensorSpec { name: self.name.clone(), shape: shape.to_vec(), role };
        let slot = Slot::default();
        let declared = Declared { spec, place: self.place, destination: to(slot.clone()) };
        self.registry.borrow_mut().tensors.push(declared);
        slot
    }

    pub(crate) fn vector(&self, len: usize) -> Slot<Tensor> {
        self.declare(&[len], Role::Plain, Destination::Vector)
    }

    /// A buffer with one value. Its `shape` is `[]` or `[1]`.
    pub(crate) fn scalar(&self, shape: &[usize]) -> Slot<f32> {
        self.declare(shape, Role::Buffer, Destination::Scalar)
    }

    pub(crate) fn ones(&self, len: usize) -> Slot<Tensor> {
        self.registry.borrow_mut().ones.entry(len).or_default().clone()
    }

    /// Checkpoints and adapters may hold this module, though it has no effect.
    pub(crate) fn declare_unused(&self) {
        self.registry.borrow_mut().unused_modules.push(self.name.clone());
    }

    pub(crate) fn adaptable(&self, target: Target, purpose: Purpose) -> UpdateSlot {
        let slot = UpdateSlot::default();
        let adaptable = Adaptable { target, place: self.place, purpose, slot: slot.clone() };
        self.registry.borrow_mut().adaptable.push(adaptable);
        slot
    }
}
