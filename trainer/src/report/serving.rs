//! The commands that serve an adapter so that it gives the answers that were scored.

use std::fmt;
use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use vlft_weights::export::{ImageSize, Lora, ModelLayout, vllm_fit};
use vlft_weights::files;

use crate::config::{Precision, Quantize};
use crate::inputs::metadata::AdapterMetadata;
use crate::shell::{argument, command};

/// The `model` that requests ask for, whether or not the adapter is merged.
pub(crate) const SERVED_NAME: &str = "adapter";
/// vLLM would otherwise sample as the model's generation_config.json says, or else at temperature 1.
const GREEDY: [&str; 4] = ["--generation-config", "vllm", "--override-generation-config", r#"{"temperature":0}"#];
/// Without this flag, vLLM guesses whether the template loops over a message's parts. If it thinks not, it joins the
/// parts with line breaks, which changes the prompt.
const AS_PARTS: [&str; 2] = ["--chat-template-content-format", "openai"];

/// What the commands call the model, the adapter and a merge of the two.
pub(crate) struct Names<'a> {
    pub(crate) model: &'a str,
    pub(crate) adapter: &'a Path,
    pub(crate) merged: &'a Path,
}

/// The commands that lead from an adapter to a running server.
pub(crate) struct Route {
    /// Why the adapter must be merged first. Empty if vLLM can load it as it is.
    pub(crate) obstacles: Vec<String>,
    pub(crate) merge: String,
    /// Absent for weights that only mlx-vlm loads.
    pub(crate) serve: Option<String>,
    /// The scored answers were held to a JSON Schema.
    has_schema: bool,
    /// See [`difference`].
    pub(crate) difference: Option<String>,
}

impl Route {
    /// `folder` has the model's config, tokenizer and template, if they are on the disk.
    pub(crate) fn new(adapter: &Lora, names: Names, folder: Option<&Path>) -> Result<Self> {
        let mut recorded = AdapterMetadata::read(adapter.folder())?.unwrap_or_default();
        if let Some(folder) = folder {
            // This fails for a family that vlft does not train. The recorded settings are then used as they are.
            recorded.complete(folder).ok();
        }
        let in_folder = folder.and_then(|folder| files::read_json::<Value>(&folder.join("config.json")).ok());
        let config = in_folder.unwrap_or(recorded.base_config.clone());
        let fit = vllm_fit(adapter, &config);
        let base = recorded.base.clone().unwrap_or_default();
        let reasons = [
            (base.for_mlx, "vLLM does not load MLX's weights"),
            (recorded.quantize == Quantize::Nf4, "It was trained on weights rounded to NF4, which only a merge has"),
            (recorded.has_other_template, "It was trained with another chat template than the model's files give"),
        ];
        let reasons = reasons.into_iter().filter(|(holds, _)| *holds).map(|(_, reason)| reason.to_owned());
        let obstacles: Vec<_> = reasons.chain(fit.obstacles.into_iter().filter(|_| !base.for_mlx)).collect();

        let [model, adapter, merged] = [Path::new(names.model), names.adapter, names.merged].map(argument);
        let revision = recorded.revision.iter().filter(|_| !Path::new(&model).exists());
        let revision: Vec<_> = revision.flat_map(|commit| ["--revision", commit]).collect();
        let mut merge =
            [&["vlft", "merge", "--model", &model][..], &revision, &["--adapter", &adapter, "--out", &merged]].concat();
        // By default a merge would round the sum to the base's own format.
        if !base.formats.is_empty() {
            merge.extend(["--format", "bf16"]);
        } else if recorded.dtype == Precision::F32 {
            merge.extend(["--format", "f32"]);
        }

        let mut serve = Vec::from_iter(["vllm", "serve"].map(String::from));
        if obstacles.is_empty() {
            serve.extend([model.as_str()].iter().chain(&revision).map(|&word| word.to_owned()));
            serve.extend(flags_for_adapter(&adapter, fit.flags, &recorded));
        } else {
            serve.extend([&merged, "--served-model-name", SERVED_NAME].map(String::from));
        }
        // Without a parser, answers would start with the reasoning.
        if recorded.opens_reasoning || recorded.end_of_reasoning.is_some() {
            serve.extend(["--reasoning-parser", ModelLayout::of(&config).reasoning_parser].map(String::from));
        }
        serve.extend(AS_PARTS.into_iter().chain(GREEDY).map(String::from));
        Ok(Self {
            obstacles,
            merge: command(merge),
            serve: (!base.for_mlx).then(|| command(serve)),
            has_schema: recorded.schema.is_some(),
            difference: difference(&recorded),
        })
    }

