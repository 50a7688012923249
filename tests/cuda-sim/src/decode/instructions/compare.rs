//! Comparison and selection.

use std::num::FpCategory;

use super::bits;
use crate::Result;
use crate::decode::builder::Virtual;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{Lanewise, map, map_with, with_type};
use crate::error::{ensure, error};
use crate::numeric::{Narrow, flush_subnormal};
use crate::ptx::{Operand, Type};

/// The orderings in which a comparison holds.
#[derive(Clone, Copy)]
struct Relation {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Relation {
    fn parse(name: &str) -> Option<Self> {
        let orderings = match name {
            "eq" | "equ" => "=",
            "ne" | "neu" => "<>",
            "lt" | "ltu" | "lo" => "<",
            "le" | "leu" | "ls" => "<=",
            "gt" | "gtu" | "hi" => ">",
            "ge" | "geu" | "hs" => ">=",
            "num" => "<=>",
            "nan" => "",
            _ => return None,
        };
        let [less, equal, greater] = ['<', '=', '>'].map(|ordering| orderings.contains(ordering));
        Some(Self { less, equal, greater, unordered: name == "nan" || name.ends_with('u') })
    }

    #[inline(always)]
    fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let less = a < b;
        let equal = a == b;
        let greater = a > b;
        let unordered = !(less | equal | greater);
        (less & self.less) | (equal & self.equal) | (greater & self.greater) | (unordered & self.unordered)
    }
}

pub(super) fn setp(d: &mut Decoder) -> Result {
    let ty = d.take_type()?;
    if let [Operand::Name(_), _, _] = d.operands {
        let comparison = comparison(d, ty)?;
        return d.apply(comparison);
    }
    let (holds, join) = compare_operands(d, ty)?;
    let fails = d.step(bits::logic("not", Type::Pred)?, &[holds]);
    // The third input may be an output too, so both results are made before either is written.
    let results = [joined(d, holds, join)?, joined(d, fails, join)?];
    for (output, result) in d.output_and_predicate(&d.operands[0], Type::Pred)?.into_iter().zip(results) {
        d.emit(&[output], &[result], map(|[p]: [bool; 1]| p).operation);
    }
    Ok(())
}

pub(super) fn set(d: &mut Decoder) -> Result {
    let to = d.take_type()?;
    let from = d.take_type()?;
    let truth = match to {
        Type::U16 | Type::U32 | Type::S16 | Type::S32 => u32::MAX,
        Type::F32 => 1f32.to_bits(),
        _ => with_type!(to, [F16, Bf16], T => T::nearest(1.0)),
    };
    let (holds, join) = compare_operands(d, from)?;
    let result = joined(d, holds, join)?;
    let output = d.output(&d.operands[0], to)?;
    d.emit(&[output], &[result], map(move |[p]: [bool; 1]| if p { truth } else { 0 }).operation);
    Ok(())
}

/// The `.and`, `.or` or `.xor` of a comparison, and the predicate that it applies to.
type Join = Option<(&'static str, Virtual)>;

fn compare_operands(d: &mut Decoder, ty: Type) -> Result<(Virtual, Join)> {
    let join = d.take_one_of(&["and", "or", "xor"]);
    ensure!(d.operands.len() == 3 + usize::from(join.is_some()), Invalid, "the wrong number of operands");
    let comparison = comparison(d, ty)?;
    let inputs = [d.input(&d.operands[1], ty)?, d.input(&d.operands[2], ty)?];
    let join = join.map(|name| Ok((name, d.input(&d.operands[3], Type::Pred)?))).transpose()?;
    Ok((d.step(comparison, &inputs), join))
}

fn joined(d: &mut Decoder, predicate: Virtual, join: Join) -> Result<Virtual> {
    let Some((name, other)) = join else { return Ok(predicate) };
    Ok(d.step(bits::logic(name, Type::Pred)?, &[predicate, other]))
}

fn comparison(d: &mut Decoder, ty: Type) -> Result<Lanewise> {
    let relation = d.take_parsed(Relation::parse).ok_or_else(|| error!(Unsupported, "unknown comparison"))?;
    Ok(match ty {
        Type::F32 if d.take("ftz") => {
            map(move |[a, b]: [f32; 2]| relation.holds(flush_subnormal(a), flush_subnormal(b)))
        }
        _ if ty.is_half() => with_type!(ty, [F16, Bf16], T => {
            map(move |[a, b]: [u16; 2]| relation.holds(T::decode(a.into()), T::decode(b.into())))
        }),
        _ => {
            with_type!(ty, [U16, U32, U64, S16, S32, S64, F32, F64], T => {
                map(move |[a, b]: [T; 2]| relation.holds(a, b))
            })
        }
    })
}

pub(super) fn selp(d: &mut Decoder) -> Result {
    let lanewise = with_type!(d.take_type()?, [U16, U32, U64, S16, S32, S64, F32, F64], T => {
        map_with(|[a, b]: [T; 2], p: bool| std::hint::select_unpredictable(p, a, b))
    });
    d.apply(lanewise)
}

pub(super) fn testp(d: &mut Decoder) -> Result {
    use FpCategory::{Infinite, Nan, Normal, Subnormal, Zero};
    let classes: &[FpCategory] =
        match d.require(&["finite", "infinite", "number", "notanumber", "normal", "subnormal"])? {
            "finite" => &[Zero, Subnormal, Normal],
            "infinite" => &[Infinite],
            "number" => &[Zero, Subnormal, Normal, Infinite],
            "notanumber" => &[Nan],
            "normal" => &[Zero, Normal],
            _ => &[Subnormal],
        };
    let lanewise = with_type!(d.take_type()?, [F32, F64], T => map(|[a]: [T; 1]| classes.contains(&a.classify())));
    d.apply(lanewise)
}
