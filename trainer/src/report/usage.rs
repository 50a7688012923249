//! The model card's code, which asks the adapter as it was trained.

use anyhow::Result;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Value, context};
use serde_json::json;
use vlft_data::IMAGE_MARKER;

use crate::inputs::metadata::AdapterMetadata;
use crate::report::serving::{Route, SERVED_NAME};

/// From the adapter's own folder.
pub(super) const MERGED: &str = "../merged";

/// A string in JSON is one in Python too, and on one line it cannot close a code fence.
fn literal(text: &str) -> String {
    json!(text).to_string()
}

pub(super) fn usage(recorded: &AdapterMetadata, route: &Route) -> Result<String> {
    let prompt = recorded.request.prompt.as_ref().or(recorded.data_prompt.as_ref());
    let mut marked = prompt.map_or("QUESTION", String::as_str).to_owned();
    if !marked.contains(IMAGE_MARKER) {
        marked.insert_str(0, IMAGE_MARKER);
    }
    let images = vec!["image"; marked.matches(IMAGE_MARKER).count()].join(", ");
    let parts = move |image: &str| {
        let text = |text: &str| (!text.is_empty()).then(|| format!(r#"{{"type": "text", "text": {}}}"#, literal(text)));
        let parts = marked.split(IMAGE_MARKER).flat_map(|part| [Some(image.to_owned()), text(part)]);
        Vec::from_iter(parts.skip(1).flatten()).join(", ")
    };
    let variables = context! {
        prompt => prompt.is_some(),
        system => recorded.request.system.as_deref().map(literal).unwrap_or_default(),
        parts => Value::from_function(parts),
        images,
        size => recorded.max_pixels.or(recorded.longest_edge).unwrap_or_default(),
        thinking => recorded.thinking.map_or("", |thinking| if thinking { ", enable_thinking=True" } else { ", enable_thinking=False" }),
        opens_reasoning => recorded.opens_reasoning,
        stop_tokens => format!("{:?}", recorded.stop_tokens),
        revision => recorded.revision.as_ref().map_or(String::new(), |commit| format!(", revision={}", literal(commit))),
        needs_merge => !route.obstacles.is_empty(),
        obstacles => route.obstacles.clone(),
        merge => route.merge.clone(),
        merged => literal(MERGED),
        serve => route.serve.clone().unwrap_or_default(),
        served_name => literal(SERVED_NAME),
    };
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).build()?);
    Ok(environment.render_str(include_str!("usage.md"), variables)?)
}
