//! The body of a request for a chat completion.

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use vlft_data::answer::are_equal;
use vlft_data::{ChatMessage, ChatPart, Document, Role};

use super::error::ApiError;
use super::reply::ReplyOptions;
use super::{BASE_NAME, Shared};
use crate::config::{GenerateSettings, OneOrMany};
use crate::generate::{Overrides, Request};

/// OpenAI's limits.
const MOST_TOP_LOGPROBS: usize = 20;
const MOST_STOPS: usize = 4;
/// Parsing takes far more memory for each value than its text does.
const MOST_VALUES: usize = 100_000;
const MOST_STOP_BYTES: usize = 256;
const MOST_SCHEMA_BYTES: usize = 1 << 20;

/// Keys that are not listed, such as `user`, change no answer, and are ignored.
#[derive(Deserialize)]
struct Body {
    model: Option<String>,
    messages: Vec<Message>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    max_tokens: Option<usize>,
    max_completion_tokens: Option<usize>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    seed: Option<i64>,
    stop: Option<OneOrMany<String>>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
    response_format: Option<ResponseFormat>,
    #[serde(flatten)]
    others: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: Value,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema {
        json_schema: NamedSchema,
    },
    /// vLLM's. Only the model card's form is taken: a space, and then a schema.
    StructuralTag {
        format: Value,
    },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Value,
}

/// Checks and tokenizes a request, and decodes its images once.
pub(super) fn prepare(bytes: &[u8], shared: &Shared) -> Result<(Request, ReplyOptions), ApiError> {
    let mut body = parse(bytes)?;
    let name = body.model.as_deref().unwrap_or(shared.models[0]);
    let Some(&model) = shared.models.iter().find(|model| **model == name) else {
        let message = format!("there is no such model; ask for one of {:?}", shared.models);
        return Err(ApiError::new(StatusCode::NOT_FOUND, message));
    };
    let settings = body.settings(&shared.answerer.settings)?;
    let options = body.reply_options(model)?;
    let messages = std::mem::take(&mut body.messages).into_iter().enumerate();
    let messages = messages.map(|(at, message)| message.parse().with_context(|| format!("messages[{at}]")));
    let Document { example, .. } =
        Document::of_chat(messages.collect::<Result<_>>()?, &shared.trained, &shared.processor)?;

    let any_object = json!({"type": "object"});
    let is_as_trained = shared.answerer.is_as_trained(&example)?;
    let has_own_object =
        is_as_trained && shared.answerer.schema.as_ref().is_some_and(|schema| schema["type"] == "object");
    let schema = match &body.response_format {
        None => None,
        Some(ResponseFormat::Text) => Some(None),
        Some(ResponseFormat::JsonObject) => (!has_own_object).then_some(Some(&any_object)),
        Some(ResponseFormat::JsonSchema { json_schema }) => Some(Some(&json_schema.schema)),
        Some(ResponseFormat::StructuralTag { format }) => Some(Some(schema_after_space(format)?)),
    };
    if schema.flatten().is_some_and(|schema| schema.to_string().len() > MOST_SCHEMA_BYTES) {
        return Err(anyhow!("the schema is larger than the limit of 1 MiB").into());
    }
    let usual = [&shared.answerer.schema, &shared.answerer.answer_schema];
    let has_usual_schema = schema
        .flatten()
        .is_none_or(|schema| *schema == any_object || usual.iter().any(|usual| usual.as_ref() == Some(schema)));
    let overrides = Overrides { settings: &settings, schema, alternatives: body.top_logprobs.unwrap_or(0) };
    let mut request = shared.answerer.request_with(&example, &shared.processor, overrides)?;
    // The KV cache has room for any prompt within `max_length`, with the server's own limit of new tokens.
    let prompt_tokens = request.prompt.ids.len();
    request.max_new_tokens =
        request.max_new_tokens.min(shared.answerer.settings.new_tokens(0).max(shared.max_length - prompt_tokens));
    request.is_for_base = model == BASE_NAME;
    Ok((request, ReplyOptions { prompt_tokens, is_as_trained: is_as_trained && has_usual_schema, ..options }))
}

