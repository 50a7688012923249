//! The driver's functions, and the environment variables.

use std::process::Command;

use crate::ffi::*;

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const LAUNCH_FAILED: Status = 719;
const NOT_SUPPORTED: Status = 801;

/// Runs `body` in a process of its own, since the device and its environment are global. Returns its log and its
/// standard error, or `None` in that process.
pub(crate) fn isolated(to_break: &str, body: impl FnOnce()) -> Option<(String, String)> {
    const MARK: &str = "CUDA_SIM_TEST_IS_ISOLATED";
    if std::env::var_os(MARK).is_some() {
        body();
        return None;
    }
    let test = std::thread::current().name().unwrap().to_owned();
    let log = format!("{}/{test}.log", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&log, "").unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &test, "--nocapture"]);
    let output = command.envs([(MARK, "1"), ("CUDA_SIM_LOG", &log), ("CUDA_SIM_BREAK", to_break)]).output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{errors}");
    Some((std::fs::read_to_string(log).unwrap(), errors))
}

#[test]
fn it_reports_an_integrated_sm_121() {
    let attribute = |number| get(|value| cuDeviceGetAttribute(value, number, 0));
    assert_eq!([75, 76, 18, 8, 97].map(attribute), [12, 1, 1, 49_152, 101_376]);
}

#[test]
fn the_pool_takes_only_a_release_threshold() {
    let pool = get(|pool| cuDeviceGetMemPool(pool, 0));
    let statuses = [(pool, 4), (pool, 1), (0, 4)].map(|(pool, attribute)| cuMemPoolSetAttribute(pool, attribute, &!0));
    assert_eq!(statuses, [0, NOT_SUPPORTED, INVALID_VALUE]);
}

#[test]
fn memory_is_counted_filled_and_copied() {
    isolated("", || {
        let free = || get(|free| cuMemGetInfo_v2(free, &mut 0));
        let before = free();
        let from = upload(&[1u8, 2, 3]);
        let to = allocate(6);
        assert_eq!(before - free(), 9);
        assert_eq!([cuMemsetD8Async(to + 1, 7, 1, 0), cuMemcpyDtoDAsync_v2(to + 2, from, 3, 0)], [0, 0]);
        assert_eq!(download::<u8>(to, 6), [0xff, 7, 1, 2, 3, 0xff]);
        assert_eq!([cuMemFreeAsync(to, 0), cuMemFreeAsync(to, 0)], [0, INVALID_VALUE]);
        assert_eq!(before - free(), 9);
        assert_eq!((cuMemPoolTrimTo(get(|pool| cuDeviceGetMemPool(pool, 0)), 0), before - free()), (0, 3));
        assert_eq!([cuMemAllocAsync(&mut 0, before / 3, 0), cuMemAlloc_v2(&mut 0, before)], [OUT_OF_MEMORY; 2]);
    });
}

#[test]
fn a_staging_buffer_is_refilled_only_after_its_own_event() {
    let output = isolated("", || {
        let to = allocate(2);
        let stage = [staging_buffer(), staging_buffer()];
        let events = [0, 1].map(|_| get(|event| cuEventCreate(event, 0)));
        for buffer in 0..2 {
            assert_eq!([stage[buffer](1, to + buffer as u64), cuEventRecord(events[buffer], 0)], [0, 0]);
        }
        assert_eq!([cuEventSynchronize(events[0]), stage[0](2, to), stage[1](2, to + 1)], [0, 0, LAUNCH_FAILED]);
    });
    assert!(output.is_none_or(|(_, errors)| errors.contains("missing wait: the host changed pinned memory")));
}

#[test]
fn a_download_without_a_wait_is_a_fault() {
    let output = isolated("", || {
        let from = upload(&[7u8]);
        let mut to = 0;
        assert_eq!([start_download(&mut to, from), cuStreamSynchronize(0), cuMemsetD8Async(from, 1, 1, 0)], [0; 3]);
        assert_eq!([start_download(&mut to, from), cuMemFreeAsync(from, 0)], [0, LAUNCH_FAILED]);
    });
    assert!(output.is_none_or(|(_, errors)| errors.contains("missing wait: the host goes on after a download")));
}

#[test]
fn stale_handles_and_unknown_attributes_fail() {
    let event = get(|event| cuEventCreate(event, 0));
    assert_eq!([cuEventRecord(event, 0), cuEventRecord(event, event)], [0, INVALID_VALUE]);
    assert_eq!([cuEventDestroy_v2(event), cuEventRecord(event, 0)], [0, INVALID_VALUE]);
    assert_eq!(cuDeviceGetAttribute(&mut 0, 9999, 0), NOT_SUPPORTED);
}

#[test]
fn the_log_has_launches_products_and_waits() {
    let output = isolated("", || {
        let kernel = store_four(c"first");
        let value = upload(&[0f32]);
        let product = allocate(4);
        assert_eq!([cuFuncSetAttribute(kernel, 8, 60_000), launch(kernel, 60_000, value)], [0, 0]);
        let cublas = get(|handle| cublasCreate_v2(handle));
        assert_eq!(cublasSgemm_v2(cublas, 0, 0, 1, 1, 1, &1.0, value, 1, value, 1, &0.0, product, 1), 0);
        assert_eq!((cuStreamSynchronize(0), download::<f32>(product, 1)), (0, vec![16.0]));
    });
    let Some((log, errors)) = output else { return };
    let expected = [
        "wait cuMemcpyHtoDAsync",
        "launch first grid=1,2,1 block=8,1,3 shared=60000",
        "cublas cublasSgemm m=1 n=1 k=1 batch=1",
        "wait cuStreamSynchronize",
        "wait cuMemcpyDtoH",
    ];
    assert_eq!((log.lines().collect(), errors), (expected.to_vec(), String::new()));
}

#[test]
fn only_the_named_kernels_are_broken() {
    isolated("mul,norm", || {
        let stored = [c"matmul_fp8", c"attention", c"norm"].map(|name| {
            let value = allocate(4);
            assert_eq!(launch(store_four(name), 0, value), 0);
            download::<f32>(value, 1)[0]
        });
        assert_eq!(stored, [5.0, 4.0, 5.0]);
    });
}

#[test]
fn a_fault_is_loud_and_final_and_the_status_of_later_calls() {
    let output = isolated("", || {
        let kernel = store_four(c"overrun");
        let too_small = allocate(3);
        assert_eq!([launch(kernel, 60_000, allocate(4)), cuStreamSynchronize(0)], [INVALID_VALUE, 0]);
        assert_eq!(launch(kernel, 0, too_small), 0);
        assert_eq!([launch(kernel, 0, too_small), cuStreamSynchronize(0)], [LAUNCH_FAILED; 2]);
    });
    let Some((log, errors)) = output else { return };
    let message = "cuLaunchKernel: kernel overrun: block [0, 0, 0], warp 0: PTX line 1: lane 0: out of bounds";
    assert!(errors.contains(&format!("cuda-sim: {message}")) && log.contains(&format!("error {message}")), "{errors}");
}
