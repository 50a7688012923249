//! `cvt`.

use crate::harness::{check, check_threads};

#[test]
fn integers_extend_truncate_and_saturate() {
    check(&[
        ("cvt.s64.s32 d, -2", -2i64 as u64),
        ("cvt.u64.u32 d, -2", 0xffff_fffe),
        ("cvt.u64.s32 d, -2", -2i64 as u64),
        ("cvt.u16.u32 h, 0x12345", 0x2345),
        ("mov.b32 r1, 0x1280; cvt.s32.s8 r, r1", 0xffff_ff80),
        ("cvt.s8.u32 r, 0x1280", 0xffff_ff80),
        ("mov.b64 d1, 0x1ffffffff; cvt.s64.s32 d, d1", !0),
        ("cvt.sat.u8.s32 h, -5", 0),
        ("cvt.sat.s16.u32 h, 70000", 0x7fff),
    ]);
}

#[test]
fn floats_and_integers() {
    check(&[
        ("cvt.rni.s32.f32 r, 2.5", 2),
        ("cvt.rni.s32.f32 r, 3.5", 4),
        ("cvt.rzi.s32.f32 r, -2.75", 0xffff_fffe),
        ("cvt.rmi.s32.f32 r, -2.25", 0xffff_fffd),
        ("cvt.rpi.f32.f32 r, 2.25", 0x4040_0000),
        ("cvt.rpi.ftz.f32.f32 r, 0f00000001", 0),
        ("cvt.rzi.u32.f32 r, -2.0", 0),
        ("cvt.rzi.s32.f32 r, 0f7f000000", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 r, 0f7fc00000", 0),
        ("cvt.rzi.s64.f32 d, 0f7fc00000", 1 << 63),
        ("cvt.rzi.u32.f64 r, 0d7ff8000000000000", 1 << 31),
        ("cvt.rn.f32.s32 r, 16777219", 0x4b80_0002),
        ("cvt.rz.f32.s32 r, 16777219", 0x4b80_0001),
        ("cvt.rz.f64.u64 d, -1", 0x43ef_ffff_ffff_ffff),
        ("cvt.rp.f32.f64 r, 0d3ff0000000000001", 0x3f80_0001),
        ("cvt.f64.f32 d, 1.5", 1.5f64.to_bits()),
        ("cvt.sat.f32.f32 r, -3.0", 0),
    ]);
}

#[test]
fn half_precision() {
    check(&[
        ("cvt.rn.bf16.f32 h, 0f3f808000", 0x3f80),
        ("cvt.rn.bf16.f32 h, 0f3f818000", 0x3f82),
        ("cvt.rn.bf16.f32 h, 0f3f808001", 0x3f81),
        ("cvt.rz.bf16.f32 h, 0f3f80ffff", 0x3f80),
        ("cvt.rn.bf16.f32 h, 0f7f7fffff", 0x7f80),
        ("cvt.rn.bf16.f32 h, 0f00018000", 0x0002),
        ("cvt.rn.bf16.f32 h, 0fffc00000", 0x7fff),
        ("cvt.rn.bf16x2.f32 r, 1.0, 2.0", 0x3f80_4000),
        // Just above a tie, by less than single precision holds.
        ("cvt.rn.bf16.f64 h, 0d3ff0100000000001", 0x3f81),
        ("cvt.rn.bf16.u32 h, 0x40400001", 0x4e81),
        ("cvt.rn.f16.f32 h, 65519.0", 0x7bff),
        ("cvt.rn.f16.f32 h, 65520.0", 0x7c00),
        ("cvt.rz.f16.f32 h, 70000.0", 0x7bff),
        ("cvt.rn.satfinite.f16.f32 h, 0fff800000", 0xfbff),
        ("cvt.rn.f16.f32 h, 0f33000000", 0),
        ("cvt.rn.f16.f32 h, 0f33000001", 1),
        ("cvt.rm.f16.f32 h, 0f80000001", 0x8001),
        ("mov.b16 h1, 0x8001; cvt.f32.f16 r, h1", 0xb380_0000),
        ("mov.b16 h1, 0x7c00; cvt.f32.f16 r, h1", 0x7f80_0000),
        ("mov.b16 h1, 0xc0a0; cvt.f32.bf16 r, h1", 0xc0a0_0000),
        ("mov.b16 h1, 0x40b0; cvt.rzi.u32.bf16 r, h1", 5),
    ]);
}

#[test]
fn eight_bit_floats() {
    check(&[
        ("cvt.rn.satfinite.e4m3x2.f32 h, 1.0, -448.0", 0x38fe),
        ("cvt.rn.satfinite.e4m3x2.f32 h, 0f7f800000, 0f7fc00000", 0x7e7f),
        ("cvt.rn.satfinite.e4m3x2.f32 h, 1.0625, 1.1875", 0x383a),
        ("cvt.rn.satfinite.e5m2x2.f32 h, 1.0, 100000.0", 0x3c7b),
        ("mov.b16 h1, 0x7e7f; cvt.rn.f16x2.e4m3x2 r, h1", 0x5f00_7fff),
        ("mov.b16 h1, 0x7c01; cvt.rn.f16x2.e5m2x2 r, h1", 0x7c00_0100),
    ]);
}

#[test]
fn every_e4m3_code_has_its_value() {
    let body = "cvt.u16.u32 h, t; cvt.rn.f16x2.e4m3x2 r, h; mov.b32 {h, _}, r; cvt.f32.f16 r, h";
    check_threads(256, body, |code| {
        let exponent = code as i32 >> 3 & 15;
        let fraction = (code & 7) as f32 / 8.0;
        let magnitude = if exponent == 0 { fraction / 64.0 } else { (1.0 + fraction) * 2f32.powi(exponent - 7) };
        if code & 0x7f == 0x7f { 0x7fff_ffff } else { code >> 7 << 31 | magnitude.to_bits() }
    });
}