fn schema_after_space(format: &Value) -> Result<&Value> {
    let schema = &format["elements"][1]["json_schema"];
    let elements = json!([{"type": "const_string", "value": " "}, {"type": "json_schema", "json_schema": schema}]);
    let is_known = are_equal(format, &json!({"type": "sequence", "elements": elements}));
    ensure!(is_known, "vlft does not support this structural_tag; use json_schema");
    Ok(schema)
}

fn parse(bytes: &[u8]) -> Result<Body> {
    let separators = bytes.iter().filter(|byte| b",[{".contains(byte)).count();
    ensure!(separators <= MOST_VALUES, "the body has more than the limit of {MOST_VALUES} values");
    let json: Value = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .context("the body is not JSON")?;
    let body: Body = vlft_weights::files::parse(&json)?;
    let neutral = [
        ("n", json!(1)),
        ("frequency_penalty", json!(0)),
        ("presence_penalty", json!(0)),
        ("repetition_penalty", json!(1)),
        ("min_p", json!(0)),
        ("logit_bias", json!({})),
        ("tools", json!([])),
        ("functions", json!([])),
    ];
    for (key, value) in neutral {
        let given = body.others.get(key).filter(|given| !given.is_null());
        ensure!(given.is_none_or(|given| are_equal(given, &value)), "vlft does not support {key:?}; leave it out");
    }
    Ok(body)
}

impl Body {
    fn settings(&self, defaults: &GenerateSettings) -> Result<GenerateSettings> {
        let settings = GenerateSettings {
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens).or(defaults.max_new_tokens),
            temperature: self.temperature.unwrap_or(defaults.temperature),
            top_p: self.top_p.unwrap_or(defaults.top_p),
            top_k: self.top_k.map_or(defaults.top_k, |count| count.max(0) as usize),
            seed: self.seed.map_or(defaults.seed, |seed| seed as u64),
            ..defaults.clone()
        };
        ensure!(settings.max_new_tokens != Some(0), "max_tokens must be at least 1");
        ensure!(settings.temperature >= 0.0, "temperature must be 0 or more");
        ensure!((0.0..=1.0).contains(&settings.top_p), "top_p must be from 0 to 1");
        Ok(settings)
    }

    fn reply_options(&self, model: &'static str) -> Result<ReplyOptions> {
        let stops = self.stop.as_ref().map_or(&[][..], OneOrMany::all);
        let is_usable = |stop: &String| (1..=MOST_STOP_BYTES).contains(&stop.len());
        ensure!(
            stops.len() <= MOST_STOPS && stops.iter().all(is_usable),
            "stop takes up to {MOST_STOPS} strings of 1 to {MOST_STOP_BYTES} bytes"
        );
        let has_logprobs = self.logprobs.unwrap_or(false);
        let most = if has_logprobs { MOST_TOP_LOGPROBS } else { 0 };
        ensure!(
            self.top_logprobs.unwrap_or(0) <= most,
            "top_logprobs needs logprobs, and is at most {MOST_TOP_LOGPROBS}"
        );
        Ok(ReplyOptions {
            model,
            is_streamed: self.stream.unwrap_or(false),
            streams_usage: self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true)),
            has_logprobs,
            stops: stops.to_vec(),
            prompt_tokens: 0,
            is_as_trained: false,
        })
    }
}

impl Message {
    fn parse(self) -> Result<ChatMessage> {
        let role = match self.role.as_str() {
            "system" | "developer" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => bail!("the role must be \"system\", \"user\" or \"assistant\""),
        };
        let content = match self.content {
            Value::String(text) => vec![ChatPart::Text(text)],
            Value::Array(parts) => parts.iter().map(part).collect::<Result<_>>()?,
            _ => bail!("the content must be a string or a list of parts"),
        };
        Ok(ChatMessage { role, content })
    }
}

fn part(part: &Value) -> Result<ChatPart> {
    match part["type"].as_str() {
        Some("text") => Ok(ChatPart::Text(part["text"].as_str().context("a text part has no \"text\"")?.to_owned())),
        Some("image_url") => {
            let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
            ChatPart::of_data_url(url.context("an image part has no \"url\"")?)
        }
        Some("file") => {
            ChatPart::of_data_url(part["file"]["file_data"].as_str().context("a file part has no \"file_data\"")?)
        }
        _ => bail!("a part's type must be \"text\", \"image_url\" or \"file\""),
    }
}
