//! Every kernel, on both paths, against its reference, on odd shapes. These need a GPU or a simulated one.

use std::collections::BTreeMap;

use super::*;
use crate::cuda::matmul::tensor_core_kernel;
use crate::cuda::{Dropout, Error, Grouping, Norm, Options, Router, Sorted, Weights};
use crate::{Cost, Elements, Matrix, SampleWeights};

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::Bf16];

fn gpu() -> Gpu {
    Gpu::open(0, &Options::default()).unwrap()
}

#[track_caller]
fn assert_no_fault(results: &[TestResult]) {
    let faulty: Vec<_> = results.iter().filter(|result| result.fault.is_some()).collect();
    assert!(!results.is_empty() && faulty.is_empty(), "{faulty:#?}");
}

/// Runs the cases with activations stored in each of `storages`. A fast kernel that falls back fails the test.
#[track_caller]
fn run_cases(storages: &[Dtype], cases: impl Fn(&mut GpuTest)) {
    let gpu = gpu();
    for &storage in storages {
        let mut test = GpuTest::new(&gpu, storage);
        cases(&mut test);
        assert_no_fault(&test.finish().unwrap());
    }
}

#[test]
fn the_long_self_test_passes_and_leaves_no_trace() {
    let gpu = gpu();
    let results = gpu.self_test(Form::LongButSmall).unwrap();
    assert_no_fault(&results);
    for result in results.iter().filter(|result| result.kernel.starts_with("matmul")) {
        let speed = result.speed.as_ref().unwrap();
        assert!(speed.cost.flops > 0 && speed.seconds > 0.0 && speed.cublas_seconds.is_some());
    }
    assert!(gpu.take_costs().is_empty() && !gpu.paths().conservative);
}

#[test]
fn the_test_of_a_models_weights_finds_other_values_on_the_device_but_passes_damaged_ones() {
    let gpu = gpu();
    let [rows, cols] = [48, 64];
    for experts in [1, 2, 9] {
        let sound: Vec<_> = (0..experts * rows * cols).map(|at| (at % 119) as u8).collect();
        let scales = vec![0.01; experts];
        let fp8 = |codes| Elements::Fp8 { codes, scales: &scales, block: [128, 128] };
        let test = |on_device, on_host| {
            let weights = gpu.place(fp8(on_device), [experts, rows, cols]).unwrap();
            let matrices: Vec<_> =
                <[u8]>::chunks(on_host, rows * cols).map(|codes| Matrix::new(fp8(codes), rows, cols)).collect();
            gpu.test_weights(weights.matrices(), &matrices, Dtype::Bf16)
        };
        let mut damaged = sound.clone();
        *damaged.last_mut().unwrap() = 0x7f;
        let results = test(&damaged, &damaged).unwrap();
        assert_no_fault(&results);
        let kernels = ["matmul_fp8_n", "matmul_fp8_t", "few_rows_fp8_n", "few_rows_fp8_t"];
        assert!(results.iter().map(|result| &result.kernel).eq(kernels));

        let mut shifted = sound.clone();
        shifted[(experts - 1) * rows * cols..].rotate_left(9);
        assert!(test(&shifted, &sound).unwrap_err().to_string().contains("matmul_fp8_n fails its self-test"));
        gpu.paths().switched_off.clear();
    }
}

#[test]
fn weights_count_towards_the_peak() {
    let gpu = gpu();
    let values = vec![0.0; 1 << 20];
    let _weights = gpu.place(Elements::F32(&values), [1, 1024, 1024]).unwrap();
    assert!(gpu.memory().unwrap().unwrap().peak >= size_of_val(&values[..]));
}

/// Runs itself in a new process, in which the interpreter has 30 MiB of memory and so a pool of 10 MiB.
#[test]
fn weights_may_take_more_than_the_pool_and_what_it_has_kept() {
    const MEMORY: &str = "CUDA_SIM_MEMORY_MIB";
    if std::env::var_os(MEMORY).is_none() {
        let mut this_test = std::process::Command::new(std::env::current_exe().unwrap());
        let output = this_test.args(["--exact", std::thread::current().name().unwrap()]).env(MEMORY, "30").output();
        let report = String::from_utf8(output.unwrap().stdout).unwrap();
        return assert!(report.contains("1 passed"), "{report}");
    }
    let gpu = gpu();
    drop(gpu.allocate::<u8>(9 << 20).unwrap());
    gpu.place(Elements::F32(&vec![0.0; 7 << 20]), [7, 1024, 1024]).unwrap();
}

