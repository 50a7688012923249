//! config.json, as published and as each version of transformers saves it again.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use vlft_ops::Activation;
use vlft_weights::files;

/// The limit on any size in a config: far above real models', and low enough that a product of three cannot overflow.
const LARGEST_SIZE: usize = 1 << 20;

pub(crate) fn checked_size(name: &str, size: usize) -> Result<usize> {
    ensure!(size > 0, "{name} must be at least 1");
    ensure!(size <= LARGEST_SIZE, "{name} must be at most {LARGEST_SIZE}");
    Ok(size)
}

/// Passes each named field through [`checked_size`].
macro_rules! ensure_sizes {
    ($config:expr, $($field:ident),+) => {
        $($crate::config::checked_size(stringify!($field), $config.$field)?;)+
    };
}
pub(crate) use ensure_sizes;

pub(crate) struct Config(pub(crate) Value);

/// What every decoder's config has.
#[derive(Deserialize)]
pub(crate) struct TextConfig {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) num_attention_heads: usize,
    pub(crate) rms_norm_eps: f32,
    #[serde(default)]
    pub(crate) attention_bias: bool,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    #[serde(flatten)]
    pub(crate) rope: RopeConfig,
    intermediate_size: Option<usize>,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
}

#[derive(Deserialize)]
pub(crate) struct RopeConfig {
    pub(crate) rope_theta: f32,
    pub(crate) mrope_section: Option<[usize; 3]>,
    partial_rotary_factor: Option<f64>,
}

impl TextConfig {
    pub(crate) fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads)
    }

    pub(crate) fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// How many pairs of each head RoPE rotates.
    pub(crate) fn rotary_pairs(&self) -> usize {
        (self.head_dim() as f64 * self.rope.partial_rotary_factor.unwrap_or(1.0) / 2.0).floor() as usize
    }

    /// The dense MLP's size, which a config may omit if all layers have experts.
    pub(crate) fn intermediate_size(&self) -> Result<usize> {
        checked_size("intermediate_size", self.intermediate_size.context("intermediate_size is missing")?)
    }
}

/// Copies the values of `from` that are not null.
fn overlay(to: &mut Value, from: &Value) {
    for (key, value) in from.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        to[key] = value.clone();
    }
}

/// `supported` lists the values that each of its keys may have.
pub(crate) fn ensure_supported(settings: &Value, supported: &Value, place: &str) -> Result<()> {
    for (key, values) in supported.as_object().into_iter().flatten() {
        let value = &settings[key];
        let is_supported = value.is_null() || values.as_array().is_some_and(|values| values.contains(value));
        ensure!(is_supported, "{place}{key} is {value}; vlft supports {}", values[0]);
    }
    Ok(())
}

/// Values that would make every loss NaN.
fn ensure_usable_numbers(settings: &Value, place: &str) -> Result<()> {
    ensure!(settings["rope_theta"].as_f64().is_none_or(|theta| theta > 0.0), "{place}rope_theta must be above 0");
    for key in ["rms_norm_eps", "layer_norm_eps"] {
        ensure!(settings[key].as_f64().is_none_or(|eps| eps >= 0.0), "{place}{key} must not be negative");
    }
    Ok(())
}

impl Config {
    /// The decoder's settings over the `defaults` of its transformers class. They may be at the top level, in
    /// `text_config`, or in both.
    fn text_settings(&self, mut defaults: Value) -> Value {
        let text = &self.0["text_config"];
        for settings in [&self.0, text] {
            for part in [settings, &settings["rope_parameters"], &settings["rope_scaling"]] {
                overlay(&mut defaults, part);
            }
        }
        // transformers goes by the outer one, as it may write a wrong value into `text_config`.
        if let Some(tied) = self.0["tie_word_embeddings"].as_bool() {
            defaults["tie_word_embeddings"] = tied.into();
        }
        defaults
    }

