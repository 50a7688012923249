//! Collects instructions that use any number of virtual registers.

use std::collections::HashMap;

use crate::machine::{Action, Guard, Special};
use crate::ptx::Type;

/// A register before it has a row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Virtual(pub(super) usize);

/// Where a register's value comes from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Declared,
    /// Carries a value between the steps of one PTX instruction.
    Scratch,
    Constant(u64),
    Special(Special),
    /// The address of dynamic shared memory, which is known only when every static variable has its place.
    DynamicShared,
}

pub(super) struct Draft {
    /// In a draft, a branch's target is still the number of a label.
    pub(super) action: Action,
    pub(super) outputs: Vec<Virtual>,
    pub(super) inputs: Vec<Virtual>,
    pub(super) guard: Option<Guard<Virtual>>,
    pub(super) line: u32,
}

#[derive(Default)]
pub(super) struct Builder {
    pub(super) drafts: Vec<Draft>,
    pub(super) registers: Vec<(Type, Origin)>,
    /// The index of the draft after each label.
    pub(super) labels: Vec<usize>,
    read_only: HashMap<(bool, Origin), Virtual>,
}

impl Builder {
    pub(super) fn register(&mut self, ty: Type, origin: Origin) -> Virtual {
        self.registers.push((ty, origin));
        Virtual(self.registers.len() - 1)
    }

    /// The one register that holds this constant or special value.
    pub(super) fn read_only(&mut self, ty: Type, origin: Origin) -> Virtual {
        let key = (ty.is_wide(), origin);
        self.read_only.get(&key).copied().unwrap_or_else(|| {
            let register = self.register(if ty.is_wide() { Type::U64 } else { Type::U32 }, origin);
            self.read_only.insert(key, register);
            register
        })
    }

    pub(super) fn type_of(&self, register: Virtual) -> Type {
        self.registers[register.0].0
    }

    pub(super) fn new_label(&mut self) -> usize {
        self.labels.push(0);
        self.labels.len() - 1
    }

    pub(super) fn place_label(&mut self, label: usize) {
        self.labels[label] = self.drafts.len();
    }
}