    /// The commands to run, in order.
    pub(crate) fn commands(&self) -> impl Iterator<Item = &String> {
        Some(&self.merge).filter(|_| !self.obstacles.is_empty()).into_iter().chain(&self.serve)
    }
}

/// Says what vlft does to an image, and other servers do not.
pub(crate) fn difference(recorded: &AdapterMetadata) -> Option<String> {
    let steps = [
        recorded.trim_margins.map(|_| ("trim margins", "--set data.trim_margins=false")),
        recorded.views.map(|_| ("vote between views", "--set generate.views=1")),
    ];
    let (steps, flags): (Vec<_>, Vec<_>) = steps.into_iter().flatten().unzip();
    (!steps.is_empty()).then(|| {
        format!(
            "Other servers than `vlft serve` do not {}, so their answers may differ from the scored ones. To score \
             what they would answer, add `{}` to `vlft eval`.",
            steps.join(" or "),
            flags.join(" ")
        )
    })
}

/// The flags for an unmerged adapter. A merged model needs none, as its files have the same settings.
fn flags_for_adapter(folder: &str, lora_flags: Vec<String>, recorded: &AdapterMetadata) -> Vec<String> {
    // vLLM parses the value as JSON if it has a comma, and otherwise splits it at the equals sign.
    let module = match folder.contains([',', '=']) {
        true => json!({"name": SERVED_NAME, "path": folder}).to_string(),
        false => format!("{SERVED_NAME}={folder}"),
    };
    let size = recorded.image_size().map(|size| match size {
        ImageSize::MaxPixels(area) => ("--mm-processor-kwargs", json!({"max_pixels": area})),
        ImageSize::LongestEdge(side) => ("--mm-processor-kwargs", json!({"size": {"longest_edge": side}})),
        ImageSize::SoftTokens(tokens) => ("--mm-processor-kwargs", json!({"max_soft_tokens": tokens})),
        ImageSize::MostTokens(tokens) => ("--mm-processor-kwargs", json!({"max_image_tokens": tokens})),
    });
    let thinking =
        recorded.thinking.map(|thinking| ("--default-chat-template-kwargs", json!({"enable_thinking": thinking})));
    let settings = size.into_iter().chain(thinking).flat_map(|(flag, value)| [flag.to_owned(), value.to_string()]);
    let enable = ["--enable-lora".into(), "--lora-modules".into(), module];
    enable.into_iter().chain(lora_flags).chain(settings).collect()
}

impl fmt::Display for Route {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.obstacles.iter().try_for_each(|obstacle| writeln!(out, "{obstacle}."))?;
        match (self.obstacles.is_empty(), &self.serve) {
            (_, None) => write!(out, "Merge the adapter, and serve the merged folder with mlx-vlm:")?,
            (true, _) => write!(out, "Serve it with vLLM, and ask for the model {SERVED_NAME:?}:")?,
            (false, _) => write!(out, "Merge it, serve the merge with vLLM, and ask for the model {SERVED_NAME:?}:")?,
        }
        self.commands().try_for_each(|command| write!(out, "\n  {command}"))?;
        let schema = "\nSend the `schema` of vlft.json as the response_format, as the adapter's README.md shows.";
        out.write_str(if self.has_schema { schema } else { "" })?;
        self.difference.iter().try_for_each(|difference| write!(out, "\n{difference}"))
    }
}

#[cfg(test)]
mod tests {
    use vlft_weights::{Adapter, Array, TensorFile};

    use super::*;
    use crate::run::MERGED;

    const QUERY: &str = "model.language_model.layers.0.self_attn.q_proj";
    const UNMERGED: &str = "vllm serve acme/base --enable-lora --lora-modules adapter=a";
    const MERGE: &str = "vlft merge --model acme/base --adapter a --out merged";
    const FLAGS: &str = concat!(
        "--chat-template-content-format openai ",
        r#"--generation-config vllm --override-generation-config '{"temperature":0}'"#
    );

