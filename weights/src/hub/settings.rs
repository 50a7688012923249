//! The environment variables of `huggingface_hub`, with its defaults.

use std::path::PathBuf;

use anyhow::{Context, Result};

pub(crate) struct Settings {
    pub(crate) endpoint: String,
    pub(crate) cache: PathBuf,
    pub(crate) token: Option<String>,
    pub(crate) offline: bool,
}

impl Settings {
    pub(crate) fn from_environment() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub(super) fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| variable(name).filter(|value| !value.is_empty());
        let in_home = |value: &str| Some(std::env::home_dir()?.join(value.strip_prefix("~/")?));
        let path = |name: &str| text(name).map(|value| in_home(&value).unwrap_or(value.into()));
        let caches = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let home = home.context("there is no home folder to keep models in; set HF_HOME")?;
        let saved_token = || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        let is_true = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let token = token.map(|token| token.trim().to_owned());
        Ok(Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: token
                .filter(|token| !token.is_empty() && !text("HF_HUB_DISABLE_IMPLICIT_TOKEN").is_some_and(is_true)),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            offline: text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE")).is_some_and(is_true),
        })
    }
}
