//! Each check of a running kernel fires on a faulty one, and not on its nearest correct twin.

use cuda_sim::{ErrorKind, Launch, Memory};

use crate::harness::{assert_fails, check_guard, kernel, module, run_module, threads};

#[test]
fn global_bounds_hold_to_the_byte() {
    let message = "kernel test: block [0, 0, 0], warp 0: PTX line 10: lane 0: out of bounds: 1 bytes at offset 1024";
    check_guard(1, "ld.global.u8 h, [buffer+{}]", ["1023", "1024"], message);
    check_guard(1, "st.global.u8 [buffer+{}], 0", ["0", "-1"], "at offset -1 of");
    check_guard(64, "st.u32 [own+{}], t", ["768", "772"], "warp 1: PTX line 10: lane 31: out of bounds");
    check_guard(1, "red.global.add.u32 [buffer+{}], 1", ["1020", "1024"], "out of bounds");
    check_guard(32, "setp.lt.u32 p, t, {}; @p ld.global.u32 r, [own+1000]", ["6", "7"], "lane 6: out of bounds");
}

#[test]
fn a_vector_may_not_reach_past_an_odd_end() {
    let memory = &mut Memory::default();
    let load = kernel(memory, "ld.global.v4.u32 {r1, r2, r3, r4}, [buffer]").unwrap();
    let copy = kernel(memory, "cp.async.cg.shared.global [tile], [buffer], 16, 15").unwrap();
    let [sixteen, fifteen, fourteen] = [16, 15, 14].map(|bytes| memory.allocate(bytes).unwrap().to_ne_bytes());
    load.launch(memory, &threads(1), &[&sixteen]).unwrap();
    assert_fails(load.launch(memory, &threads(1), &[&fifteen]), "out of bounds");
    copy.launch(memory, &threads(1), &[&fifteen]).unwrap();
    assert_fails(copy.launch(memory, &threads(1), &[&fourteen]), "out of bounds");
}

#[test]
fn freed_null_and_host_addresses_are_invalid() {
    let memory = &mut Memory::default();
    let kernel = kernel(memory, "ld.global.u32 r, [buffer]").unwrap();
    let freed = memory.allocate(4).unwrap();
    memory.free(freed).unwrap();
    memory.allocate(4).unwrap();
    let mut load = |address: u64| kernel.launch(memory, &threads(1), &[&address.to_ne_bytes()]);
    assert_fails(load(freed), "use after free");
    assert_fails(load(0), "not an address in device memory");
    assert_fails(load(&raw const freed as u64), "not an address in device memory");
    assert_fails(memory.free(freed), "not the start of a live allocation");
}

#[test]
fn the_other_spaces_have_bounds_too() {
    check_guard(1, "ld.shared.u8 h, [tile+{}]", ["255", "256"], "out of bounds");
    check_guard(1, "st.shared.u32 [tile+{}], 0", ["0", "-4"], "out of bounds");
    check_guard(1, ".shared .align 4 .b8 next[4]; ld.shared.u32 r, [tile+{}]", ["252", "256"], "out of bounds");
    check_guard(2, ".local .align 4 .b8 frame[8]; st.local.u32 [frame+{}], 0", ["4", "8"], "out of bounds");
    check_guard(1, "ld.param.u32 r, [parameter+{}]", ["4", "8"], "out of bounds");

    let ptx = module(".extern .shared .align 16 .b8 dynamic[];", "st.shared.u8 [dynamic+99], 0");
    run_module(&ptx, Launch { shared_bytes: 100, ..threads(1) }).unwrap();
    assert_fails(run_module(&ptx, Launch { shared_bytes: 99, ..threads(1) }), "out of bounds");
}

#[test]
fn every_access_is_aligned_to_its_whole_size() {
    check_guard(1, "ld.global.u32 r, [buffer+{}]", ["4", "2"], "misaligned");
    check_guard(1, "st.global.v4.u32 [buffer+{}], {t, t, t, t}", ["16", "8"], "misaligned");
    check_guard(1, "ld.shared.v2.u32 {r1, r2}, [tile+{}]", ["8", "4"], "misaligned");
    check_guard(1, ".shared .align {} .b8 row[16]; st.shared.v4.u32 [row], {t, t, t, t}", ["16", "4"], "misaligned");
    check_guard(1, "cp.async.cg.shared.global [tile], [buffer+{}], 16", ["16", "8"], "misaligned");
    check_guard(1, "cp.async.cg.shared.global [tile], [buffer+{}], 16, 4", ["16", "8"], "misaligned");
    check_guard(32, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [tile+{}]", ["16", "8"], "misaligned");
}

#[test]
fn traps_assertions_and_endless_loops_are_faults() {
    check_guard(32, "setp.eq.u32 p, t, {}; @p trap", ["32", "9"], "lane 9: trap");
    check_guard(1, "setp.eq.u32 p, t, {}; @p call.uni __assertfail, ()", ["1", "0"], "assertion failed");
    check_guard(1, "again: setp.eq.u32 p, t, {}; @p bra again", ["1", "0"], "endless loop");
    check_guard(1, "cp.async.ca.shared.global [tile], [buffer], 4, {}", ["4", "5"], "source size of 5");
}

#[test]
fn whatever_is_unknown_fails_even_where_it_would_not_run() {
    let cases = [
        ("dp4a.u32.u32 r, t, t, t", "kernel test: PTX line 10: dp4a.u32.u32: unknown instruction"),
        ("add.sat.s32 r, t, t", "unknown modifier .sat"),
        ("prmt.b32.f4e r, t, t, t", "unknown modifier .f4e"),
        ("cvt.rn.relu.bf16.f32 h, r", "unknown modifier .relu"),
        ("div.rz.f32 r, r, r", "only with .rn"),
        ("max.f32 r, r1, r2, r3", "only with 3 operands"),
        ("mov.u32 r, %clock", "unknown name %clock"),
        ("bar.sync 1, 64", "only barrier 0"),
        ("call.uni vprintf, ()", "unknown function vprintf"),
        ("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {r,r,r,r}, {r,r,r,r}, {r,r}, {r,r,r,r}", "m16n8k16"),
        (".branchtargets a", "PTX line 10: unexpected `.branchtargets`"),
    ];
    for (code, message) in cases {
        let result = kernel(&mut Memory::default(), &format!("ret; {code}"));
        assert_eq!(result.as_ref().err().map(|error| error.kind()), Some(ErrorKind::Unsupported), "{code}");
        assert_fails(result, message);
    }
}
