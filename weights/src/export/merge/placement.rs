//! Finds the weight that each part of an adapter belongs to.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, bail, ensure};

use super::base::{Base, Weight};
use crate::Place;
use crate::adapter::stored::{AdapterLayout, Lora, Update};
use crate::display::first_few;
use crate::names::{self, GATE_UP};

/// All that an adapter does to one weight.
#[derive(Clone, Default)]
pub(super) struct Changes {
    /// The key of a tensor in the adapter that takes the weight's place.
    pub(super) replacement: Option<String>,
    /// By the index of the matrix in the weight, which is 0 unless the weight is a stack.
    pub(super) patches: BTreeMap<usize, Vec<Patch>>,
}

/// A range of outputs of one matrix of an update, and the row of a weight's matrix from which they are added.
#[derive(Clone)]
pub(super) struct Patch {
    /// An index into the adapter's updates.
    pub(super) update: usize,
    pub(super) matrix: usize,
    pub(super) outputs: Range<usize>,
    pub(super) first_row: usize,
    pub(super) order: AxisOrder,
}

/// The order of a weight's axes, compared with its update's [outputs, inputs].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AxisOrder {
    Same,
    /// [inputs, outputs]: an embedding, or a layer with PEFT's `fan_in_fan_out`.
    InputsFirst,
    /// A convolution in MLX's order.
    ChannelsLast,
}

impl Changes {
    pub(super) fn is_empty(&self) -> bool {
        self.replacement.is_none() && self.patches.is_empty()
    }
}

struct Placer<'a> {
    base: &'a Base,
    adapter: &'a Lora,
    /// Indices into the base's weights, by canonical name.
    by_place: BTreeMap<Place, Vec<usize>>,
    changes: Vec<Changes>,
}

/// The changes to each of the base's weights. Fails unless every key of the adapter matches a weight.
pub(super) fn place(adapter: &Lora, base: &Base) -> Result<Vec<Changes>> {
    let mut by_place = BTreeMap::<_, Vec<_>>::new();
    for (index, weight) in base.weights.iter().enumerate().filter(|(_, weight)| weight.is_adaptable()) {
        by_place.entry(place_of(&weight.name)).or_default().push(index);
    }
    let mut placer = Placer { base, adapter, by_place, changes: vec![Changes::default(); base.weights.len()] };
    let mut unmatched: Vec<_> = adapter.contents.left_out.iter().map(|left_out| left_out.key.clone()).collect();
    for (index, update) in adapter.updates().iter().enumerate() {
        placer.check_untied(&update.target.name)?;
        if !placer.place_update(index, update)? {
            unmatched.push(update.keys[0].clone());
        }
    }
    for (name, key) in &adapter.contents.replacements {
        placer.check_untied(name)?;
        if !placer.place_replacement(name, key)? {
            unmatched.push(key.clone());
        }
    }
    ensure!(
        unmatched.is_empty(),
        "the model has no weight for {}; name the model that the adapter was trained on",
        first_few(&unmatched)
    );
    Ok(placer.changes)
}

impl<'a> Placer<'a> {
    fn find(&self, name: &str) -> Result<Option<(usize, &'a Weight)>> {
        let found = self.by_place.get(&place_of(name)).map_or(&[][..], Vec::as_slice);
        let mut found = found.iter().map(|&index| (index, &self.base.weights[index]));
        let is_exact =
            |candidate: &Weight| candidate.name == name || candidate.name.strip_suffix(".weight") == Some(name);
        if let Some(exact) = found.clone().find(|(_, weight)| is_exact(weight)) {
            return Ok(Some(exact));
        }
        match (found.next(), found.next()) {
            (Some((_, first)), Some((_, second))) => bail!("{name} may be {} or {}", first.name, second.name),
            (only, _) => Ok(only),
        }
    }

    /// PEFT changes one use of a tied weight and not the other, which one tensor cannot hold. MLX changes both.
    fn check_untied(&self, name: &str) -> Result<()> {
        let is_tied_name = ["lm_head", "embed_tokens", "wte"].contains(&names::canonical(name).as_str());
        let changes_both_uses = self.adapter.layout == AdapterLayout::Mlx;
        ensure!(
            !(is_tied_name && self.base.is_tied() && !changes_both_uses),
            "it changes {name} alone, and the model's embeddings and head are one tensor; merge into a copy of the \
             model with a separate lm_head.weight and tie_word_embeddings = false"
        );
        Ok(())
    }

    /// This and the other `place_` methods return whether the model has a weight for the key.
    fn place_replacement(&mut self, name: &str, key: &str) -> Result<bool> {
        let Some((index, weight)) = self.find(name)? else { return Ok(false) };
        let shape = self.adapter.file.shape(key);
        ensure!(shape == weight.shape, "{key} is {shape:?}, but {} is {:?}", weight.name, weight.shape);
        ensure!(!weight.is_transposed, "{key} is a whole stack of experts, which vlft does not merge");
        self.changes[index].replacement = Some(key.to_owned());
        Ok(true)
    }

