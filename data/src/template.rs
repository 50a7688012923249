//! The model's own chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;
use vlft_weights::files;

use crate::conversation::Message;
use crate::limits::{Fatal, MIB, TEMPLATE_BYTES, TEMPLATE_FUEL};

const NAME: &str = "chat template";

/// Of macros that call macros. The engine's own limit is too deep for a worker thread's stack.
const RECURSION: usize = 100;

/// It has no loader, so `include`, `import` and `extends` reach no file.
pub(crate) struct Template {
    environment: Environment<'static>,
    path: PathBuf,
}

impl Template {
    /// `tokens` are the variables that name special tokens, such as `eos_token`.
    pub(crate) fn read(folder: &Path, tokens: &BTreeMap<String, String>) -> Result<Self> {
        let (path, source) = find(folder)?;
        check_length(&path, source.len() as u64)?;
        // transformers' own tag marks what the assistant says, which is worked out here without it.
        let source = Regex::new(r"(\{%-?\s*)generation(\s*-?%\})")?.replace_all(&source, "${1}if true$2");
        let source = Regex::new(r"(\{%-?\s*)endgeneration(\s*-?%\})")?.replace_all(&source, "${1}endif$2");

        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(TEMPLATE_FUEL));
        environment.set_recursion_limit(RECURSION);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        tokens.iter().for_each(|(name, token)| environment.add_global(name.clone(), token.clone()));
        environment
            .add_template_owned(NAME, source.into_owned())
            .with_context(|| format!("cannot parse the chat template in {}", path.display()))?;
        Ok(Self { environment, path })
    }

    pub(crate) fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let variables = minijinja::context! { messages => Value::from(Serde(messages)), add_generation_prompt };
        let most = TEMPLATE_BYTES + 2 * messages.iter().map(Message::text_bytes).sum::<usize>();
        let name = || format!("the chat template in {}", self.path.display());
        let (error, fault) = match self.environment.get_template(NAME)?.render(variables) {
            Ok(text) if text.len() <= most => return Ok(text),
            Ok(text) => (anyhow!("it wrote {} bytes", text.len()), "writes more than its limit"),
            Err(error) if has_kind(&error, ErrorKind::OutOfFuel) => (error.into(), "does more work than its limit"),
            Err(error) if has_kind(&error, ErrorKind::TemplateNotFound) => (error.into(), "may not read other files"),
            Err(error) if is_too_deep(&error) => (anyhow!("recursion limit exceeded"), "calls itself without end"),
            Err(error) => return Err(error).with_context(|| format!("{} refuses this conversation", name())),
        };
        Err(error.context(Fatal(format!("{} {fault}; use the model's own template", name()))))
    }
}

fn causes(error: &Error) -> impl Iterator<Item = &Error> {
    anyhow::Chain::new(error).filter_map(|cause| cause.downcast_ref())
}

fn has_kind(error: &Error, kind: ErrorKind) -> bool {
    causes(error).any(|cause| cause.kind() == kind)
}

fn is_too_deep(error: &Error) -> bool {
    causes(error).any(|cause| cause.detail().is_some_and(|detail| detail.contains("recursion limit")))
}

fn check_length(path: &Path, bytes: u64) -> Result<()> {
    let limit = TEMPLATE_BYTES / MIB;
    ensure!(bytes <= TEMPLATE_BYTES as u64, "the chat template in {} is over the limit of {limit} MiB", path.display());
    Ok(())
}

/// The processor's template comes first: the tokenizer's may know nothing of images.
fn find(folder: &Path) -> Result<(PathBuf, String)> {
    let jinja = folder.join("chat_template.jinja");
    if jinja.is_file() {
        check_length(&jinja, jinja.metadata()?.len())?;
        let source = crate::text::decode(&files::read(&jinja)?).with_context(|| jinja.display().to_string())?;
        return Ok((jinja, source));
    }
    let paths = ["chat_template.json", "processor_config.json", "tokenizer_config.json"].map(|name| folder.join(name));
    for path in paths.into_iter().filter(|path| path.exists()) {
        let template = &files::read_json::<serde_json::Value>(&path)?["chat_template"];
        let default = template.as_array().and_then(|named| named.iter().find(|entry| entry["name"] == "default"));
        if let Some(source) = default.map_or(template, |entry| &entry["template"]).as_str() {
            return Ok((path, source.to_owned()));
        }
    }
    bail!("{} has no chat template; use the model's Instruct release, or add chat_template.jinja", folder.display())
}
