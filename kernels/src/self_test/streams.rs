//! The cases of hyper-connections, for the CPU and a GPU alike.

use super::harness::{Case, KernelTest, check};
#[cfg(feature = "cuda")]
use super::upload::OnGpu;
use crate::{Connections, Cost, STREAM_WEIGHTS, STREAMS};

pub(super) fn check_all(test: &mut impl KernelTest, tokens: usize, width: usize) {
    let [x, d_out] = [(); 2].map(|()| test.sample(tokens * STREAMS * width, 2.0));
    let [products, weights] = [2.0, 1.0].map(|range| test.sample(tokens * STREAM_WEIGHTS, range));
    let [scales, biases] = [3, STREAM_WEIGHTS].map(|len| test.sample(len, 1.5));
    let y = test.activations(tokens * width, 1.0);
    let shape = format!("{tokens} x {STREAMS} x {width}");
    let case = |new: fn(&str, &str) -> Case, kernel: &str, passes: usize, f32_outputs| Case {
        f32_outputs,
        ..new(kernel, &shape).on_cpu(kernel, 1e-5, Cost::once(0, passes * size_of_val(&x[..])))
    };
    // With two iterations, each of Sinkhorn's steps shows.
    for iterations in [2, 20] {
        let connections = Connections { scales: &scales, biases: &biases, norm_eps: 0.1, eps: 1e-3, iterations };
        let on_host = connections.map(|sample| &sample[..]);
        #[cfg(feature = "cuda")]
        let on_gpu = |gpu: &_| {
            let [scales, biases] = [scales.on(gpu)?, biases.on(gpu)?];
            crate::cuda::Result::Ok(Connections { scales, biases, norm_eps: 0.1, eps: 1e-3, iterations })
        };
        check!(
            test,
            case(Case::writing, "read_streams", 1, 1),
            [y.len(), weights.len()],
            |outputs| read_streams(on_host, &x, &products, outputs),
            |gpu, outputs| gpu.read_streams(on_gpu(gpu)?, x.on(gpu)?, products.on(gpu)?, outputs)
        );
        check!(
            test,
            case(Case::adding, "read_streams_backward", 3, 2),
            [x.len(), products.len()],
            |gradients| read_streams_backward(on_host, [&x, &products], [&y, &weights], gradients),
            |gpu, gradients| {
                let inputs = [x.on(gpu)?, products.on(gpu)?];
                gpu.read_streams_backward(on_gpu(gpu)?, inputs, [y.on(gpu)?, weights.on(gpu)?], gradients)
            }
        );
    }
    check!(
        test,
        case(Case::writing, "write_streams", 2, 1),
        [x.len()],
        |[out]| write_streams([&x, &y, &weights], out),
        |gpu, [out]| gpu.write_streams([x.on(gpu)?, y.on(gpu)?, weights.on(gpu)?], out)
    );
    check!(
        test,
        case(Case::adding, "write_streams_backward", 4, 1),
        [x.len(), y.len(), weights.len()],
        |gradients| write_streams_backward([&x, &y, &weights], &d_out, gradients),
        |gpu, gradients| {
            gpu.write_streams_backward([x.on(gpu)?, y.on(gpu)?, weights.on(gpu)?], d_out.on(gpu)?, gradients)
        }
    );
}