#[test]
fn a_profile_sums_launches_by_kernel_and_shape() {
    let gpu = gpu();
    let x = gpu.upload(&[0.0; 64]).unwrap();
    let mut out = gpu.upload(&[0.0; 64]).unwrap();
    gpu.start_profile();
    for len in [64, 8, 64] {
        gpu.add_scaled(x.view().slice(0..len), 1.0, out.blank().slice(0..len)).unwrap();
    }
    let mut times = gpu.finish_profile().unwrap();
    times.sort_by_key(|time| time.shape.clone());
    let rows = times.iter().map(|time| (&time.kernel[..], &time.shape[..], time.cost.launches, time.cost.bytes));
    assert_eq!(Vec::from_iter(rows), [("add_scaled", &[8][..], 1, 64), ("add_scaled", &[64], 2, 1024)]);
    assert!(times.iter().all(|time| time.seconds > 0.0) && gpu.finish_profile().unwrap().is_empty());
}

#[test]
fn tensor_core_matmul_in_every_format_and_orientation() {
    let routing = Routing::lopsided(21, 35, 3);
    let cases = [
        ([2, 16], Layout::Scattering(&Routing::even(1, 2, 1))),
        ([34, 80], Layout::Gathering(&routing)),
        ([150, 272], Layout::Scattering(&Routing::lopsided(70, 3, 2))),
    ];
    run_cases(&DTYPES, |test| {
        for (format, transposed) in Format::ALL.into_iter().flat_map(|format| [(format, false), (format, true)]) {
            cases.iter().for_each(|&(stored, layout)| test.fast_matmul(format, stored, transposed, layout));
            test.fast_matmul(format, [18, 48], transposed, Layout::Plain(131));
        }
        // An odd depth, and more row tiles than a band has.
        test.fast_matmul(Format::Nf4, [33, 144], false, Layout::Plain(1100));
    });
}

#[test]
fn shared_launches_and_epilogues_in_every_format() {
    let routing = Routing::lopsided(21, 4, 2);
    run_cases(&DTYPES, |test| {
        for format in Format::ALL {
            test.shared_launches(format, 131, false);
            test.shared_launches(format, 1, true);
            test.epilogues(format, [16, 16], &routing);
            test.epilogues(format, [32, 272], &routing);
        }
    });
}

#[test]
fn an_expert_and_a_sequence_of_real_size() {
    let routing = Routing::even(3, 2, 1);
    run_cases(&[Dtype::F32], |test| {
        for format in [Format::Fp8, Format::Nf4] {
            test.fast_matmul(format, [768, 2048], false, Layout::Scattering(&routing));
            test.fast_matmul(format, [768, 2048], true, Layout::Gathering(&routing));
        }
        test.attention(&packed(1, 1, 128, true, &[[1000, 1000]]), Dtype::Bf16, true);
        test.attention(&packed(1, 1, 72, false, &[[700, 700]]), Dtype::Bf16, true);
    });
}

#[test]
#[ignore = "takes 3 GB of memory"]
fn weights_past_two_to_the_31_values() {
    let gpu = gpu();
    let [experts, rows, cols] = [8200, 512, 512];
    let mut codes = vec![0; experts * rows * cols];
    let scales = vec![0.5; experts];
    // The last expert is all ones, and has the only token.
    codes[(experts - 1) * rows * cols..].fill(0x38);
    let offsets = gpu.upload(&[vec![0; experts], vec![1]].concat()).unwrap();
    let elements = Elements::Fp8 { codes: &codes, scales: &scales, block: [rows, cols] };
    let weights = gpu.place(elements, [experts, rows, cols]).unwrap();
    let first = gpu.upload(&[0]).unwrap();
    let sorted = Some(Sorted { offsets: offsets.view(), tokens: first.view(), rows: first.view() });
    let x = gpu.upload(&[1.0; 512]).unwrap();
    let mut out = gpu.upload(&[0.0; 512]).unwrap();
    for conservative in [false, true] {
        gpu.set_conservative(conservative);
        let grouping = Grouping { sorted, ..Grouping::default() };
        gpu.matmul(x.view(), weights.matrices(), grouping, Dtype::Bf16, out.view_mut()).unwrap();
    }
    assert_eq!(gpu.download(out.view()).unwrap(), [2.0 * 256.0; 512]);
}

