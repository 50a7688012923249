//! Checkpoints that each format's own producer wrote, against the values that it decodes from them.
//! scripts/formats/make_fixtures.py makes both.

use std::path::{Path, PathBuf};

use vlft_weights::{Catalog, TensorFile};

/// The fixtures hold every so-many-th value.
const STRIDE: usize = 7;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats").join(name)
}

/// `tolerance` is relative to each value.
fn decodes(name: &str, formats: &[&str], tolerance: f32) {
    let catalog = Catalog::survey(&fixture(name));
    assert!(catalog.faults.is_empty(), "{:?}", catalog.faults);
    let expected = TensorFile::read(&fixture(name).join("expected/values.safetensors")).unwrap().0;
    let quantized: Vec<_> = catalog.weights.values().filter(|weight| weight.format.layout.is_quantized()).collect();
    assert!(quantized.iter().map(|weight| &weight.name).eq(expected.keys()));
    let mut found: Vec<_> = quantized.iter().map(|weight| weight.format.to_string()).collect();
    found.sort();
    found.dedup();
    assert_eq!(found, formats);

    for weight in quantized {
        let name = &weight.name;
        let [count, rows, cols] = weight.stack();
        let values = weight.frozen().unwrap().values();
        assert_eq!(values.len().div_ceil(STRIDE), expected[name].values.len(), "{name}");
        for (ours, theirs) in values.iter().step_by(STRIDE).zip(&expected[name].values) {
            assert!((ours - theirs).abs() <= tolerance * theirs.abs(), "{name} has {ours} for {theirs}");
        }
        let is_inside = |range: &std::ops::Range<usize>| !range.is_empty() && range.end <= count * rows;
        for rows in [0..count * rows, 3..4, 5..count * rows - 1].into_iter().filter(is_inside) {
            let mut decoded = vec![f32::NAN; rows.len() * cols];
            weight.decode_rows(rows.clone(), &mut decoded).unwrap();
            assert!(decoded == values[rows.start * cols..rows.end * cols], "{name}, rows {rows:?}");
        }
    }
}

macro_rules! fixtures {
    ($($test:ident: $name:literal has $formats:tt within $tolerance:expr,)+) => {
        $(#[test] fn $test() { decodes($name, &$formats, $tolerance) })+
    };
}

fixtures! {
    bitsandbytes: "bitsandbytes" has ["bitsandbytes nf4"] within 0.0,
    bitsandbytes_nested: "bitsandbytes-nested" has ["bitsandbytes nf4"] within 0.0,
    auto_round: "auto-round" has ["gptq int4", "gptq int8"] within 0.0,
    auto_round_plain_zeros: "auto-round-plain-zeros" has ["gptq int4"] within 0.0,
    gptq_shuffled: "gptq-shuffled" has ["gptq int4"] within 0.0,
    awq: "awq" has ["awq int4"] within 0.0,
    fp8_per_expert: "fp8-per-expert" has ["fp8"] within 0.0,
    compressed_int: "compressed-int" has ["compressed-tensors int4", "compressed-tensors int8"] within 0.0,
    compressed_fp8: "compressed-fp8" has ["fp8"] within 0.0,
    // It divides by the global scale, and vlft multiplies by the reciprocal.
    compressed_nvfp4: "compressed-nvfp4" has ["compressed-tensors nvfp4"] within 2.0 * f32::EPSILON,
    modelopt: "modelopt" has ["fp8", "modelopt nvfp4"] within 0.0,
    mlx_4bit: "mlx-4bit" has ["mlx int4", "mlx int8"] within 0.0,
    mlx_8bit: "mlx-8bit" has ["mlx int8"] within 0.0,
    mlx_qwen3_5: "mlx-qwen3.5" has ["mlx int4", "mlx int8"] within 0.0,
    mlx_smolvlm: "mlx-smolvlm" has ["mlx int4", "mlx int8"] within 0.0,
}
