//! Missing barriers and missing waits. In most of these the order in which warps run would give the right answer.

use crate::harness::{check_guard, check_threads};

const BARRIER: [&str; 2] = ["bar.sync 0", "bar.warp.sync -1"];

/// Warp 0 does one thing and then, after `{}`, warp 1 another.
fn two_warps(first: &str, second: &str) -> String {
    format!("setp.eq.u32 p1, t, 0; setp.eq.u32 p2, t, 32; @p1 {first}; {{}}; @p2 {second}")
}

#[test]
fn warps_need_a_barrier_between_them() {
    let load = "ld.shared.u32 r, [tile]";
    let store = "st.shared.u32 [tile], t";
    let atomic = "red.shared.add.u32 [tile], 1";
    let copy = "cp.async.ca.shared.global [tile], [buffer], 4";
    let cases = [
        (store, load, "wrote"),
        (store, store, "wrote"),
        (store, atomic, "wrote"),
        (atomic, load, "wrote"),
        (load, store, "read"),
        (load, atomic, "read"),
        (load, copy, "read"),
        ("st.shared.u8 [tile+15], 0", "ld.shared.v4.u32 {r1, r2, r3, r4}, [tile]", "wrote"),
    ];
    for (first, second, did) in cases {
        check_guard(64, &two_warps(first, second), BARRIER, &format!("missing barrier: warp 0 {did}"));
    }
}

#[test]
fn a_warps_own_access_does_not_hide_anothers() {
    let last_writes = "ld.shared.u32 r, [tile]; {}; setp.eq.u32 p, t, 63; @p st.shared.u32 [tile], t";
    check_guard(64, last_writes, BARRIER, "warp 0 read");
    let first_clears = "setp.eq.u32 p, t, 0; @p st.shared.u32 [tile], 0; {}; red.shared.add.u32 [tile], 1";
    check_guard(64, first_clears, BARRIER, "warp 0 wrote");
}

#[test]
fn ldmatrix_needs_the_barrier_too() {
    let body = "st.shared.u32 [slot], t; {}; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [tile+128]";
    check_guard(64, body, BARRIER, "missing barrier");
}

#[test]
fn neighbouring_bytes_and_one_flag_are_no_race() {
    let bytes = "shr.u32 r1, t, 5; mov.u32 r2, tile; add.u32 r2, r2, r1; st.shared.u8 [r2], r1;
        bar.sync 0; ld.shared.u32 r, [tile]";
    check_threads(128, bytes, |_| 0x0302_0100);
    check_threads(128, "st.shared.u32 [tile], 7; bar.sync 0; ld.shared.u32 r, [tile]", |_| 7);
}

#[test]
fn a_copy_lands_only_at_its_wait() {
    let copy = "cp.async.ca.shared.global [slot], [own], 4";
    let in_flight = |code: &str, choices| check_guard(32, &format!("{copy}; {code}"), choices, "missing wait");
    in_flight("cp.async.commit_group; {}; ld.shared.u32 r, [slot]", ["cp.async.wait_group 0", "bar.sync 0"]);
    in_flight("{}; st.shared.u32 [slot], t", ["cp.async.wait_all", "cp.async.wait_group 0"]);
    in_flight("cp.async.commit_group; cp.async.wait_group {}; ld.shared.u32 r, [slot]", ["0", "1"]);
    // An empty group counts, and each thread counts its own.
    let older = "cp.async.commit_group; setp.lt.u32 p, t, {}; @p cp.async.commit_group; cp.async.wait_group 1;
        ld.shared.u32 r, [slot]";
    in_flight(older, ["32", "31"]);
}

#[test]
fn other_warps_see_a_copy_only_after_the_wait_and_then_a_barrier() {
    let body = "cp.async.ca.shared.global [slot], [own], 4; {}; ld.shared.u32 r, [tile]";
    let orders = ["cp.async.wait_all; bar.sync 0", "bar.sync 0; cp.async.wait_all"];
    check_guard(64, body, orders, "missing barrier: warp 0 wrote");
}