#[test]
fn fp8_blocks_of_any_size() {
    let routing = Routing::even(5, 2, 1);
    run_cases(&[Dtype::F32], |test| {
        for (block, fast) in [([128, 128], true), ([7, 48], true), ([1, 999], true), ([7, 20], false)] {
            let weights = SampleWeights::new(Format::Fp8, [2, 138, 272], block);
            for transposed in [false, true] {
                let kernel = if fast { tensor_core_kernel(Format::Fp8, transposed) } else { "unpack_bf16".into() };
                test.matmul(&kernel, &weights, transposed, Layout::Gathering(&routing), Dtype::Bf16);
            }
        }
    });
}

#[test]
fn every_fp8_code_has_its_value_on_every_path() {
    let gpu = gpu();
    let codes = (0..=255).collect::<Vec<u8>>();
    let weights = gpu.place(Elements::Fp8 { codes: &codes, scales: &[1.0], block: [1, 256] }, [1, 1, 256]).unwrap();
    for kernel in ["few_rows_fp8_n", "matmul_fp8_n", "unpack_bf16"] {
        gpu.paths().tiles_only = kernel == "matmul_fp8_n";
        gpu.set_conservative(kernel == "unpack_bf16");
        let x = gpu.upload(&[1.0]).unwrap();
        let mut out = gpu.allocate(256).unwrap();
        gpu.matmul(x.view(), weights.matrices(), Grouping::default(), Dtype::Bf16, out.blank()).unwrap();
        assert!(gpu.take_costs().contains_key(kernel));
        for (got, &code) in gpu.download(out.view()).unwrap().into_iter().zip(&codes) {
            let want = crate::format::fp8::value(code);
            assert!(got == want || got.is_nan() && want.is_nan(), "{code} is {got}, not {want}");
        }
    }
}

#[test]
fn conservative_matmul_in_every_format_orientation_and_type() {
    let routing = Routing::lopsided(19, 4, 2);
    // The last is unpacked in several tiles.
    let cases = [
        ([1, 1], Layout::Plain(1)),
        ([17, 3], Layout::Gathering(&routing)),
        ([7, 35], Layout::Scattering(&routing)),
        ([77, 131], Layout::Plain(5)),
    ];
    run_cases(&DTYPES, |test| {
        for (format, dtype) in Format::ALL.into_iter().flat_map(|format| DTYPES.map(|dtype| (format, dtype))) {
            for ([rows, cols], layout) in cases {
                // FP4 has only whole blocks.
                let stored = [rows, if format == Format::Fp4 { usize::next_multiple_of(cols, 16) } else { cols }];
                test.conservative_matmul(format, stored, false, layout, dtype);
                test.conservative_matmul(format, stored, true, layout, dtype);
            }
        }
    });
}

#[test]
fn few_rows_in_every_format_and_orientation() {
    let routing = Routing::lopsided(9, 40, 3);
    let cases = [([9, 48], Layout::Gathering(&routing)), ([1, 16], Layout::Plain(1)), ([77, 272], Layout::Plain(14))];
    run_cases(&DTYPES, |test| {
        for (format, transposed) in Format::ALL.into_iter().flat_map(|format| [(format, false), (format, true)]) {
            cases.iter().for_each(|&(stored, layout)| test.few_rows(format, stored, transposed, layout));
        }
    });
}

#[test]
fn lora_products_at_any_rank() {
    let few = Routing::lopsided(19, 4, 2);
    let many = Routing::lopsided(150, 3, 1);
    run_cases(&DTYPES, |test| {
        for (rank, width, routing) in [(1, 136, &few), (16, 64, &many), (33, 8, &few), (256, 40, &few)] {
            for layout in [Layout::Gathering(routing), Layout::Scattering(routing), Layout::Plain(23)] {
                test.lora(rank, width - 5, layout, false);
                if test.storage == Dtype::Bf16 {
                    test.lora(rank, width, layout, true);
                }
            }
        }
    });
}

