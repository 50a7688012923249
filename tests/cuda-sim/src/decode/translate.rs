//! Walks a kernel's statements: scopes, names, the places of variables, and calls, which it inlines.

use std::collections::HashMap;

use super::allocate;
use super::builder::{Builder, Draft, Origin, Virtual};
use super::decoder::Decoder;
use crate::error::{ensure, error};
use crate::machine::{Action, Kernel, SharedLayout, Special};
use crate::ptx::{Function, Source, Space, Statement, Type, Variable};
use crate::{Result, gb10};

/// Calls nested deeper than this count as recursion, which cannot be inlined.
const MAX_CALL_DEPTH: usize = 16;

#[derive(Clone, Copy)]
pub(super) enum Symbol {
    Register(Virtual),
    /// The variable's state space, and the source of its address in that space.
    Variable(Space, Origin),
    Label(usize),
}

pub(super) type Scope = HashMap<String, Symbol>;

pub(super) struct Translation<'a> {
    pub(super) source: &'a Source,
    pub(super) builder: Builder,
    /// The label that `ret` goes to in each function being inlined.
    pub(super) returns: Vec<usize>,
    /// The carry flag of `add.cc`.
    pub(super) carry: Virtual,
    pub(super) has_global_atomics: bool,
    pub(super) broken: bool,
    /// The open scopes, of which the first is the module's.
    scopes: Vec<Scope>,
    addresses: &'a HashMap<String, u64>,
    shared: SharedLayout,
    dynamic_shared_alignment: usize,
    frame_bytes: usize,
}

/// Decodes the kernel `name`. `addresses` has those of the module's variables in device memory.
pub(crate) fn kernel(source: &Source, addresses: &HashMap<String, u64>, name: &str, broken: bool) -> Result<Kernel> {
    let function = source.function(name).filter(|function| function.is_kernel);
    let function = function.ok_or_else(|| error!(NotFound, "it is not in the module"))?;
    let mut builder = Builder::default();
    let mut translation = Translation {
        source,
        carry: builder.register(Type::Pred, Origin::Declared),
        builder,
        returns: Vec::new(),
        has_global_atomics: false,
        broken,
        scopes: vec![Scope::new()],
        addresses,
        shared: SharedLayout::default(),
        dynamic_shared_alignment: 16,
        frame_bytes: 0,
    };

    let mut scope = Scope::new();
    let mut parameters = Vec::new();
    let mut end = 0usize;
    for parameter in &function.parameters {
        let start = end.next_multiple_of(parameter.alignment);
        end = start + parameter.bytes;
        parameters.push(start..end);
        scope.insert(parameter.name.clone(), Symbol::Variable(Space::Param, Origin::Constant(start as u64)));
    }
    ensure!(end <= gb10::MAX_PARAMETER_BYTES, Invalid, "its parameters take {end} bytes");
    translation.scope(scope, &function.body()?)?;

    let Translation { mut builder, shared, .. } = translation;
    builder.drafts.push(Draft { action: Action::Exit, outputs: Vec::new(), inputs: Vec::new(), guard: None, line: 0 });
    let fixed = shared.bytes();
    ensure!(fixed <= gb10::DEFAULT_SHARED_BYTES, Invalid, "its {fixed} bytes of static shared memory exceed 48 KB");
    let dynamic_shared_start = shared.next_start(translation.dynamic_shared_alignment);
    Ok(Kernel {
        name: name.to_owned(),
        program: allocate::program(builder, dynamic_shared_start as u64)?,
        parameters,
        max_threads: function.max_threads.unwrap_or(u32::MAX).min(gb10::MAX_THREADS),
        required_block: function.required_block,
        shared,
        dynamic_shared_start,
        max_dynamic_shared: gb10::DEFAULT_SHARED_BYTES - fixed,
        frame_bytes: translation.frame_bytes,
        has_global_atomics: translation.has_global_atomics,
    })
}

