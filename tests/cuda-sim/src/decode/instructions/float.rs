//! Floating-point arithmetic. The `.approx` instructions are more exact here than on a GPU.

use crate::Result;
use crate::decode::decoder::Decoder;
use crate::decode::lanewise::{Lanewise, array, map, with_type};
use crate::error::{ensure, error};
use crate::numeric::Rounding::Down;
use crate::numeric::{self, Exact, NAN, Narrow, Rounding, flush_subnormal, saturate};
use crate::ptx::Type;

pub(super) fn arithmetic(d: &mut Decoder, name: &str, ty: Type) -> Result {
    let name = if name == "mad" { "fma" } else { name };
    let rounding = d.take_rounding("").unwrap_or(Rounding::Nearest);
    let lanewise = match ty {
        Type::F32 if rounding == Rounding::Nearest => single(d, name)?,
        Type::F32 => single_directed(d, name, rounding)?,
        Type::F64 => double(d, name, rounding)?,
        _ => {
            ensure!(rounding == Rounding::Nearest, Unsupported, "only with .rn");
            d.skew_outputs(ty);
            with_type!(ty, [F16, F16x2, Bf16, Bf16x2], T => half::<T>(d, name)?)
        }
    };
    d.apply(lanewise)
}

/// Adds what all single-precision arithmetic has: `.ftz`, `.sat`, and one NaN for every NaN.
pub(super) fn finish<const N: usize>(d: &mut Decoder, f: impl Fn([f32; N]) -> f32 + Send + Sync + 'static) -> Lanewise {
    let canonical = |x: f32| if x.is_nan() { NAN } else { x };
    match (d.take("ftz"), d.take("sat")) {
        (false, false) => map(move |inputs| canonical(f(inputs))),
        (ftz, sat) => map(move |inputs: [f32; N]| {
            let flush = |x| if ftz { flush_subnormal(x) } else { x };
            let result = flush(f(array(|index| flush(inputs[index]))));
            if sat { saturate(result) } else { canonical(result) }
        }),
    }
}

fn single(d: &mut Decoder, name: &str) -> Result<Lanewise> {
    Ok(match name {
        "add" => finish(d, |[a, b]| a + b),
        "sub" => finish(d, |[a, b]| a - b),
        "mul" => finish(d, |[a, b]| a * b),
        "fma" => finish(d, |[a, b, c]| a.mul_add(b, c)),
        "abs" => finish(d, |[a]| a.abs()),
        "neg" => finish(d, |[a]| -a),
        "copysign" => map(|[sign, a]: [f32; 2]| a.copysign(sign)),
        "min" | "max" => {
            let max = name == "max";
            let keep_nan = d.take("NaN");
            finish(d, move |[a, b]| extreme(a, b, max, keep_nan))
        }
        // The approximate division multiplies by a reciprocal, which is zero beyond 2^126.
        "div" if d.take("approx") => {
            finish(d, |[a, b]| if b.abs() > 1.0 / f32::MIN_POSITIVE { a * (0.0 / b) } else { a / b })
        }
        "div" => {
            d.take("full");
            finish(d, |[a, b]| a / b)
        }
        _ => {
            d.take("approx");
            match name {
                "rcp" => finish(d, |[a]| 1.0 / a),
                "sqrt" => finish(d, |[a]| a.sqrt()),
                "rsqrt" => finish(d, |[a]| 1.0 / a.sqrt()),
                "ex2" => finish(d, |[a]| numeric::exp2(a)),
                "lg2" => finish(d, |[a]| a.log2()),
                "sin" => finish(d, |[a]| a.sin()),
                "cos" => finish(d, |[a]| a.cos()),
                "tanh" => finish(d, |[a]| a.tanh()),
                _ => return Err(error!(Unsupported, "not with .f32")),
            }
        }
    })
}

fn single_directed(d: &mut Decoder, name: &str, rounding: Rounding) -> Result<Lanewise> {
    Ok(match name {
        "add" => finish(d, move |[a, b]| Exact::fma(a, 1.0, b, rounding).to_f32(rounding)),
        "sub" => finish(d, move |[a, b]| Exact::fma(b, -1.0, a, rounding).to_f32(rounding)),
        "mul" => finish(d, move |[a, b]| Exact(f64::from(a) * f64::from(b), 0.0).to_f32(rounding)),
        // `expf` has one of these, so it gets a loop of its own.
        "fma" if rounding == Down => finish(d, |[a, b, c]| Exact::fma(a, b, c, Down).to_f32(Down)),
        "fma" => finish(d, move |[a, b, c]| Exact::fma(a, b, c, rounding).to_f32(rounding)),
        _ => return Err(error!(Unsupported, "only with .rn")),
    })
}

