//! Weight formats against their producers: bitsandbytes' NF4 and PyTorch's e4m3.

use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use vlft_weights::{Array, Checkpoint, Quantization, Role, Schema, TensorFile, TensorSpec};

fn golden(name: &str) -> Array {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/goldens/formats.safetensors");
    TensorFile::read(&path).unwrap().0.remove(name).unwrap()
}

/// Saves `tensors`, and loads the one named "w" as a tensor of `shape`.
fn loaded(tensors: &[(&str, Dtype, &[usize], &[u8])], shape: &[usize], quantization: Quantization) -> Vec<f32> {
    let folder = tempfile::tempdir().unwrap();
    let config = r#"{"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}"#;
    std::fs::write(folder.path().join("config.json"), config).unwrap();
    let views =
        tensors.iter().map(|&(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape.into(), bytes).unwrap()));
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let role = if shape.len() == 3 { Role::Experts } else { Role::Projection };
    let schema =
        Schema { tensors: vec![TensorSpec { name: "w".into(), shape: shape.into(), role }], ..Schema::default() };
    Checkpoint::open(folder.path(), &schema).unwrap().read(&schema.tensors[0], quantization).unwrap().values()
}

#[test]
fn nf4_has_the_values_of_bitsandbytes_however_the_source_is_stored() {
    let Array { shape, values } = golden("nf4.input");
    let expected = golden("nf4.output").values;
    assert_eq!(
        loaded(&[("w", Dtype::F32, &shape, bytemuck::cast_slice(&values))], &shape, Quantization::Nf4),
        expected
    );
    // The same rows as three experts, each stored transposed.
    let transposed: Vec<_> = (0..1800).map(|at| values[at / 600 * 600 + at % 3 * 200 + at % 600 / 3]).collect();
    let stored = ("w", Dtype::F32, &[3, 200, 3][..], bytemuck::cast_slice(&transposed));
    assert_eq!(loaded(&[stored], &[3, 3, 200], Quantization::Nf4), expected);
}

#[test]
fn every_fp8_code_has_pytorchs_value_times_its_blocks_scale() {
    let (codes, scales): (Vec<u8>, _) = ((0..=255).collect(), [0.5f32, 4.0]);
    let tensors = [
        ("w", Dtype::F8_E4M3, &[1, 256][..], &codes[..]),
        ("w_scale_inv", Dtype::F32, &[1, 2], bytemuck::cast_slice(&scales)),
    ];
    let ours = loaded(&tensors, &[1, 256], Quantization::None);
    let theirs = golden("fp8.values").values;
    for code in 0..256 {
        let expected = theirs[code] * scales[code / 128];
        assert!(ours[code] == expected || (ours[code].is_nan() && expected.is_nan()), "code {code}: {}", ours[code]);
    }
}