impl Translation<'_> {
    /// Puts a function's body here. `scope` binds its parameters to the caller's variables.
    pub(super) fn inline(&mut self, function: &Function, scope: Scope) -> Result {
        ensure!(self.returns.len() < MAX_CALL_DEPTH, Unsupported, "{} is recursive", function.name);
        let end = self.builder.new_label();
        let callers = self.scopes.split_off(1);
        self.returns.push(end);
        self.scope(scope, &function.body()?)?;
        self.returns.pop();
        self.scopes.extend(callers);
        self.builder.place_label(end);
        Ok(())
    }

    pub(super) fn lookup(&mut self, name: &str) -> Result<Symbol> {
        if let Some(&symbol) = self.scopes.iter().rev().find_map(|scope| scope.get(name)) {
            return Ok(symbol);
        }
        if let Some(special) = special(name) {
            return Ok(Symbol::Register(self.builder.read_only(Type::U32, Origin::Special(special))));
        }
        // A module's shared variable takes room only in the kernels that use it.
        let variable = self.source.variable(name).ok_or_else(|| error!(Unsupported, "unknown name {name}"))?;
        let symbol = self.place(variable);
        self.scopes[0].insert(name.to_owned(), symbol);
        Ok(symbol)
    }

    fn scope(&mut self, mut scope: Scope, statements: &[Statement]) -> Result {
        for statement in statements {
            match statement {
                Statement::Label(name) => _ = scope.insert((*name).to_owned(), Symbol::Label(self.builder.new_label())),
                Statement::Variable(variable) => _ = scope.insert(variable.name.clone(), self.place(variable)),
                Statement::Registers(ty, names) => scope.extend(
                    names
                        .iter()
                        .map(|name| (name.clone(), Symbol::Register(self.builder.register(*ty, Origin::Declared)))),
                ),
                Statement::Scope(_) | Statement::Instruction(_) => {}
            }
        }
        self.scopes.push(scope);
        for statement in statements {
            match statement {
                Statement::Label(name) => {
                    let label = self.label(name)?;
                    self.builder.place_label(label);
                }
                Statement::Scope(inner) => self.scope(Scope::new(), inner)?,
                Statement::Instruction(instruction) => Decoder::decode(self, instruction)
                    .map_err(|error| error.at(format!("PTX line {}: {}", instruction.line, instruction.opcode)))?,
                Statement::Variable(_) | Statement::Registers(..) => {}
            }
        }
        self.scopes.pop();
        Ok(())
    }

    pub(super) fn label(&mut self, name: &str) -> Result<usize> {
        if let Symbol::Label(label) = self.lookup(name)? {
            Ok(label)
        } else {
            Err(error!(Invalid, "{name} is no label"))
        }
    }

    fn place(&mut self, variable: &Variable) -> Symbol {
        let at = |space, address| Symbol::Variable(space, Origin::Constant(address));
        match variable.space {
            Space::Shared if variable.bytes == 0 => {
                self.dynamic_shared_alignment = self.dynamic_shared_alignment.max(variable.alignment);
                Symbol::Variable(Space::Shared, Origin::DynamicShared)
            }
            Space::Shared => at(Space::Shared, self.shared.place(variable.bytes, variable.alignment)),
            // A call's parameters are the thread's own, like its local variables.
            Space::Local | Space::Param => {
                let start = self.frame_bytes.next_multiple_of(variable.alignment);
                self.frame_bytes = start + variable.bytes;
                at(Space::Local, start as u64)
            }
            space => at(space, self.addresses[&variable.name]),
        }
    }
}

fn special(name: &str) -> Option<Special> {
    if let Some((vector, axis)) = name.split_once('.') {
        let axis = ["x", "y", "z"].iter().position(|&name| name == axis)?;
        return match vector {
            "%tid" => Some(Special::Thread(axis)),
            "%ntid" => Some(Special::BlockSize(axis)),
            "%ctaid" => Some(Special::Block(axis)),
            "%nctaid" => Some(Special::GridSize(axis)),
            _ => None,
        };
    }
    Some(match name {
        "%laneid" => Special::Lane,
        "%lanemask_lt" => Special::LaneMask([true, false, false]),
        "%lanemask_le" => Special::LaneMask([true, true, false]),
        "%lanemask_eq" => Special::LaneMask([false, true, false]),
        "%lanemask_ge" => Special::LaneMask([false, true, true]),
        "%lanemask_gt" => Special::LaneMask([false, false, true]),
        "%dynamic_smem_size" => Special::DynamicSharedBytes,
        _ => return None,
    })
}
