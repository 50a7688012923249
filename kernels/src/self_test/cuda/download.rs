//! The case of a download, which must wait for the kernels before it.

use super::gpu_test::GpuTest;
use crate::reference;
use crate::self_test::harness::{Case, KernelTest};
use crate::self_test::upload::{OnGpu, upload_as};

impl GpuTest<'_> {
    /// A download that directly follows a queue of launches must return what the last launch wrote.
    pub(super) fn download(&mut self, len: usize) {
        const LAUNCHES: u8 = 8;
        let x = self.activations(len, 1.0);
        self.check(
            Case::writing("download", &format!("{len} values")),
            [len - 1],
            |_, [out]| reference::add_scaled(&x[1..], LAUNCHES.into(), out),
            |gpu, [out]| {
                let mut scaled = gpu.allocate_in(x.storage, len)?;
                (1..=LAUNCHES).try_for_each(|scale| gpu.add_scaled(x.on(gpu)?, scale.into(), scaled.blank()))?;
                let arrived = gpu.download_reals(scaled.view().slice(1..len))?;
                gpu.copy(upload_as(gpu, x.storage, &arrived)?.view(), out)
            },
        );
    }
}