    fn place_update(&mut self, index: usize, update: &Update) -> Result<bool> {
        let Some((at, weight)) = self.find(&update.target.name)? else { return self.place_in_pieces(index, update) };
        let order = self.order(update, weight).ok_or_else(|| misfit(update, weight))?;
        for matrix in 0..update.target.matrices() {
            let patch = Patch { update: index, matrix, outputs: 0..update.target.outputs, first_row: 0, order };
            self.add(at, matrix, patch);
        }
        Ok(true)
    }

    /// For an update of experts that the model divides differently: one by one or stacked, gate and up fused or apart.
    fn place_in_pieces(&mut self, index: usize, update: &Update) -> Result<bool> {
        let target = &update.target;
        let place = place_of(&target.name);
        let width = target.outputs;
        if place.expert.is_none() && target.experts.is_none() {
            return Ok(false);
        }
        let halves = match place.half {
            None if place.name.ends_with(GATE_UP) => vec![(Some(0), 0..width / 2), (Some(1), width / 2..width)],
            half => vec![(half, 0..width)],
        };
        for matrix in 0..target.matrices() {
            let expert = place.expert.unwrap_or(matrix);
            for (half, outputs) in halves.clone() {
                let Some((stored, at)) = self.weight_with_part(&place.name, expert, half) else { return Ok(false) };
                let weight = &self.base.weights[at];
                let fused_half = half.filter(|_| stored.half.is_none());
                let [matrices, rows, cols] = weight.stack();
                let is_count_right = match (stored.expert, target.experts) {
                    (None, Some(count)) => count == matrices,
                    (None, None) => expert < matrices,
                    (Some(_), Some(count)) => self.weight_with_part(&place.name, count, half).is_none(),
                    (Some(_), None) => true,
                };
                if !is_count_right || [rows, cols] != [fused_half.map_or(1, |_| 2) * outputs.len(), target.inputs()] {
                    return Err(misfit(update, weight));
                }
                let first_row = fused_half.unwrap_or(0) * outputs.len();
                let patch = Patch { update: index, matrix, outputs, first_row, order: AxisOrder::Same };
                self.add(at, if stored.expert.is_none() { expert } else { 0 }, patch);
            }
        }
        Ok(true)
    }

    /// The weight that contains this expert and half of a stack, if exactly one does.
    fn weight_with_part(&self, stack: &str, expert: usize, half: Option<usize>) -> Option<(Place, usize)> {
        let places = [(Some(expert), half), (None, half), (Some(expert), None), (None, None)];
        places.into_iter().find_map(|(expert, half)| {
            let place = Place { name: stack.to_owned(), expert, half, third: None };
            let &[at] = &self.by_place.get(&place)?[..] else { return None };
            Some((place, at))
        })
    }

    /// None if the shapes fit in no order.
    fn order(&self, update: &Update, weight: &Weight) -> Option<AxisOrder> {
        let target = &update.target;
        let kernel = weight.shape.get(1..)?;
        let mut channels_last = target.input_shape.clone();
        channels_last.rotate_left(1);
        let is_whole = weight.stack() == [target.matrices(), target.outputs, target.inputs()];
        let fits = |order: &AxisOrder| match order {
            AxisOrder::Same => is_whole && (kernel == target.input_shape || kernel.len() == 1 || weight.is_stack()),
            AxisOrder::InputsFirst => target.experts.is_none() && weight.shape == [target.inputs(), target.outputs],
            AxisOrder::ChannelsLast => is_whole && kernel == channels_last,
        };
        let orders: &[_] = if update.is_embedding {
            &[AxisOrder::InputsFirst]
        } else if self.adapter.config["fan_in_fan_out"] == true {
            &[AxisOrder::InputsFirst, AxisOrder::Same]
        } else {
            &[AxisOrder::Same, AxisOrder::ChannelsLast]
        };
        orders.iter().copied().find(fits)
    }

    fn add(&mut self, weight: usize, matrix: usize, patch: Patch) {
        self.changes[weight].patches.entry(matrix).or_default().push(patch);
    }
}

fn place_of(name: &str) -> Place {
    Place::of(&names::canonical(name))
}

fn misfit(Update { target, keys, .. }: &Update, weight: &Weight) -> anyhow::Error {
    let shape = [target.experts.as_slice(), &[target.outputs], &target.input_shape].concat();
    anyhow::anyhow!(
        "{} is for a weight of {shape:?}, but {} is {:?}; name the model that the adapter was trained on",
        keys[0],
        weight.name,
        weight.shape
    )
}
