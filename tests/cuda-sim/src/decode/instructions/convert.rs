//! `cvt`. A conversion from or to a narrow float passes through single precision, without rounding twice.

use super::float::finish;
use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{Lanewise, map, with_type};
use crate::error::ensure;
use crate::machine::Value;
use crate::numeric::Rounding::Nearest;
use crate::numeric::{Exact, F16, Narrow, Rounding, flush_subnormal};
use crate::ptx::Type;

pub(super) fn cvt(d: &mut Decoder) -> Result {
    let to = d.take_type()?;
    let from = d.take_type()?;
    let rounding = d.take_rounding("").unwrap_or(Nearest);
    let whole = d.take_rounding("i");
    if to.is_half() {
        d.skew_outputs(to);
    }
    if matches!(to, Type::F16x2 | Type::Bf16x2 | Type::E4m3x2 | Type::E5m2x2) {
        ensure!(whole.is_none(), Unsupported, "not with integer rounding");
        let lanewise = to_pair(d, to, from, rounding)?;
        return d.apply(lanewise);
    }

    let mut steps = Vec::new();
    let mut ty = from;
    if from.is_half() {
        steps.push(with_type!(from, [F16, Bf16], T => map(|[a]: [u16; 1]| T::decode(a.into()))));
        ty = Type::F32;
    }
    if ty == Type::F32 && to != Type::F32 && d.take("ftz") {
        steps.push(map(|[a]: [f32; 1]| flush_subnormal(a)));
    }
    if let Some(whole) = whole {
        steps.push(round_to_whole(d, ty, whole)?);
    }
    match (ty.is_integer(), to) {
        (true, _) if to.is_integer() => steps.push(between_integers(to, from, d.take("sat"))?),
        (false, _) if to.is_integer() => {
            ensure!(whole.is_some(), Invalid, "it needs an integer rounding");
            // This conversion saturates anyway.
            d.take("sat");
            steps.push(to_integer(to, ty)?);
        }
        (_, Type::F64) => steps.push(to_double(ty, rounding)?),
        (_, Type::F32) => {
            steps.extend(to_single(ty, rounding)?);
            if steps.is_empty() || d.has("ftz") || d.has("sat") {
                steps.push(finish(d, |[a]| a));
            }
        }
        _ => {
            steps.extend(to_single(ty, Rounding::Odd)?);
            let finite = d.take("satfinite");
            steps.push(with_type!(to, [F16, Bf16], T => map(move |[a]: [f32; 1]| T::encode(a, rounding, finite))));
        }
    }
    chain(d, steps, to, from)
}

fn chain(d: &mut Decoder, mut steps: Vec<Lanewise>, to: Type, from: Type) -> Result {
    let [result, source] = d.exactly()?;
    let last = steps.pop().expect("every conversion has a step");
    let source = d.input(source, from)?;
    let value = steps.into_iter().fold(source, |value, step| d.step(step, &[value]));
    let result = d.output(result, to)?;
    d.emit(&[result], &[value], last.operation);
    Ok(())
}

/// The first of two inputs goes to the upper half.
fn to_pair(d: &mut Decoder, to: Type, from: Type, rounding: Rounding) -> Result<Lanewise> {
    let finite = d.take("satfinite");
    Ok(match (to, from) {
        (Type::Bf16x2, Type::F32) | (Type::F16x2, Type::F32) => with_type!(to, [F16x2, Bf16x2], T => {
            match (rounding, finite) {
                (Nearest, false) => map(|[a, b]: [f32; 2]| T::nearest(a) << 16 | T::nearest(b)),
                _ => map(move |[a, b]: [f32; 2]| T::encode(a, rounding, finite) << 16 | T::encode(b, rounding, finite)),
            }
        }),
        (Type::F16x2, _) => with_type!(from, [E4m3x2, E5m2x2], T => map(|[a]: [u16; 1]| {
            F16::nearest(T::decode(u32::from(a) >> 8)) << 16 | F16::nearest(T::decode(a.into()))
        })),
        _ => with_type!(to, [E4m3x2, E5m2x2], T => {
            ensure!(finite && rounding == Nearest, Invalid, "it needs .rn and .satfinite");
            ensure!(matches!(from, Type::F32 | Type::F16x2), Unsupported, "not from {from:?}");
            let pack = |a, b| (T::encode(a, Nearest, true) << 8 | T::encode(b, Nearest, true)) as u16;
            match from {
                Type::F32 => map(move |[a, b]: [f32; 2]| pack(a, b)),
                _ => map(move |[a]: [u32; 1]| pack(F16::decode(a >> 16), F16::decode(a))),
            }
        }),
    })
}

