//! Integer arithmetic.

use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{Lanewise, map, map_with, operation, with_type};
use crate::error::{ensure, error};
use crate::machine::{Value, Warp, lanes};
use crate::ptx::Type;

pub(super) fn arithmetic(d: &mut Decoder, name: &str, ty: Type) -> Result {
    let carry_in = matches!(name, "addc" | "subc" | "madc");
    let carry_out = d.take("cc");
    if carry_in || carry_out {
        return with_carry(d, &name[..3], ty, carry_in, carry_out);
    }
    let lanewise = match name {
        "mul" | "mad" => multiply(d.require(&["lo", "hi", "wide"])?, name == "mad", ty)?,
        // Vector units have no integer division, but a double holds these quotients well enough to truncate.
        "div" if ty == Type::U32 => map(|[a, b]: [u32; 2]| quotient(a, b)),
        "rem" if ty == Type::U32 => map(|[a, b]: [u32; 2]| if b == 0 { !0 } else { a - quotient(a, b) * b }),
        "div" if ty == Type::S32 => map(|[a, b]: [i32; 2]| signed_quotient(a, b)),
        "rem" if ty == Type::S32 => {
            map(|[a, b]: [i32; 2]| if b == 0 { !0 } else { a.wrapping_sub(signed_quotient(a, b).wrapping_mul(b)) })
        }
        "abs" => with_type!(ty, [S16, S32, S64], T => map(|[a]: [T; 1]| a.wrapping_abs())),
        "neg" => with_type!(ty, [S16, S32, S64], T => map(|[a]: [T; 1]| a.wrapping_neg())),
        _ => with_type!(ty, [U16, U32, U64, S16, S32, S64], T => match name {
            "add" => map(|[a, b]: [T; 2]| a.wrapping_add(b)),
            "sub" => map(|[a, b]: [T; 2]| a.wrapping_sub(b)),
            "min" => map(|[a, b]: [T; 2]| a.min(b)),
            "max" => map(|[a, b]: [T; 2]| a.max(b)),
            // PTX leaves a division by zero unspecified: it gives poison.
            "div" => map(|[a, b]: [T; 2]| if b == 0 { !0 } else { a.wrapping_div(b) }),
            "rem" => map(|[a, b]: [T; 2]| if b == 0 { !0 } else { a.wrapping_rem(b) }),
            _ => return Err(error!(Unsupported, "not with integers")),
        }),
    };
    d.apply(lanewise)
}

#[inline(always)]
fn quotient(a: u32, b: u32) -> u32 {
    // Adding 2^52 moves the integer to the low bits, where `as` would saturate lane by lane.
    let quotient = (f64::from(a) / f64::from(b)).trunc() + (1u64 << 52) as f64;
    if b == 0 { !0 } else { quotient.to_bits() as u32 }
}

#[inline(always)]
fn signed_quotient(a: i32, b: i32) -> i32 {
    let magnitude = quotient(a.unsigned_abs(), b.unsigned_abs()) as i32;
    if (a ^ b < 0) & (b != 0) { magnitude.wrapping_neg() } else { magnitude }
}

/// An integer type, and one that holds its products.
trait Widen: Value {
    type Wide;
}

macro_rules! widen {
    ($($narrow:ty => $wide:ty),*) => {$(
        impl Widen for $narrow {
            type Wide = $wide;
        }
    )*};
}

widen!(u16 => u32, u32 => u64, u64 => u128, i16 => i32, i32 => i64, i64 => i128);

fn multiply(part: &str, add: bool, ty: Type) -> Result<Lanewise> {
    if part == "wide" {
        return Ok(with_type!(ty, [U16, U32, S16, S32], T => {
            type Wide = <T as Widen>::Wide;
            let product = |[a, b]: [T; 2]| Wide::from(a) * Wide::from(b);
            if add { map_with(move |factors, c: Wide| product(factors).wrapping_add(c)) } else { map(product) }
        }));
    }
    Ok(with_type!(ty, [U16, U32, U64, S16, S32, S64], T => {
        type Wide = <T as Widen>::Wide;
        let high = |a: T, b: T| ((Wide::from(a) * Wide::from(b)) >> T::BITS) as T;
        match (part, add) {
            ("lo", false) => map(|[a, b]: [T; 2]| a.wrapping_mul(b)),
            ("lo", true) => map(|[a, b, c]: [T; 3]| a.wrapping_mul(b).wrapping_add(c)),
            (_, false) => map(move |[a, b]: [T; 2]| high(a, b)),
            (_, true) => map(move |[a, b, c]: [T; 3]| high(a, b).wrapping_add(c)),
        }
    }))
}

/// The instructions that chain through the carry flag, which holds the borrow of a subtraction.
fn with_carry(d: &mut Decoder, name: &str, ty: Type, carry_in: bool, carry_out: bool) -> Result {
    ensure!(matches!(name, "add" | "sub" | "mad"), Unsupported, "not with a carry");
    let (result, terms) = if name == "mad" {
        let [result, a, b, c] = d.exactly()?;
        let product = multiply(d.require(&["lo", "hi"])?, false, ty)?;
        let factors = [d.input(a, ty)?, d.input(b, ty)?];
        (result, [d.step(product, &factors), d.input(c, ty)?])
    } else {
        let [result, a, b] = d.exactly()?;
        (result, [d.input(a, ty)?, d.input(b, ty)?])
    };
    let sign = if name == "sub" { -1 } else { 1 };
    let add = with_type!(if ty.is_wide() { Type::U64 } else { Type::U32 }, [U32, U64], T => {
        operation(move |Warp { registers, .. }, _, args, active| {
            let a = registers.read::<T>(args[2]);
            let b = registers.read::<T>(args[3]);
            let carry = registers.read::<bool>(args[4]);
            let sums = lanes(|lane| i128::from(a[lane]) + sign * (i128::from(b[lane]) + i128::from(carry[lane])));
            registers.write(args[0], active, lanes(|lane| sums[lane] as T));
            registers.write(args[1], active, lanes(|lane| sums[lane] >> T::BITS != 0));
            Ok(())
        })
    });
    let old_carry = if carry_in { d.kernel.carry } else { d.constant(Type::Pred, 0) };
    let new_carry = if carry_out { d.kernel.carry } else { d.scratch(Type::Pred) };
    let result = d.output(result, ty)?;
    d.emit(&[result, new_carry], &[terms[0], terms[1], old_carry], add);
    Ok(())
}