#[test]
fn fused_attention_at_every_head_size() {
    // Queries at the end of their keys, a sequence without any, one token, and whole tiles.
    let segments = [[5, 131], [0, 3], [1, 1], [64, 64], [97, 97]];
    run_cases(&DTYPES, |test| {
        for (head_dim, causal) in [64, 72, 80, 128].into_iter().flat_map(|size| [(size, false), (size, true)]) {
            let (heads, kv_heads) = if causal { (4, 2) } else { (1, 1) };
            test.attention(&packed(heads, kv_heads, head_dim, causal, &segments), Dtype::Bf16, true);
        }
        // A head whose second block of keys' gradients is mostly padding.
        test.attention(&packed(2, 1, 150, true, &[[5, 70], [66, 66]]), Dtype::Bf16, true);
        // More sequences than a warp has lanes, and a head that is mostly padding.
        test.attention(&packed(1, 1, 10, false, &[[3, 4]; 35]), Dtype::Bf16, true);
    });
}

#[test]
fn sliding_windows_and_the_largest_heads() {
    run_cases(&DTYPES, |test| {
        for (head_dim, lengths) in [(64, [200, 70]), (256, [100, 21]), (300, [50, 21]), (512, [50, 21])] {
            test.attention(&mixers::sliding(2, 1, head_dim, lengths), Dtype::Bf16, true);
        }
        test.attention(&mixers::sliding(4, 2, 7, [90, 40]), Dtype::F32, false);
        mixers::cached_attention(test, AttentionHeads::new(2, 1, 512), &[9, 40, 10, 40]);
    });
}

#[test]
fn plain_attention_at_any_head_size() {
    run_cases(&DTYPES, |test| {
        for (dtype, causal) in DTYPES.into_iter().flat_map(|dtype| [(dtype, false), (dtype, true)]) {
            test.attention(&packed(4, 2, 7, causal, &[[5, 70], [0, 3], [1, 1], [35, 35]]), dtype, false);
            test.attention(&packed(2, 1, 130, causal, &[[2, 5], [4, 4]]), dtype, false);
        }
    });
}

#[test]
fn delta_net_at_the_published_head_size_and_others() {
    run_cases(&DTYPES, |test| {
        DeltaSample::new(test, [1, 1], [128, 128], &[5]).check(test);
        DeltaSample::new(test, [2, 6], [4, 12], &[70, 1, 3]).check(test);
        DeltaSample::new(test, [1, 1], [4, 4], &[2; 35]).check(test);
    });
}

#[test]
fn the_chunked_delta_rule_across_chunks_and_sequences() {
    run_cases(&[Dtype::Bf16], |test| {
        DeltaSample::remembering(test, [128, 128], &[35]).check_path(test, true);
        DeltaSample::remembering(test, [4, 20], &[16, 1, 313, 17, 32]).check_path(test, true);
        DeltaSample::new(test, [2, 6], [20, 12], &[5; 35]).check_path(test, true);
    });
}

#[test]
fn the_delta_rule_with_a_decay_for_each_channel() {
    run_cases(&DTYPES, |test| DeltaSample::new(test, [1, 2], [128, 12], &[9, 1]).by_channel(test).check(test));
    run_cases(&[Dtype::Bf16], |test| {
        DeltaSample::new(test, [2, 2], [128, 128], &[35]).by_channel(test).check_path(test, true);
        DeltaSample::new(test, [1, 1], [20, 12], &[16, 1, 313, 17]).by_channel(test).check_path(test, true);
    });
}

#[test]
fn the_indexer_and_attention_to_its_keys() {
    run_cases(&DTYPES, |test| {
        indexer::check(test, [32, 8], 37, &[[2, 1300], [5, 152], [3, 3]]);
        for head_dim in [80, 256] {
            let problem = mixers::sparse(test, 1, head_dim, &[[5, 5], [70, 140]]);
            test.attention(&problem, Dtype::Bf16, true);
        }
    });
}

