//! What the decoding of every instruction needs: its modifiers, its operands, and a way to emit steps.

use super::builder::{Draft, Origin, Virtual};
use super::instructions;
use super::lanewise::{Lanewise, map, with_type};
use super::translate::{Symbol, Translation};
use crate::Result;
use crate::error::{ensure, error};
use crate::machine::{Action, Address, Guard, Operation};
use crate::numeric::{Narrow, Rounding};
use crate::ptx::{Instruction, Operand, Space, Type};

/// What a deliberately broken kernel multiplies its results by.
const SKEW: f32 = 1.25;

pub(super) struct Decoder<'a, 'module> {
    pub(super) kernel: &'a mut Translation<'module>,
    pub(super) operands: &'a [Operand<'a>],
    pub(super) guard: Option<Guard<Virtual>>,
    /// The modifiers that no decoding function has consumed yet.
    modifiers: Vec<&'a str>,
    line: u32,
    /// Steps to emit after the instruction, each as an operation, its output and its input.
    after: Vec<(Lanewise, Virtual, Virtual)>,
    /// The type of the outputs, if they are to be made wrong.
    skewed: Option<Type>,
}

impl<'a, 'module> Decoder<'a, 'module> {
    pub(super) fn decode(kernel: &'a mut Translation<'module>, instruction: &'a Instruction) -> Result {
        let &Instruction { line, ref guard, opcode, ref operands } = instruction;
        let mut modifiers: Vec<_> = opcode.split('.').collect();
        let name = modifiers.remove(0);
        let mut decoder = Self { kernel, operands, guard: None, modifiers, line, after: Vec::new(), skewed: None };
        decoder.guard = match guard {
            Some(Operand::Not(name)) => {
                Some(Guard { predicate: decoder.input(&Operand::Name(name), Type::Pred)?, negated: true })
            }
            Some(predicate) => Some(Guard { predicate: decoder.input(predicate, Type::Pred)?, negated: false }),
            None => None,
        };
        instructions::decode(&mut decoder, name)?;
        ensure!(decoder.modifiers.is_empty(), Unsupported, "unknown modifier .{}", decoder.modifiers.join("."));
        while let Some((step, output, input)) = decoder.after.pop() {
            decoder.emit(&[output], &[input], step.operation);
        }
        Ok(())
    }