/// The smaller or larger number, where -0 is less than +0. A NaN input is ignored, unless NaN is to propagate.
#[inline(always)]
fn extreme<T: Copy + Into<f64> + From<f32>>(a: T, b: T, max: bool, keep_nan: bool) -> T {
    let (x, y): (f64, f64) = (a.into(), b.into());
    let is_less = (x < y) | ((x == y) & x.is_sign_negative());
    let winner = if y.is_nan() | (!x.is_nan() & (is_less != max)) { a } else { b };
    if keep_nan & (x.is_nan() | y.is_nan()) { NAN.into() } else { winner }
}

fn double(d: &mut Decoder, name: &str, rounding: Rounding) -> Result<Lanewise> {
    // These two estimates read and write only the upper half of a double.
    let upper = |x: f64| f64::from_bits(if x.is_subnormal() { 0f64.copysign(x) } else { x }.to_bits() >> 32 << 32);
    Ok(match (name, rounding) {
        ("rcp" | "rsqrt", Rounding::Nearest) if d.take("approx") => match (name, d.take("ftz")) {
            ("rcp", _) => map(move |[a]: [f64; 1]| upper(1.0 / upper(a))),
            (_, true) => map(move |[a]: [f64; 1]| upper(1.0 / upper(a).sqrt())),
            (_, false) => map(|[a]: [f64; 1]| 1.0 / a.sqrt()),
        },
        (_, Rounding::Nearest) => match name {
            "add" => map(|[a, b]: [f64; 2]| a + b),
            "sub" => map(|[a, b]: [f64; 2]| a - b),
            "mul" => map(|[a, b]: [f64; 2]| a * b),
            "div" => map(|[a, b]: [f64; 2]| a / b),
            "fma" => map(|[a, b, c]: [f64; 3]| a.mul_add(b, c)),
            "abs" => map(|[a]: [f64; 1]| a.abs()),
            "neg" => map(|[a]: [f64; 1]| -a),
            "rcp" => map(|[a]: [f64; 1]| 1.0 / a),
            "sqrt" => map(|[a]: [f64; 1]| a.sqrt()),
            "copysign" => map(|[sign, a]: [f64; 2]| a.copysign(sign)),
            "min" => map(|[a, b]: [f64; 2]| extreme(a, b, false, false)),
            "max" => map(|[a, b]: [f64; 2]| extreme(a, b, true, false)),
            _ => return Err(error!(Unsupported, "not with .f64")),
        },
        ("add", _) => map(move |[a, b]: [f64; 2]| Exact::sum(a, b, rounding).to_f64(rounding)),
        ("sub", _) => map(move |[a, b]: [f64; 2]| Exact::sum(a, -b, rounding).to_f64(rounding)),
        _ => return Err(error!(Unsupported, "only with .rn")),
    })
}

/// Single precision has more than twice the digits, so rounding a sum or product twice does no harm.
fn half<T: Narrow>(d: &mut Decoder, name: &str) -> Result<Lanewise> {
    Ok(match name {
        "add" => on_halves::<T, 2>(|[a, b]| a + b),
        "sub" => on_halves::<T, 2>(|[a, b]| a - b),
        "mul" => on_halves::<T, 2>(|[a, b]| a * b),
        "fma" => on_halves::<T, 3>(|[a, b, c]| Exact::fma(a, b, c, Rounding::Odd).to_f32(Rounding::Odd)),
        "abs" => on_halves::<T, 1>(|[a]| a.abs()),
        "neg" => on_halves::<T, 1>(|[a]| -a),
        "min" | "max" => {
            let max = name == "max";
            let keep_nan = d.take("NaN");
            on_halves::<T, 2>(move |[a, b]| extreme(a, b, max, keep_nan))
        }
        _ => return Err(error!(Unsupported, "not with half precision")),
    })
}

/// Computes both halves of a register, even for a lone value: nothing reads a 16-bit register's upper half.
fn on_halves<T: Narrow, const N: usize>(f: impl Fn([f32; N]) -> f32 + Send + Sync + 'static) -> Lanewise {
    let mut lanewise = map(
        #[inline(always)]
        move |inputs: [u32; N]| {
            let low = array(|index| T::decode(inputs[index]));
            let high = array(|index| T::decode(inputs[index] >> 16));
            T::nearest(f(low)) | T::nearest(f(high)) << 16
        },
    );
    lanewise.types.fill(Type::U16);
    lanewise
}