#[test]
fn hyper_connections() {
    run_cases(&DTYPES, |test| [3, 1100].into_iter().for_each(|width| streams::check_all(test, 2, width)));
}

#[test]
fn rowwise_kernels() {
    let shapes = [(1, 3), (17, 33), (3, 512), (2, 8193)];
    run_cases(&DTYPES, |test| shapes.into_iter().for_each(|(rows, width)| rowwise::check_all(test, rows, width)));
}

#[test]
fn routing_and_sorting() {
    let shapes = [(1, 2, 2), (70, 128, 8), (300, 5, 2), (3, 40, 35)];
    run_cases(&[Dtype::F32], |test| {
        shapes.into_iter().for_each(|(tokens, experts, top_k)| test.routing([tokens, 33], experts, top_k))
    });
}

#[test]
fn products_and_attention_may_have_no_rows() {
    let none = Routing::even(0, 3, 2);
    run_cases(&[Dtype::F32], |test| {
        test.attention(&packed(2, 1, 8, true, &[]), Dtype::F32, false);
        test.conservative_matmul(Format::Nf4, [4, 16], true, Layout::Scattering(&none), Dtype::Bf16);
        test.lora(2, 5, Layout::Plain(0), false);
        test.storage = Dtype::Bf16;
        test.lora(2, 8, Layout::Gathering(&none), false);
    });
}

#[test]
fn dropout_has_the_bits_of_the_cpu() {
    let gpu = gpu();
    let x = (0..3 * 700).map(|at| (at as f32).sin()).collect::<Vec<_>>();
    let probability = 0.1;
    let module_key = 0x0123_4567_89ab_cdef;
    let row_keys = [0, u64::MAX, 1 << 40];
    let mut want = x.clone();
    crate::Cpu::fastest().dropout(crate::Dropout { probability, module_key, row_keys: &row_keys }, &x, &mut want);
    let keys = gpu.upload(&row_keys).unwrap();
    let mut out = gpu.upload(&x).unwrap();
    let dropout = Dropout { probability, module_key, row_keys: keys.view() };
    gpu.dropout(dropout, gpu.upload(&x).unwrap().view(), out.view_mut()).unwrap();
    assert_eq!(gpu.download(out.view()).unwrap(), want);
}

#[test]
fn uploads_arrive_whole_however_they_fall_in_the_staging_memory() {
    let gpu = gpu();
    let lists = [3, 1_000_000, 200_000, 100_000, 7].map(|len| (len..2 * len).collect::<Vec<u32>>());
    let buffers = lists.each_ref().map(|list| gpu.upload(list).unwrap());
    assert!(buffers.map(|buffer| gpu.download(buffer.view()).unwrap()) == lists);
}

/// The costs of one expert product and of the routing before it.
fn expert_costs(gpu: &Gpu, experts: usize) -> Result<BTreeMap<String, Cost>> {
    let tokens = 4000;
    let top_k = 8;
    let shape = [experts, 2048, 1536];
    let codes = vec![0; experts * 2048 * 1536];
    let scales = vec![0.0; experts * 16 * 12];
    let weights = gpu.place(Elements::Fp8 { codes: &codes, scales: &scales, block: [128, 128] }, shape)?;
    let list = || gpu.allocate::<u32>(tokens * top_k);
    let mut choices = list()?;
    let mut offsets = gpu.allocate(experts + 1)?;
    let mut sources = list()?;
    let mut rows = list()?;
    let router = gpu.allocate(experts * 2048)?;
    let norm_weight = gpu.allocate(2048)?;
    let mut normalized = gpu.allocate_in(Dtype::Bf16, tokens * 2048)?;
    let mut shares = gpu.allocate(tokens * top_k)?;
    let x = gpu.allocate(tokens * 2048)?;
    let mut out = gpu.allocate(tokens * top_k * 1536)?;
    gpu.take_costs();
    let norm = Norm { weight: norm_weight.view(), bias: None, eps: 0.0 };
    let router = Router { norm, x: x.view(), matrix: router.view(), top_k, biases: None };
    gpu.route(router, normalized.blank(), None, choices.blank(), shares.blank())?;
    let lists = [offsets.blank(), sources.blank(), rows.blank()];
    gpu.sort_choices(choices.view(), shares.view(), top_k, lists, gpu.allocate(tokens * top_k)?.blank())?;
    let sorted = Some(Sorted { offsets: offsets.view(), tokens: sources.view(), rows: rows.view() });
    let grouping = Grouping { sorted, gather: true, scatter: false };
    gpu.matmul(normalized.view(), weights.matrices(), grouping, Dtype::Bf16, out.blank())?;
    Ok(gpu.take_costs())
}

