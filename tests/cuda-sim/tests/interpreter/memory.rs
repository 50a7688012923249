//! Loads, stores, atomics and copies that are in order.

use cuda_sim::{Launch, Memory, Module};

use crate::harness::{POISON, check, check_threads, download, module, run_module, threads};

#[test]
fn loads_extend_and_stores_truncate() {
    check(&[
        ("st.global.u32 [buffer], 0x1280; ld.global.s8 r, [buffer]", 0xffff_ff80),
        ("st.global.u32 [buffer], 0x1280; ld.global.u8 h, [buffer+1]", 0x12),
        ("st.global.u32 [buffer], -2; ld.global.s32 d, [buffer]", -2i64 as u64),
        ("st.global.u32 [buffer], -2; ld.global.u32 d, [buffer]", 0xffff_fffe),
        ("mov.b64 d1, 0x1122334455; st.global.u16 [buffer], d1; ld.global.u32 r, [buffer]", 0xffff_4455),
        ("st.global.v4.u32 [buffer], {1, 2, 3, 4}; add.u64 d1, buffer, 16; ld.global.u64 d, [d1+-8]", 0x4_0000_0003),
        ("st.global.u64 [buffer], 0x200000001; ld.global.nc.v2.u32 {r1, r2}, [buffer]; sub.u32 r, r2, r1", 1),
    ]);
}

#[test]
fn a_generic_address_finds_each_lanes_space() {
    let body = ".local .align 4 .b8 frame[4]; rem.u32 r1, t, 3; setp.eq.u32 p1, r1, 1; setp.eq.u32 p2, r1, 2;
        mov.b64 d, own; cvt.u64.u32 d1, slot; @p1 cvta.shared.u64 d, d1; mov.u64 d2, frame; @p2 cvta.local.u64 d, d2;
        st.u32 [d], t; ld.global.u32 r, [own]; @p1 ld.shared.u32 r, [slot]; @p2 ld.local.u32 r, [frame];
        ld.u32 r2, [d]; add.u32 r, r, r2";
    check_threads(64, body, |t| 2 * t);
}

#[test]
fn module_variables_have_their_initial_values() {
    let declarations = ".const .align 4 .b8 table[8] = {1, 0, 0, 0, 2, 1}; .global .f32 scale = 0f40000000;";
    let body = "mov.u64 d, table; mad.wide.u32 d, t, 4, d; ld.const.u32 r, [d]; st.global.u32 [own], r;
        ld.global.u32 r, [scale]; st.global.u32 [buffer+8], r";
    assert_eq!(run_module(&module(declarations, body), threads(2)).unwrap()[..3], [1, 258, 0x4000_0000]);
}

#[test]
fn a_struct_parameter_is_aligned_and_can_be_indexed() {
    let ptx = ".entry test(.param .u8 flag, .param .align 8 .b8 fields[16]) {
        .reg .b32 t, r, flag_value; .reg .b64 out, at;
        ld.param.u64 out, [fields+8]; ld.param.u8 flag_value, [flag]; mov.u32 t, %tid.x;
        mov.b64 at, fields; mad.wide.u32 at, t, 4, at; ld.param.u32 r, [at]; add.u32 r, r, flag_value;
        mad.wide.u32 out, t, 4, out; st.global.u32 [out], r; }";
    let memory = &mut Memory::default();
    let kernel = Module::load(ptx, memory).unwrap().kernel("test").unwrap();
    let out = memory.allocate(8).unwrap();
    kernel.launch(memory, &threads(2), &[&[1], bytemuck::bytes_of(&[20 << 32 | 10, out])]).unwrap();
    assert_eq!(download::<u32>(memory, out, 2), [11, 21]);
}

#[test]
fn atomics_return_the_old_value_and_store_the_new() {
    let cases = [
        ("add.u32", "3", 8),
        ("min.s32", "-1", 0xffff_ffff),
        ("max.u32", "-1", 0xffff_ffff),
        ("and.b32", "6", 4),
        ("or.b32", "2", 7),
        ("xor.b32", "6", 3),
        ("exch.b32", "9", 9),
        ("cas.b32", "5, 9", 9),
        ("cas.b32", "4, 9", 5),
        ("inc.u32", "5", 0),
        ("dec.u32", "3", 3),
        // Global memory flushes the subnormal 5.
        ("add.f32", "0f00800000", 0x0080_0000),
    ];
    for (operation, values, new) in cases {
        let code = format!(
            "st.global.u32 [own], 5; atom.global.{operation} r1, [own], {values};
            ld.global.u32 r2, [own]; mov.b64 d, {{r2, r1}}"
        );
        check(&[(&code, 5 << 32 | new)]);
    }
    check_threads(64, "st.shared.u32 [tile], 0; bar.sync 0; atom.shared.add.u32 r, [tile], 2", |t| 2 * t);
}

#[test]
fn a_short_copy_fills_with_zeros() {
    // The first thread reads nothing, so its address may be anything.
    let body = "st.global.u32 [own], 0x44332211; setp.eq.u32 p, t, 0; selp.b64 d, 0, own, p;
        cp.async.ca.shared.global [slot], [d], 4, t; cp.async.wait_all; ld.shared.u32 r, [slot]";
    check_threads(5, body, |t| [0, 0x11, 0x2211, 0x33_2211, 0x4433_2211][t as usize]);
}

#[test]
fn stmatrix_undoes_ldmatrix() {
    let body = "mov.u32 r1, tile; mad.lo.u32 r1, t, 16, r1; mad.lo.u32 r2, t, 0x20002, 0x10000;
        stmatrix.sync.aligned.m8n8.x1{}.shared.b16 [r1], {r2}; ld.shared.u32 r, [slot]";
    check_threads(32, &body.replace("{}", ""), |t| (2 * t + 1) << 16 | (2 * t));
    check_threads(32, &body.replace("{}", ".trans"), |t| (t % 4 * 16 + t / 4) * 0x1_0001 + (8 << 16));
}

#[test]
fn what_was_never_written_is_poison_in_every_block() {
    // Each block reads, and then leaves zeros for the next to find.
    let body = ".local .align 4 .b8 frame[4]; mov.u32 r1, %ctaid.x; mad.wide.u32 own, r1, 16, buffer;
        ld.global.u32 r2, [own]; ld.shared.u32 r3, [slot]; ld.local.u32 r4, [frame];
        st.global.v4.u32 [own], {r2, r3, r4, r5};
        mov.b32 r5, 0; st.shared.u32 [slot], r5; st.local.u32 [frame], r5; st.global.u32 [buffer+48], r5";
    let words = run_module(&module("", body), Launch { grid: [3, 1, 1], ..threads(1) }).unwrap();
    assert_eq!((&words[..12], words[12]), (&[POISON; 12][..], 0));
    assert!(f32::from_bits(POISON).is_nan());
}
