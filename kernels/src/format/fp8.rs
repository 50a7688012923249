//! FP8 e4m3fn: a sign, four exponent bits with bias 7, three mantissa bits, no infinities.

/// The value of each code, for loops that decode single codes and cannot vectorize.
pub(crate) static VALUES: [f32; 256] = {
    let mut values = [0.0; 256];
    let mut code = 0;
    while code < values.len() {
        values[code] = value(code as u8);
        code += 1;
    }
    values
};

/// The value of one code. The function has no branches, so that loops which call it vectorize.
#[inline(always)]
pub const fn value(code: u8) -> f32 {
    let magnitude = code as u32 & 0x7f;
    let normal = f32::from_bits((magnitude << 20) + ((127 - 7) << 23));
    let subnormal = magnitude as i32 as f32 / 512.0;
    let value = if magnitude < 8 { subnormal } else { normal };
    let value = if magnitude == 0x7f { f32::NAN } else { value };
    f32::from_bits(value.to_bits() | (code as u32 & 0x80) << 24)
}
