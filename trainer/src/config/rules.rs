//! The range of each key's value.

use vlft_data::image::MOST_VIEWS;
use vlft_data::text;

use super::sections::Settings;
use super::values::{Select, When};

/// A key, whether its value is valid, and the words that complete the error "KEY must be ...".
type Rule = (&'static str, bool, &'static str);
const COUNT: &str = "at least 1";
const FINITE: &str = "a finite number, 0 or more";
const NO_EMPTY_LIST: &str = "left out, rather than be an empty list";
const SHARE: &str = "at least 0 and below 1";

pub(super) fn first_broken(
    Settings { model, data, lora, train, generate }: &Settings,
    needs_data: bool,
) -> Option<Rule> {
    let is_finite = |value: f64| (0.0..f64::INFINITY).contains(&value);
    let is_length = |tokens| (1..=1 << 20).contains(&tokens);
    let has_validation = data.validation.is_some() || data.validation_split > 0.0;
    let can_select = has_validation || train.select.is_none_or(|select| select == Select::Last);
    let lacks_scores = train.generate == When::Never && train.select == Some(Select::Accuracy);
    let has_two_layouts =
        data.messages_column.is_some() && (data.prompt_column.is_some() || data.answer_column.is_some());
    let knows_encoding = data.encoding.as_deref().is_none_or(text::is_encoding);
    let is_switch = train.feature_cache.as_ref().is_some_and(|path| matches!(path.to_str(), Some("true" | "false")));
    let rules = [
        ("model.id", !model.id.is_empty(), "set, to a Hugging Face id or a folder"),
        ("lora.rank", lora.rank.is_none_or(|rank| (1..=4096).contains(&rank)), "from 1 to 4096"),
        ("lora.alpha", lora.alpha.is_none_or(|alpha| alpha > 0.0 && is_finite(alpha)), "a finite number above 0"),
        ("lora.dropout", (0.0..1.0).contains(&lora.dropout), SHARE),
        ("train.epochs", train.epochs > 0, COUNT),
        ("train.max_steps", train.max_steps != Some(0), COUNT),
        ("train.batch_size", train.batch_size > 0, COUNT),
        ("train.gradient_accumulation", train.gradient_accumulation > 0, COUNT),
        ("train.learning_rate", is_finite(train.learning_rate), FINITE),
        ("train.weight_decay", is_finite(train.weight_decay), FINITE),
        ("train.max_grad_norm", is_finite(train.max_grad_norm), "a finite number, or 0 for no clipping"),
        ("train.feature_cache", !is_switch, "a folder; the key for true or false is train.cache_features"),
        ("train.generate_examples", train.generate_examples > 0, COUNT),
        ("train.patience", train.patience != Some(0), COUNT),
        ("train.generate", !lacks_scores, "true or \"auto\" to select by accuracy"),
        ("train.select", can_select, "\"last\" without validation data"),
        ("train.patience", has_validation || train.patience.is_none(), "left out without validation data"),
        ("data.train", data.has_train() || !needs_data, "set, to a data file or folder, or to a list of them"),
        ("data.validation", data.validation.as_ref().is_none_or(|files| !files.all().is_empty()), NO_EMPTY_LIST),
        ("data.answer_column", data.answer_column.as_ref().is_none_or(|names| !names.all().is_empty()), NO_EMPTY_LIST),
        ("data.messages_column", !has_two_layouts, "left out where a prompt or answer column is named"),
        ("data.encoding", knows_encoding, "a name such as \"windows-1251\" or \"shift_jis\""),
        ("data.validation_split", (0.0..1.0).contains(&data.validation_split), SHARE),
        ("data.max_length", data.max_length > 0, COUNT),
        ("data.augment", data.augment <= 1000, "from 0 to 1000"),
        ("data.max_pixels", data.max_pixels != Some(0), COUNT),
        ("data.longest_edge", data.longest_edge != Some(0), COUNT),
        ("data.max_image_tokens", data.max_image_tokens != Some(0), COUNT),
        ("generate.max_new_tokens", generate.max_new_tokens.is_none_or(is_length), "from 1 to 1048576"),
        ("generate.batch_size", generate.batch_size > 0, COUNT),
        ("generate.views", generate.views.is_none_or(|views| (1..=MOST_VIEWS).contains(&views)), "from 1 to 9"),
        ("generate.temperature", is_finite(generate.temperature), FINITE),
        ("generate.top_p", generate.top_p > 0.0 && generate.top_p <= 1.0, "above 0 and at most 1"),
    ];
    rules.into_iter().find(|(_, is_valid, _)| !is_valid)
}
