//! Floating-point operations that Rust lacks: directed rounding and narrow formats. They are written as selections
//! rather than branches, so that a loop over lanes vectorises.

/// The NaN that a GPU's single-precision arithmetic returns.
pub(crate) const NAN: f32 = f32::from_bits(0x7fff_ffff);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
    /// Rounds to the neighbour whose last bit is set. A second rounding, to a narrower format, then adds no error.
    Odd,
}

/// A real number, as the nearest `f64` and the remainder.
#[derive(Clone, Copy)]
pub(crate) struct Exact(pub(crate) f64, pub(crate) f64);

impl Exact {
    /// Knuth's two-sum.
    #[inline(always)]
    pub(crate) fn sum(a: f64, b: f64, rounding: Rounding) -> Self {
        // Numbers that cancel give -0 when rounding down, and otherwise +0.
        let sum = if rounding == Rounding::Down { -(-a - b) } else { a + b };
        let b_part = sum - a;
        Self(sum, (a - (sum - b_part)) + (b - b_part))
    }

    #[inline(always)]
    pub(crate) fn fma(a: f32, b: f32, c: f32, rounding: Rounding) -> Self {
        Self::sum(f64::from(a) * f64::from(b), c.into(), rounding)
    }

    pub(crate) fn integer(value: i128) -> Self {
        Self(value as f64, (value - value as f64 as i128) as f64)
    }

    #[inline(always)]
    pub(crate) fn to_f32(self, rounding: Rounding) -> f32 {
        let nearest = self.0 as f32;
        let short = (self.0 - f64::from(nearest)) + self.1;
        let step = step(nearest.is_sign_negative(), nearest.to_bits() & 1 == 1, short, rounding);
        f32::from_bits(nearest.to_bits().wrapping_add_signed(step))
    }

    #[inline(always)]
    pub(crate) fn to_f64(self, rounding: Rounding) -> f64 {
        let step = step(self.0.is_sign_negative(), self.0.to_bits() & 1 == 1, self.1, rounding);
        f64::from_bits(self.0.to_bits().wrapping_add_signed(step.into()))
    }
}

/// What to add to the bits of the nearest float, which is `short` less than the true value, to round otherwise.
#[inline(always)]
fn step(negative: bool, odd: bool, short: f64, rounding: Rounding) -> i32 {
    let beyond = if negative { -short } else { short };
    let (outwards, inwards) = match rounding {
        Rounding::Nearest => (false, false),
        Rounding::Zero => (false, true),
        Rounding::Down => (negative, !negative),
        Rounding::Up => (!negative, negative),
        Rounding::Odd => (!odd, !odd),
    };
    i32::from(outwards & (beyond > 0.0)) - i32::from(inwards & (beyond < 0.0))
}

#[inline(always)]
pub(crate) fn flush_subnormal(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0f32.copysign(x) } else { x }
}

/// Clamps to [0, 1], and turns NaN into 0.
#[inline(always)]
pub(crate) fn saturate(x: f32) -> f32 {
    if x > 0.0 { x.min(1.0) } else { 0.0 }
}

/// 2^x to within one unit in the last place. Softmax spends its time here, and the standard library's is scalar.
#[inline(always)]
pub(crate) fn exp2(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const SHIFT: f64 = (3u64 << 51) as f64;
    let x = f64::from(x.clamp(-200.0, 200.0));
    let shifted = x + SHIFT;
    let t = (x - (shifted - SHIFT)) * std::f64::consts::LN_2;
    let inverse_factorials = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let exp_t = inverse_factorials.into_iter().fold(1.0 / 5040.0, |sum: f64, term| sum.mul_add(t, term));
    (exp_t * f64::from_bits(shifted.to_bits().wrapping_add(1023) << 52)) as f32
}

/// A floating-point format narrower than `f32`. Its codes are held in the low bits of a `u32`.
pub(crate) trait Narrow: 'static {
    const EXPONENT: u32;
    const MANTISSA: u32;
    const SIGN: u32 = 1 << (Self::EXPONENT + Self::MANTISSA);
    const NAN: u32 = Self::SIGN - 1;
    /// The code after the largest finite one: infinity, in a format that has it.
    const OVERFLOW: u32 = Self::SIGN - (1 << Self::MANTISSA);
    /// The exponent field of an `f32` that holds this format's smallest normal number.
    const SMALLEST: u32 = 129 - (1 << (Self::EXPONENT - 1));

    /// Ignores the bits above the code.
    #[inline(always)]
    fn decode(code: u32) -> f32 {
        if Self::EXPONENT == 8 {
            return f32::from_bits(code << 16);
        }
        let magnitude = code & Self::NAN;
        let value = if magnitude < 1 << Self::MANTISSA {
            magnitude as f32 * f32::from_bits((Self::SMALLEST - Self::MANTISSA) << 23)
        } else if magnitude < Self::OVERFLOW {
            f32::from_bits((magnitude << (23 - Self::MANTISSA)) + ((Self::SMALLEST - 1) << 23))
        } else if magnitude == Self::OVERFLOW && magnitude != Self::NAN {
            f32::INFINITY
        } else {
            NAN
        };
        if code & Self::SIGN == 0 { value } else { -value }
    }

    /// With `finite`, a value that is too large becomes the largest finite number.
    #[inline(always)]
    fn encode(x: f32, rounding: Rounding, finite: bool) -> u32 {
        let negative = x.is_sign_negative();
        let bits = x.abs().to_bits();
        let exponent = (bits >> 23).max(1);
        let significand = bits - ((exponent - 1) << 23);
        let dropped = (23 - Self::MANTISSA + Self::SMALLEST.saturating_sub(exponent)).min(26);
        let outwards = rounding == if negative { Rounding::Down } else { Rounding::Up };
        let nearest = rounding == Rounding::Nearest;
        let carry = match (nearest, outwards) {
            (true, _) => (1 << (dropped - 1)) - 1 + ((significand >> dropped) & 1),
            (_, true) => (1 << dropped) - 1,
            _ => 0,
        };
        let code = (exponent.saturating_sub(Self::SMALLEST) << Self::MANTISSA) + ((significand + carry) >> dropped);
        let may_overflow = !finite & (nearest | outwards | x.is_infinite());
        let code = code.min(Self::OVERFLOW - u32::from(!may_overflow));
        if x.is_nan() { Self::NAN } else { code | (u32::from(negative) * Self::SIGN) }
    }

    #[inline(always)]
    fn nearest(x: f32) -> u32 {
        Self::encode(x, Rounding::Nearest, false)
    }
}

pub(crate) struct F16;
pub(crate) struct Bf16;
pub(crate) struct E4m3;
pub(crate) struct E5m2;

impl Narrow for F16 {
    const EXPONENT: u32 = 5;
    const MANTISSA: u32 = 10;
}

impl Narrow for Bf16 {
    const EXPONENT: u32 = 8;
    const MANTISSA: u32 = 7;
}

impl Narrow for E4m3 {
    const EXPONENT: u32 = 4;
    const MANTISSA: u32 = 3;
    const OVERFLOW: u32 = Self::NAN;
}

impl Narrow for E5m2 {
    const EXPONENT: u32 = 5;
    const MANTISSA: u32 = 2;
}
