//! The command that serves an adapter.

use std::borrow::Cow;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use vlft_weights::export::{Lora, vllm_fit};

use crate::adapter::Provenance;
use crate::config::Quantize;

const REASONING_PARSER: [&str; 2] = ["--reasoning-parser", "qwen3"];

/// A few lines for the user: the `vllm serve` command for this adapter or, if vLLM cannot serve all of it, the reason
/// and the `vlft merge` command. Each command is a line of its own.
///
/// A model that `thinks` writes up to a `</think>` before each answer, which vLLM takes off only if it is told to.
pub(crate) fn serving_advice(model_id: &str, adapter_folder: &Path, thinks: bool) -> Result<String> {
    let (fit, provenance) = (vllm_fit(&Lora::open(adapter_folder)?, None), Provenance::read(adapter_folder)?);
    let [adapter, merged] = [adapter_folder, &adapter_folder.with_file_name("merged")].map(argument);
    let model = argument(Path::new(model_id));
    let merge = command(["vlft", "merge", "--model", &model, "--adapter", &adapter, "--out", &merged]);
    if provenance.iter().flat_map(|own| &own.base).any(|base| base.for_mlx) {
        return Ok(format!(
            "vLLM does not load MLX's weights. Merge the adapter, and serve the merged folder with mlx-vlm:\n  {merge}"
        ));
    }
    if !fit.obstacles.is_empty() {
        let reasons = fit.obstacles.join("\n");
        let how = if thinks { format!(" with {}", command(REASONING_PARSER)) } else { String::new() };
        return Ok(format!("{reasons}\nMerge the adapter, and serve the merged folder{how}:\n  {merge}"));
    }

    // vLLM takes anything with a comma for JSON.
    let module = match adapter.contains(',') {
        true => json!({"name": "adapter", "path": adapter}).to_string(),
        false => format!("adapter={adapter}"),
    };
    let image_size = provenance.as_ref().and_then(|own| match (own.max_pixels, own.longest_edge) {
        (Some(area), _) => Some(json!({"max_pixels": area}).to_string()),
        (_, side) => side.map(|side| json!({"size": {"longest_edge": side}}).to_string()),
    });
    let words = ["vllm", "serve", &model, "--enable-lora", "--lora-modules", &module].into_iter();
    let words = words.chain(fit.flags.iter().map(String::as_str));
    let words = words.chain(REASONING_PARSER.into_iter().filter(|_| thinks));
    let serve = command(words.chain(image_size.iter().flat_map(|size| ["--mm-processor-kwargs", size])));
    let mut advice = format!("Serve it with vLLM, and ask for the model \"adapter\":\n  {serve}");
    if let Some(own) = provenance.filter(|own| own.quantize == Quantize::Nf4) {
        // By default a merge would round to the base's own format, on top of NF4.
        let format = if own.base.is_some_and(|base| !base.formats.is_empty()) { " --format bf16" } else { "" };
        advice += "\nIt was trained on weights rounded to NF4. For exactly that model, serve a merge:";
        advice += &format!("\n  {merge}{format}");
    }
    Ok(advice)
}

/// A path that no program takes for an option.
fn argument(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.starts_with('-') { format!("./{text}") } else { text.into_owned() }
}

fn command<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(words.into_iter().map(quoted)).join(" ")
}

/// One word for a POSIX shell.
fn quoted(word: &str) -> Cow<'_, str> {
    let is_plain = !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "_-./=:,+@".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")).into() }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::Value;
    use vlft_weights::{Adapter, Array, TensorFile, files};

    use super::*;

    const QUERY: &str = "model.language_model.layers.0.self_attn.q_proj";

    /// The advice for an adapter in `name` on one module with inputs of `shape`, with `FOLDER` for the parent folder.
    fn advice(name: &str, module: &str, rank: usize, shape: &[usize], mut provenance: Value) -> String {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join(name);
        files::create_folder(&folder).unwrap();
        let tensors = [("A", [&[rank], shape].concat()), ("B", vec![4, rank])].map(|(factor, shape)| {
            let values = vec![0.0; shape.iter().product()];
            (format!("base_model.model.{module}.lora_{factor}.weight"), Array { shape, values })
        });
        TensorFile(tensors.into()).write(&folder.join(Adapter::WEIGHTS)).unwrap();
        let config = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 8});
        files::write_json(&folder.join(Adapter::CONFIG), &config).unwrap();
        (provenance["format_version"], provenance["held_out"]) = (json!(1), json!(""));
        files::write_json(&folder.join("vlft.json"), &provenance).unwrap();
        serving_advice("Qwen/Qwen3-VL-2B-Instruct", &folder, false)
            .unwrap()
            .replace(parent.path().to_str().unwrap(), "FOLDER")
    }

    /// The last line's words, as a shell reads them.
    fn words(advice: &str) -> Vec<String> {
        let script = format!("printf '%s\\n' {}", advice.lines().last().unwrap());
        let output = Command::new("sh").args(["-c", &script]).output().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
    }

    #[test]
    fn the_command_has_the_rank_the_tower_and_the_image_size() {
        let start = "vllm serve Qwen/Qwen3-VL-2B-Instruct --enable-lora --lora-modules adapter=FOLDER/a";
        let plain = advice("a", QUERY, 16, &[4], json!({"quantize": "none", "max_pixels": 4096}));
        assert_eq!(words(&plain).join(" "), format!("{start} --mm-processor-kwargs {{\"max_pixels\":4096}}"));
        let connector = "model.connector.modality_projection.proj";
        let vision = advice("a", connector, 48, &[4], json!({"quantize": "none", "longest_edge": 512}));
        let flags = "--max-lora-rank 64 --enable-tower-connector-lora --mm-processor-kwargs";
        assert_eq!(words(&vision).join(" "), format!("{start} {flags} {{\"size\":{{\"longest_edge\":512}}}}"));
        assert!(!plain.contains("merge") && !vision.contains("merge"));
    }

    #[test]
    fn what_vllm_would_ignore_is_merged() {
        let text = advice("a", "model.visual.patch_embed.proj", 2, &[3, 2, 2, 2], json!({"quantize": "none"}));
        let merge = "vlft merge --model Qwen/Qwen3-VL-2B-Instruct --adapter FOLDER/a --out FOLDER/merged";
        assert_eq!(words(&text).join(" "), merge);
        assert!(text.contains("patch_embed.proj") && !text.contains("vllm serve"), "{text}");
        let rounded = advice("a", QUERY, 2, &[4], json!({"quantize": "nf4"}));
        assert!(rounded.contains("vllm serve") && rounded.ends_with(merge), "{rounded}");
        let base = json!({"formats": ["fp8"], "for_mlx": false});
        let twice = advice("a", QUERY, 2, &[4], json!({"quantize": "nf4", "base": base}));
        assert!(twice.ends_with(&format!("{merge} --format bf16")), "{twice}");
    }

    #[test]
    fn odd_folder_names_stay_one_word() {
        let module = |name| words(&advice(name, QUERY, 2, &[4], json!({"quantize": "none"}))).pop().unwrap();
        assert_eq!(module("Ann's $HOME; \"b\" *"), "adapter=FOLDER/Ann's $HOME; \"b\" *");
        assert_eq!(module("lr=2,r=8"), r#"{"name":"adapter","path":"FOLDER/lr=2,r=8"}"#);
    }
}
