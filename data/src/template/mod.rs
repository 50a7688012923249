//! The model's chat template, rendered as transformers renders it.

mod python;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;
use vlft_weights::files;

use crate::conversation::{Message, Part, Role};
use crate::isolation;
use crate::limits::{Fatal, MIB, TEMPLATE_BYTES, TEMPLATE_FUEL};

const NAME: &str = "chat template";

/// The limit on nested macro calls. minijinja's default would overflow a worker thread's stack.
const RECURSION: usize = 100;

/// The stack size of the worker threads that render the template.
const STACK_BYTES: usize = 2 * MIB;

/// What a template is rendered with, beside a conversation.
#[derive(Clone, Debug, Default)]
pub struct TemplateSettings {
    /// A template that a run has recorded, and the path for messages to name. It replaces the model's template.
    pub recorded: Option<(PathBuf, String)>,
    /// The template's `enable_thinking` variable.
    pub thinking: Option<bool>,
    /// The time for `strftime_now`, in seconds since 1970.
    pub now: i64,
}

/// The environment has no loader, so `include`, `import` and `extends` reach no file.
pub(crate) struct Template {
    environment: Environment<'static>,
    path: PathBuf,
    pub(crate) source: String,
}

impl Template {
    /// `tokens` are the variables that name special tokens, such as `eos_token`.
    pub(crate) fn read(folder: &Path, tokens: &BTreeMap<String, String>, settings: &TemplateSettings) -> Result<Self> {
        let found = match &settings.recorded {
            None => chat_templates(folder)?.into_iter().next(),
            recorded => recorded.clone(),
        };
        let remedy = "use the model's Instruct release, or add chat_template.jinja";
        let (path, source) = found.with_context(|| format!("{} has no chat template; {remedy}", folder.display()))?;
        check_length(&path, source.len() as u64)?;
        if settings.thinking.is_some() && !source.contains("enable_thinking") {
            log::warn!("data.thinking has no effect, as the chat template in {} has no such switch", path.display());
        }
        let compile = || Self::compile(path.clone(), source.clone(), tokens, settings);
        // A trial in a child process finds a template that crashes or exceeds a limit. Other errors are reported later.
        let trial = || compile().map(|template| template.render_samples());
        isolation::run(0, "use the model's own template", |_| {
            let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
            std::thread::scope(|scope| Ok(thread.spawn_scoped(scope, trial)?.join().is_ok()))
        })
        .with_context(|| format!("the chat template in {}", path.display()))?;
        compile().with_context(|| format!("cannot parse the chat template in {}", path.display()))
    }

    fn compile(
        path: PathBuf,
        source: String,
        tokens: &BTreeMap<String, String>,
        settings: &TemplateSettings,
    ) -> Result<Self> {
        // minijinja lacks transformers' `{% generation %}` tag, which marks the answers. vlft finds them without it.
        let plain = Regex::new(r"(\{%-?\s*)generation(\s*-?%\})")?.replace_all(&source, "${1}if true$2");
        let plain = Regex::new(r"(\{%-?\s*)endgeneration(\s*-?%\})")?.replace_all(&plain, "${1}endif$2");
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
        let plain = python::with_percent_filter(&plain, syntax.clone())?;

        let mut environment = Environment::new();
        environment.set_syntax(syntax);
        environment.set_fuel(Some(TEMPLATE_FUEL));
        environment.set_recursion_limit(RECURSION);
        python::add_to(&mut environment, settings.now);
        tokens.iter().for_each(|(name, token)| environment.add_global(name.clone(), token.clone()));
        settings.thinking.iter().for_each(|&thinking| environment.add_global("enable_thinking", thinking));
        environment.add_template_owned(NAME, plain)?;
        Ok(Self { environment, path, source })
    }

    /// Renders each turn of a sample conversation, with and without a system message.
    fn render_samples(&self) {
        let question = || Message::new(Role::User, [Part::Image, Part::Text { text: "?".into() }]);
        let answer = || Message::of_text(Role::Assistant, "!");
        let messages = [Message::of_text(Role::System, "."), question(), answer(), question(), answer()];
        for turns in [1..2, 1..3, 0..2, 0..3, 0..4, 0..5] {
            self.render(&messages[turns.clone()], turns.end % 2 == 0).ok();
        }
    }

    pub(crate) fn render(&self, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let variables = minijinja::context! { messages => Value::from(Serde(messages)), add_generation_prompt };
        let max_bytes = TEMPLATE_BYTES + 2 * messages.iter().map(Message::text_bytes).sum::<usize>();
        let name = || format!("the chat template in {}", self.path.display());
        let (error, fault) = match self.environment.get_template(NAME)?.render(variables) {
            Ok(text) if text.len() <= max_bytes => return Ok(text),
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

/// Each template that a model's files hold. transformers' processor takes the first; the tokenizer's, which is last,
/// may know nothing of images.
pub fn chat_templates(folder: &Path) -> Result<Vec<(PathBuf, String)>> {
    let names = ["processor_config.json", "chat_template.json", "chat_template.jinja", "tokenizer_config.json"];
    let mut found = Vec::new();
    for path in names.map(|name| folder.join(name)).into_iter().filter(|path| path.is_file()) {
        let source = if path.ends_with("chat_template.jinja") {
            check_length(&path, path.metadata()?.len())?;
            Some(crate::text::decode(&files::read(&path)?).with_context(|| path.display().to_string())?)
        } else {
            let template = &files::read_json::<serde_json::Value>(&path)?["chat_template"];
            let default = template.as_array().and_then(|named| named.iter().find(|entry| entry["name"] == "default"));
            default.map_or(template, |entry| &entry["template"]).as_str().map(str::to_owned)
        };
        found.extend(source.map(|source| (path, source)));
    }
    Ok(found)
}