    /// Reads and checks the decoder's settings. The `defaults` also say what the family supports: partial RoPE only if
    /// they have a `partial_rotary_factor`, sliding attention only if they have a `sliding_window`, and only
    /// their value of `mrope_interleaved`.
    pub(crate) fn text(&self, defaults: Value) -> Result<TextConfig> {
        let supports_partial_rope = !defaults["partial_rotary_factor"].is_null();
        let text = self.checked_text(defaults)?;
        ensure!(checked_size("head_dim", text.head_dim())?.is_multiple_of(2), "head_dim must be even");
        let pairs = text.rotary_pairs();
        let most = text.head_dim() / 2;
        ensure!(
            (1..=most).contains(&pairs),
            "partial_rotary_factor must leave RoPE between two values and a whole head"
        );
        ensure!(
            supports_partial_rope || pairs == most,
            "partial_rotary_factor is below 1, which this family does not support"
        );
        Ok(text)
    }

    /// [`Config::text`] for a decoder without RoPE, whose `head_dim` means nothing.
    pub(crate) fn text_without_rope(&self, mut defaults: Value) -> Result<TextConfig> {
        defaults["rope_theta"] = 1.into();
        self.checked_text(defaults)
    }

    fn checked_text(&self, defaults: Value) -> Result<TextConfig> {
        let supports_windows = !defaults["sliding_window"].is_null();
        let is_interleaved = defaults["mrope_interleaved"] == true;
        let settings = self.text_settings(defaults);
        // Other values change the arithmetic: in transformers and vLLM, or in vLLM alone.
        let supported = json!({
            "rope_type": ["default", "mrope"], "type": ["default", "mrope"], "mrope_interleaved": [is_interleaved],
            "hidden_act": ["silu"], "mlp_bias": [false], "attention_dropout": [0.0, 0], "use_sliding_window": [false],
            "attn_output_gate": [true], "output_gate_type": ["silu", "swish"],
            "norm_topk_prob": [true], "output_router_logits": [false],
        });
        ensure_supported(&settings, &supported, "")?;
        ensure_usable_numbers(&settings, "")?;
        let mut layer_types = settings["layer_types"].as_array().into_iter().flatten();
        ensure!(
            supports_windows || layer_types.all(|layer_type| layer_type != "sliding_attention"),
            "layer_types has sliding_attention, which vlft does not support"
        );
        let text: TextConfig = files::parse(&settings).context("the language model's settings")?;
        ensure_sizes!(text, vocab_size, hidden_size, num_hidden_layers, num_attention_heads);
        ensure!(text.num_attention_heads.is_multiple_of(text.kv_heads()), "num_key_value_heads must divide the heads");
        Ok(text)
    }

    /// More of the decoder's settings, which only some families have.
    pub(crate) fn more_text<T: DeserializeOwned>(&self, defaults: Value) -> Result<T> {
        files::parse(&self.text_settings(defaults)).context("the language model's settings")
    }

    pub(crate) fn vision<T: DeserializeOwned>(&self, mut defaults: Value) -> Result<T> {
        let vision = &self.0["vision_config"];
        for part in [vision, &vision["rope_parameters"], &vision["rope_scaling"]] {
            overlay(&mut defaults, part);
        }
        let supported = json!({
            "rope_type": ["axial", "default"], "type": ["axial", "default"], "attention_dropout": [0.0, 0],
            "in_channels": [3], "num_channels": [3],
        });
        ensure_supported(&defaults, &supported, "vision_config's ")?;
        ensure_usable_numbers(&defaults, "vision_config's ")?;
        files::parse(&defaults).context("vision_config")
    }

    pub(crate) fn number(&self, key: &str) -> Result<u32> {
        let value = [&self.0[key], &self.0["text_config"][key]].into_iter().find_map(Value::as_u64);
        value.and_then(|value| value.try_into().ok()).with_context(|| format!("{key} is missing"))
    }
}

pub(crate) fn activation(key: &str, name: &str) -> Result<Activation> {
    Ok(match name {
        "silu" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_pytorch_tanh" | "gelu_new" => Activation::GeluTanh,
        _ => bail!("{key} is {name:?}; vlft supports silu, gelu and gelu_pytorch_tanh"),
    })
}