#[test]
fn experts_cost_three_launches_and_no_wait_however_many_they_are() {
    for experts in [8, 128] {
        let costs = expert_costs(&Gpu::dry_run(), experts).unwrap();
        assert!(costs.keys().eq(["matmul_fp8_n", "route_forward", "sort_choices"]));
        assert!(costs.values().all(|cost| cost.launches == 1));
        let Cost { flops, bytes, .. } = costs["matmul_fp8_n"];
        let least = experts as u64 * 2048 * 1536 + 4000 * 2048 * 2 + 32_000 * 1536 * 4;
        assert!(flops == 2 * 32_000 * 2048 * 1536 && (least..least + least / 100).contains(&bytes));
    }
}

#[test]
fn the_conservative_path_can_be_forced() {
    let gpu = Gpu::dry_run();
    gpu.set_conservative(true);
    let costs = expert_costs(&gpu, 8).unwrap();
    assert!(!costs.contains_key("matmul_fp8_n") && costs["download"].launches == 1);
    assert_eq!(costs["cublas_bf16"].flops, 2 * 32_000 * 2048 * 1536);
}

#[test]
fn the_published_decoders_take_the_fast_path() {
    // Each model's hidden, query, key and MLP widths: Qwen3-VL-30B-A3B, Qwen2.5-VL-7B, and three sizes of SmolVLM.
    let models =
        [[2048, 4096, 512, 768], [3584, 3584, 512, 18944], [576, 576, 192, 1536], [960, 960, 320, 2560], [2048; 4]];
    let gpu = Gpu::dry_run();
    for [rows, cols] in
        models.iter().flat_map(|widths| widths.map(|width| [[widths[0], width], [width, widths[0]]])).flatten()
    {
        let codes = vec![0; rows * cols];
        let scales = vec![0.0; rows * cols / 64];
        let fp8_scales = &scales[..rows.div_ceil(128) * cols.div_ceil(128)];
        let fp8 = Elements::Fp8 { codes: &codes, scales: fp8_scales, block: [128, 128] };
        for elements in [fp8, Elements::Nf4 { codes: &codes[..rows * cols / 2], scales: &scales }] {
            let weights = gpu.place(elements, [1, rows, cols]).unwrap();
            let mut x = gpu.allocate(64 * rows).unwrap();
            let mut y = gpu.allocate(64 * cols).unwrap();
            gpu.matmul(x.view(), weights.matrices(), Grouping::default(), Dtype::Bf16, y.blank()).unwrap();
            gpu.matmul(y.view(), weights.matrices().t(), Grouping::default(), Dtype::Bf16, x.blank()).unwrap();
        }
    }
    let launched = ["matmul_fp8_n", "matmul_fp8_t", "matmul_nf4_n", "matmul_nf4_t", "round_rows", "upload"];
    assert!(gpu.take_costs().keys().eq(launched));
}

#[test]
fn layers_share_one_upload_of_their_segments() {
    let gpu = Gpu::dry_run();
    let problem = packed(1, 1, 64, true, &[[3, 3], [1, 1]]);
    let x = gpu.allocate(256).unwrap();
    let mut out = gpu.allocate(256).unwrap();
    let mut logsumexp = gpu.allocate(4).unwrap();
    for _ in 0..3 {
        gpu.attention(&problem, [x.view(); 3], Dtype::Bf16, out.blank(), logsumexp.blank()).unwrap();
    }
    let costs = gpu.take_costs();
    assert_eq!([costs["upload"].launches, costs["attention_64_forward"].launches], [1, 3]);
}

#[test]
fn a_gpu_and_its_weights_can_be_shared_between_threads() {
    fn shareable<T: Send + Sync>() {}
    shareable::<(Gpu, Weights, Error)>();
}