    /// Takes the first modifier that `parse` knows.
    pub(super) fn take_parsed<T>(&mut self, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, parsed) =
            self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, parse(name)?)))?;
        self.modifiers.remove(index);
        Some(parsed)
    }

    pub(super) fn take_one_of(&mut self, names: &[&'static str]) -> Option<&'static str> {
        self.take_parsed(|modifier| names.iter().copied().find(|&name| name == modifier))
    }

    pub(super) fn take(&mut self, name: &'static str) -> bool {
        self.take_one_of(&[name]).is_some()
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.modifiers.contains(&name)
    }

    pub(super) fn require(&mut self, names: &[&'static str]) -> Result<&'static str> {
        self.take_one_of(names).ok_or_else(|| error!(Unsupported, "only with .{}", names.join(" or .")))
    }

    pub(super) fn take_type(&mut self) -> Result<Type> {
        self.take_parsed(Type::parse).ok_or_else(|| error!(Unsupported, "unknown type"))
    }

    pub(super) fn take_space(&mut self) -> Space {
        self.take_parsed(Space::parse).unwrap_or(Space::Generic)
    }

    /// Takes `.rn`, `.rz`, `.rm` or `.rp` with this suffix.
    pub(super) fn take_rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take_parsed(|name| match name.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }

    pub(super) fn exactly<const N: usize>(&self) -> Result<&'a [Operand<'a>; N]> {
        self.operands.as_array().ok_or_else(|| error!(Unsupported, "only with {N} operands"))
    }

    pub(super) fn input(&mut self, operand: &Operand, ty: Type) -> Result<Virtual> {
        match *operand {
            Operand::Literal(literal) => {
                let bits = literal.bits(ty).ok_or_else(|| error!(Unsupported, "{literal:?} as {ty:?}"))?;
                Ok(self.constant(ty, bits))
            }
            Operand::Not(name) if ty == Type::Pred => {
                let predicate = self.input(&Operand::Name(name), ty)?;
                Ok(self.step(map(|[p]: [bool; 1]| !p), &[predicate]))
            }
            Operand::Name(name) => match self.kernel.lookup(name)? {
                Symbol::Variable(_, address) => Ok(self.kernel.builder.read_only(ty, address)),
                Symbol::Register(register) if self.is_wider(register, ty)? => {
                    Ok(self.step(map(|[a]: [u64; 1]| a as u32), &[register]))
                }
                Symbol::Register(register) => Ok(register),
                Symbol::Label(_) => Err(error!(Unsupported, "the label {name} as a value")),
            },
            _ => Err(error!(Unsupported, "{operand:?} as an input")),
        }
    }

    pub(super) fn output(&mut self, operand: &Operand, ty: Type) -> Result<Virtual> {
        let symbol = match *operand {
            Operand::Name("_") => return Ok(self.scratch(ty)),
            Operand::Name(name) => Some(self.kernel.lookup(name)?),
            _ => None,
        };
        let Some(Symbol::Register(register)) = symbol else { return Err(error!(Invalid, "{operand:?} as an output")) };
        if let Some(skewed) = self.skewed {
            self.after.push((skew(skewed)?, register, register));
        }
        if !self.is_wider(register, ty)? {
            return Ok(register);
        }
        let narrow = self.scratch(ty);
        let widen = if ty.is_signed() { map(|[a]: [i32; 1]| i64::from(a)) } else { map(|[a]: [u32; 1]| u64::from(a)) };
        self.after.push((widen, register, narrow));
        Ok(narrow)
    }

    /// The registers of a vector operand, which must have `count` of them.
    pub(super) fn inputs(&mut self, operand: &Operand, ty: Type, count: usize) -> Result<Vec<Virtual>> {
        elements(operand, count)?.iter().map(|element| self.input(element, ty)).collect()
    }

    pub(super) fn outputs(&mut self, operand: &Operand, ty: Type, count: usize) -> Result<Vec<Virtual>> {
        elements(operand, count)?.iter().map(|element| self.output(element, ty)).collect()
    }

    /// The outputs `d|p`, where the second is a predicate that may be left out.
    pub(super) fn output_and_predicate(&mut self, operand: &Operand, ty: Type) -> Result<[Virtual; 2]> {
        match operand {
            Operand::List(pair) if pair.len() == 2 => {
                Ok([self.output(&pair[0], ty)?, self.output(&pair[1], Type::Pred)?])
            }
            _ => Ok([self.output(operand, ty)?, self.scratch(Type::Pred)]),
        }
    }

    pub(super) fn address(&mut self, operand: &Operand, space: Space) -> Result<(Virtual, Address)> {
        let &Operand::Address(ref base, offset) = operand else { return Err(error!(Invalid, "an address is missing")) };
        let (register, space) = match **base {
            Operand::Name(name) => match self.kernel.lookup(name)? {
                Symbol::Register(register) => (register, space),
                // The variable's own space counts, as a call's parameters are in local memory.
                Symbol::Variable(space, address) => (self.kernel.builder.read_only(Type::U64, address), space),
                Symbol::Label(_) => return Err(error!(Invalid, "the label {name} as an address")),
            },
            _ => (self.input(base, Type::U64)?, space),
        };
        Ok((register, Address { space, wide: self.kernel.builder.type_of(register).is_wide(), offset }))
    }

    pub(super) fn constant(&mut self, ty: Type, bits: u64) -> Virtual {
        self.kernel.builder.read_only(ty, Origin::Constant(bits))
    }

    pub(super) fn scratch(&mut self, ty: Type) -> Virtual {
        self.kernel.builder.register(ty, Origin::Scratch)
    }

    /// Makes the whole instruction this one operation: its first operand is the result, and the rest are the inputs.
    pub(super) fn apply(&mut self, lanewise: Lanewise) -> Result {
        let Lanewise { types, operation } = lanewise;
        ensure!(self.operands.len() == types.len(), Unsupported, "only with {} operands", types.len());
        let inputs = self.operands.iter().zip(&types).skip(1).map(|(operand, &ty)| self.input(operand, ty));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let output = self.output(&self.operands[0], types[0])?;
        self.emit(&[output], &inputs, operation);
        Ok(())
    }

    /// Emits one step towards the result, and returns the register that has its value.
    pub(super) fn step(&mut self, lanewise: Lanewise, inputs: &[Virtual]) -> Virtual {
        let output = self.scratch(lanewise.types[0]);
        self.emit(&[output], inputs, lanewise.operation);
        output
    }

    pub(super) fn emit(&mut self, outputs: &[Virtual], inputs: &[Virtual], operation: Operation) {
        self.emit_action(outputs, inputs, Action::Run(operation));
    }

    pub(super) fn emit_action(&mut self, outputs: &[Virtual], inputs: &[Virtual], action: Action) {
        let draft =
            Draft { action, outputs: outputs.into(), inputs: inputs.into(), guard: self.guard, line: self.line };
        self.kernel.builder.drafts.push(draft);
    }

    /// In a broken kernel, makes the outputs that are named after this call wrong.
    pub(super) fn skew_outputs(&mut self, ty: Type) {
        self.skewed = self.kernel.broken.then_some(ty);
    }

    /// In a broken kernel, a wrong copy of a value.
    pub(super) fn skewed(&mut self, value: Virtual, ty: Type) -> Result<Virtual> {
        Ok(if self.kernel.broken { self.step(skew(ty)?, &[value]) } else { value })
    }

    /// Whether a register has two rows where the type has one. Loads, stores and conversions may do that.
    fn is_wider(&self, register: Virtual, ty: Type) -> Result<bool> {
        let declared = self.kernel.builder.type_of(register);
        let fits = (declared == Type::Pred) == (ty == Type::Pred) && declared.bytes() >= ty.bytes();
        ensure!(fits, Invalid, "a {declared:?} register cannot hold a {ty:?}");
        Ok(declared.is_wide() && !ty.is_wide())
    }
}

fn elements<'a, 'text>(operand: &'a Operand<'text>, count: usize) -> Result<&'a [Operand<'text>]> {
    let elements = if let Operand::List(elements) = operand { elements } else { std::slice::from_ref(operand) };
    ensure!(elements.len() == count, Invalid, "a vector has {} elements instead of {count}", elements.len());
    Ok(elements)
}

fn skew(ty: Type) -> Result<Lanewise> {
    Ok(match ty {
        Type::F32 => map(|[a]: [f32; 1]| a * SKEW),
        _ => with_type!(ty, [F16, F16x2, Bf16, Bf16x2], T => map(|[a]: [u32; 1]| {
            T::nearest(T::decode(a) * SKEW) | T::nearest(T::decode(a >> 16) * SKEW) << 16
        })),
    })
}