fn round_to_whole(d: &mut Decoder, ty: Type, rounding: Rounding) -> Result<Lanewise> {
    let ftz = ty == Type::F32 && d.take("ftz");
    Ok(with_type!(ty, [F32, F64], T => {
        let flush = move |a: T| if ftz & a.is_subnormal() { T::copysign(0.0, a) } else { a };
        match rounding {
            Rounding::Zero => map(|[a]: [T; 1]| a.trunc()),
            Rounding::Down => map(move |[a]: [T; 1]| flush(a).floor()),
            Rounding::Up => map(move |[a]: [T; 1]| flush(a).ceil()),
            _ => map(|[a]: [T; 1]| a.round_ties_even()),
        }
    }))
}

fn between_integers(to: Type, from: Type, saturate: bool) -> Result<Lanewise> {
    let bits = 8 * to.bytes() as u32;
    let (min, max) = if to.is_signed() { (-1 << (bits - 1), (1 << (bits - 1)) - 1) } else { (0, (1i128 << bits) - 1) };
    let above = 32u32.saturating_sub(bits);
    let signed = to.is_signed();
    // A result narrower than its row is sign-extended or zero-extended, according to its type.
    let fit = move |a: u32| if signed { ((a << above) as i32 >> above) as u32 } else { a << above >> above };
    Ok(with_type!(from, [U8, U16, U32, U64, S8, S16, S32, S64], T => match (saturate, to.is_wide()) {
        (false, true) => map(|[a]: [T; 1]| a.to_raw()),
        (false, false) => map(move |[a]: [T; 1]| fit(a.to_raw() as u32)),
        (true, true) => map(move |[a]: [T; 1]| i128::from(a).clamp(min, max) as u64),
        (true, false) => map(move |[a]: [T; 1]| i128::from(a).clamp(min, max) as u32),
    }))
}

/// NaN becomes 0, except that it sets the top bit where either side has 64 bits.
fn to_integer(to: Type, from: Type) -> Result<Lanewise> {
    let nan = u64::from(to.is_wide() || from.is_wide()) << (8 * to.bytes() - 1);
    Ok(with_type!(from, [F32, F64], F => with_type!(to, [U8, U16, U32, U64, S8, S16, S32, S64], T => {
        map(move |[a]: [F; 1]| if a.is_nan() { T::from_raw(nan) } else { a as T })
    })))
}

fn to_double(from: Type, rounding: Rounding) -> Result<Lanewise> {
    Ok(match from {
        Type::F64 => map(|[a]: [f64; 1]| a),
        Type::U64 | Type::S64 => {
            with_type!(from, [U64, S64], T => map(move |[a]: [T; 1]| Exact::integer(a.into()).to_f64(rounding)))
        }
        _ => with_type!(from, [U8, U16, U32, S8, S16, S32, F32], T => map(|[a]: [T; 1]| f64::from(a))),
    })
}

/// Returns `None` if the value is single precision already.
fn to_single(from: Type, rounding: Rounding) -> Result<Option<Lanewise>> {
    Ok(Some(match from {
        Type::F32 => return Ok(None),
        Type::F64 => map(move |[a]: [f64; 1]| Exact(a, 0.0).to_f32(rounding)),
        _ => with_type!(from, [U8, U16, U32, U64, S8, S16, S32, S64], T => match rounding {
            Nearest => map(|[a]: [T; 1]| a as f32),
            _ => map(move |[a]: [T; 1]| Exact::integer(a.into()).to_f32(rounding)),
        }),
    }))
}
