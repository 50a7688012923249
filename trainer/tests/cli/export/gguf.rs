//! `convert --to gguf`, read by candle, against what llama.cpp's converter makes of the merged model.

use std::fs::File;

use candle_core::quantized::gguf_file::Content;
use candle_core::{D, Device, Tensor};
use vlft_weights::TensorFile;

use super::{job_with, refused, run};
use crate::harness::{Job, assert_mentions, distance, golden};

#[test]
fn the_updates_are_those_of_llama_cpp_s_converter() {
    for (case, architecture) in [("smolvlm", "llama"), ("qwen3.5-moe", "qwen35moe")] {
        let job = job_with(&[(&format!("export/gguf/{case}"), "adapter"), (&format!("models/{case}"), "model")]);
        std::fs::rename(job.path("adapter/products.safetensors"), job.path("products.safetensors")).unwrap();
        refused(&job, "convert adapter --to gguf --out out", &["--model"]);
        assert_mentions(
            &run(&job, "convert adapter --to gguf --out out --model model")[0],
            &["--lora out/adapter.gguf", "differ"],
        );
        let mut file = File::open(job.path("out/adapter.gguf")).unwrap();
        let content = Content::read(&mut file).unwrap();
        assert_eq!(content.metadata["general.architecture"].to_string().unwrap(), architecture);
        let alpha = f64::from(content.metadata["adapter.lora.alpha"].to_f32().unwrap());
        let products = TensorFile::read(&job.path("products.safetensors")).unwrap().0;
        assert_eq!(content.tensor_infos.len(), 2 * products.len());
        for (name, theirs) in products {
            let [a, b] = ["a", "b"].map(|factor| {
                content
                    .tensor(&mut file, &format!("{name}.lora_{factor}"), &Device::Cpu)
                    .unwrap()
                    .dequantize(&Device::Cpu)
                    .unwrap()
            });
            let ramp = Tensor::arange(1f32, a.dim(D::Minus1).unwrap() as f32 + 1.0, &Device::Cpu).unwrap();
            let update = (b.matmul(&a).unwrap() * (alpha / b.dim(D::Minus1).unwrap() as f64)).unwrap();
            let ours =
                update.broadcast_mul(&ramp).and_then(|terms| terms.sum(D::Minus1)?.flatten_all()?.to_vec1()).unwrap();
            assert!(
                distance(&ours, &theirs.values) < 1e-3 * distance(&vec![0.0; ours.len()], &theirs.values),
                "{name}"
            );
        }
    }
}

#[test]
fn a_vision_adapter_must_be_merged() {
    let job = Job::case("smolvlm").trained();
    refused(&job, "convert out/adapter --to gguf --out gguf", &["--lora does not", "vlft merge"]);
    let model = golden("models/smolvlm");
    let [printed, _] = run(&job, &format!("merge --model {} --adapter out/adapter --out merged", model.display()));
    assert_mentions(&printed, &["convert_hf_to_gguf.py merged", "preproc_image_size", "pads a page"]);
}
