//! Logic, shifts and bit fields.

use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{Lanewise, map, map_with, with_type};
use crate::error::ensure;
use crate::machine::Value;
use crate::ptx::Type;

pub(super) fn decode(d: &mut Decoder, name: &str) -> Result {
    let ty = d.take_type()?;
    ensure!(ty == Type::U32 || !matches!(name, "shf" | "lop3" | "prmt"), Unsupported, "only with .b32");
    let lanewise = match name {
        "and" | "or" | "xor" | "not" => logic(name, ty)?,
        // A shift by the width or more shifts everything out.
        "shl" => with_type!(ty, [U16, U32, U64], T => map_with(|[a]: [T; 1], by: u32| a.unbounded_shl(by))),
        "shr" => {
            with_type!(ty, [U16, U32, U64, S16, S32, S64], T => map_with(|[a]: [T; 1], by: u32| a.unbounded_shr(by)))
        }
        "shf" => funnel_shift(d.require(&["l", "r"])? == "l", d.require(&["clamp", "wrap"])? == "clamp"),
        "lop3" => map(look_up),
        "prmt" => map(permute),
        "popc" => with_type!(ty, [U32, U64], T => map(|[a]: [T; 1]| a.count_ones())),
        "clz" => with_type!(ty, [U32, U64], T => map(|[a]: [T; 1]| a.leading_zeros())),
        "brev" => with_type!(ty, [U32, U64], T => map(|[a]: [T; 1]| a.reverse_bits())),
        "bfind" => find_top_bit(ty, d.take("shiftamt"))?,
        _ => return bit_field(d, name == "bfi", ty),
    };
    d.apply(lanewise)
}

pub(super) fn logic(name: &str, ty: Type) -> Result<Lanewise> {
    Ok(with_type!(ty, [Pred, U16, U32, U64], T => match name {
        "and" => map(|[a, b]: [T; 2]| a & b),
        "or" => map(|[a, b]: [T; 2]| a | b),
        "xor" => map(|[a, b]: [T; 2]| a ^ b),
        _ => map(|[a]: [T; 1]| !a),
    }))
}

fn funnel_shift(left: bool, clamp: bool) -> Lanewise {
    map(move |[low, high, by]: [u32; 3]| {
        let both = u64::from(high) << 32 | u64::from(low);
        let by = if clamp { by.min(32) } else { by % 32 };
        (both >> if left { 32 - by } else { by }) as u32
    })
}

/// Bit `4a + 2b + c` of the table is the result for the bits a, b and c.
#[inline(always)]
fn look_up([a, b, c, table]: [u32; 4]) -> u32 {
    let pick = |bits: u32, wanted: u32| if wanted == 0 { !bits } else { bits };
    (0..8).fold(0, |result, row| {
        result | (pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1) & (table >> row & 1).wrapping_neg())
    })
}

/// Each nibble of the selector picks one of the eight bytes or, with its top bit, that byte's sign.
#[inline(always)]
fn permute([a, b, selector]: [u32; 3]) -> u32 {
    (0..4).fold(0, |result, index| {
        let nibble = selector >> (4 * index);
        let byte = (if nibble & 4 == 0 { a } else { b }) >> (8 * (nibble & 3)) & 0xff;
        result | (if nibble & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * index)
    })
}

/// The highest bit that differs from the sign.
fn find_top_bit(ty: Type, as_shift: bool) -> Result<Lanewise> {
    Ok(with_type!(ty, [U32, U64, S32, S64], T => map(move |[a]: [T; 1]| {
        match (a ^ a.unbounded_shr(T::BITS)).leading_zeros() {
            T::BITS => !0,
            zeros if as_shift => zeros,
            zeros => T::BITS - 1 - zeros,
        }
    })))
}

/// `bfe` and `bfi`. A first step packs the field's position and length into one register.
fn bit_field(d: &mut Decoder, insert: bool, ty: Type) -> Result {
    let (result, values, position, length) = if insert {
        let [result, field, into, position, length] = d.exactly()?;
        (result, vec![d.input(field, ty)?, d.input(into, ty)?], position, length)
    } else {
        let [result, from, position, length] = d.exactly()?;
        (result, vec![d.input(from, ty)?], position, length)
    };
    let bounds = [d.input(position, Type::U32)?, d.input(length, Type::U32)?];
    let bounds = d.step(map(|[position, length]: [u32; 2]| position & 0xff | (length & 0xff) << 8), &bounds);
    let lanewise = with_type!(ty, [U32, U64, S32, S64], T => {
        let ones = |length: u32| !T::from_raw(!0).unbounded_shl(length);
        match insert {
            true => map_with(move |[field, into]: [T; 2], bounds: u32| {
                let mask = ones(bounds >> 8).unbounded_shl(bounds & 0xff);
                into & !mask | field.unbounded_shl(bounds & 0xff) & mask
            }),
            false => map_with(|[from]: [T; 1], bounds: u32| {
                let above = T::BITS.saturating_sub(bounds >> 8);
                from.unbounded_shr(bounds & 0xff).unbounded_shl(above).unbounded_shr(above)
            }),
        }
    });
    let result = d.output(result, ty)?;
    d.emit(&[result], &[values, vec![bounds]].concat(), lanewise.operation);
    Ok(())
}