    /// The route for an adapter on one module with inputs of `shape`.
    fn route(name: &str, module: &str, rank: usize, shape: &[usize], mut recorded: Value) -> Route {
        let folder = tempfile::tempdir().unwrap();
        let tensors = [("A", [&[rank], shape].concat()), ("B", vec![4, rank])].map(|(factor, shape)| {
            let values = vec![0.0; shape.iter().product()];
            (format!("base_model.model.{module}.lora_{factor}.weight"), Array { shape, values })
        });
        TensorFile(tensors.into()).write(&folder.path().join(Adapter::WEIGHTS)).unwrap();
        let config = json!({"peft_type": "LORA", "r": rank, "lora_alpha": 8});
        files::write_json(&folder.path().join(Adapter::CONFIG), &config).unwrap();
        recorded["format_version"] = json!(2);
        files::write_json(&folder.path().join("vlft.json"), &recorded).unwrap();
        let names = Names { model: "acme/base", adapter: name.as_ref(), merged: MERGED.as_ref() };
        Route::new(&Lora::open(folder.path()).unwrap(), names, None).unwrap()
    }

    fn commands(route: Route) -> Vec<String> {
        route.commands().cloned().collect()
    }

    #[test]
    fn the_command_is_greedy_and_has_all_that_was_recorded() {
        let plain = route("a", QUERY, 16, &[4], json!({"max_pixels": 4096}));
        assert_eq!(commands(plain), [format!(r#"{UNMERGED} --mm-processor-kwargs '{{"max_pixels":4096}}' {FLAGS}"#)]);
        let recorded = json!({"longest_edge": 512, "revision": "c0ffee", "thinking": true, "opens_reasoning": true});
        let expected = concat!(
            "vllm serve acme/base --revision c0ffee --enable-lora --lora-modules adapter=a --max-lora-rank 64 ",
            r#"--enable-tower-connector-lora --mm-processor-kwargs '{"size":{"longest_edge":512}}' "#,
            r#"--default-chat-template-kwargs '{"enable_thinking":true}' --reasoning-parser qwen3"#
        );
        let vision = route("a", "model.connector.modality_projection.proj", 48, &[4], recorded);
        assert_eq!(commands(vision), [format!("{expected} {FLAGS}")]);
    }

    #[test]
    fn what_vllm_would_not_give_is_only_merged() {
        let merged = [MERGE.to_owned(), format!("vllm serve merged --served-model-name adapter {FLAGS}")];
        assert_eq!(commands(route("a", "model.visual.patch_embed.proj", 2, &[3, 2, 2, 2], json!({}))), merged);
        let quantized = |settings| json!({"base_config": {"quantization_config": settings}});
        let qkv = "model.visual.blocks.0.attn.qkv";
        for (module, recorded, reason) in [
            (QUERY, json!({"quantize": "nf4"}), "NF4"),
            (QUERY, json!({"has_other_template": true}), "template"),
            (qkv, json!({"base_config": {"model_type": "qwen3_vl_moe"}}), "qkv"),
            (QUERY, quantized(json!({"quant_method": "bitsandbytes"})), "plugin"),
            (QUERY, quantized(json!({"desc_act": true, "group_size": 128})), "desc_act"),
            (QUERY, quantized(json!({"config_groups": {"a": {"weights": {"actorder": "group"}}}})), "desc_act"),
        ] {
            let route = route("a", module, 2, &[4], recorded);
            assert!(route.obstacles[0].contains(reason), "{route}");
            assert_eq!(commands(route), merged);
        }
        assert!(route("a", qkv, 2, &[4], json!({"base_config": {"model_type": "qwen3_vl"}})).obstacles.is_empty());
        assert!(
            route("a", QUERY, 2, &[4], quantized(json!({"desc_act": true, "group_size": -1}))).obstacles.is_empty()
        );
        let twice = json!({"quantize": "nf4", "base": {"formats": ["fp8"], "for_mlx": false}});
        assert_eq!(route("a", QUERY, 2, &[4], twice).merge, format!("{MERGE} --format bf16"));
    }

    #[test]
    fn a_folder_that_vllm_would_split_is_given_as_json() {
        for name in ["a,b", "lr=2"] {
            let serve = route(name, QUERY, 2, &[4], json!({})).serve.unwrap();
            assert!(serve.contains(&format!(r#"'{{"name":"adapter","path":"{name}"}}'"#)), "{serve}");
        }
    }
}
