//! The config's values that are not plain numbers or strings.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vlft_ops::Dtype;
use vlft_weights::Quantization;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Quantize {
    #[default]
    Auto,
    None,
    Nf4,
}

impl Quantize {
    /// The quantizations that the memory plan may try, in order of preference.
    pub(crate) fn candidates(self) -> &'static [Quantization] {
        match self {
            Self::Auto => &[Quantization::None, Quantization::Nf4],
            Self::None => &[Quantization::None],
            Self::Nf4 => &[Quantization::Nf4],
        }
    }

    pub(crate) fn or(self, other: Self) -> Self {
        if self == Self::Auto { other } else { self }
    }
}

impl From<Quantization> for Quantize {
    fn from(quantization: Quantization) -> Self {
        match quantization {
            Quantization::None => Self::None,
            Quantization::Nf4 => Self::Nf4,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Precision {
    #[default]
    Auto,
    Bf16,
    F32,
}

impl Precision {
    pub(crate) fn dtype(self) -> Option<Dtype> {
        match self {
            Self::Auto => None,
            Self::Bf16 => Some(Dtype::Bf16),
            Self::F32 => Some(Dtype::F32),
        }
    }
}

impl From<Dtype> for Precision {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::Bf16 => Self::Bf16,
            Dtype::F32 => Self::F32,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Schedule {
    #[default]
    Cosine,
    Linear,
    Constant,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) enum Device {
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

impl TryFrom<String> for Device {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match name.as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (name.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda))
                .ok_or_else(|| format!("{name:?} is not \"auto\", \"cpu\", \"cuda\" or \"cuda:N\"")),
        }
    }
}

impl From<Device> for String {
    fn from(device: Device) -> Self {
        match device {
            Device::Auto => "auto".into(),
            Device::Cpu => "cpu".into(),
            Device::Cuda(number) => format!("cuda:{number}"),
        }
    }
}

/// Written as "none", "auto" or a file's path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub(crate) enum SchemaSource {
    None,
    Auto,
    File(PathBuf),
}

impl From<String> for SchemaSource {
    fn from(text: String) -> Self {
        match text.trim().to_lowercase().as_str() {
            "none" => Self::None,
            "auto" => Self::Auto,
            _ => Self::File(text.into()),
        }
    }
}

impl From<SchemaSource> for String {
    fn from(source: SchemaSource) -> Self {
        match source {
            SchemaSource::None => "none".into(),
            SchemaSource::Auto => "auto".into(),
            SchemaSource::File(path) => path.to_string_lossy().into_owned(),
        }
    }
}

/// Written as "auto", true or false.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub(crate) enum When {
    #[default]
    Auto,
    Always,
    Never,
}

impl TryFrom<Value> for When {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let known = [Self::Auto, Self::Always, Self::Never].into_iter().find(|&known| Value::from(known) == value);
        known.ok_or_else(|| format!("{value} is not \"auto\", true or false"))
    }
}

impl From<When> for Value {
    fn from(when: When) -> Self {
        if when == When::Auto { "auto".into() } else { (when == When::Always).into() }
    }
}

/// A string, or a list of strings. It is stored in the form in which it was written.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, try_from = "Value", bound(deserialize = "T: DeserializeOwned"))]
pub(crate) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub(crate) fn all(&self) -> &[T] {
        match self {
            Self::One(one) => std::slice::from_ref(one),
            Self::Many(many) => many,
        }
    }

    pub(crate) fn all_mut(&mut self) -> &mut [T] {
        match self {
            Self::One(one) => std::slice::from_mut(one),
            Self::Many(many) => many,
        }
    }
}

impl<T: DeserializeOwned> TryFrom<Value> for OneOrMany<T> {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let parsed = T::deserialize(&value).map(Self::One).or_else(|_| Vec::deserialize(&value).map(Self::Many));
        parsed.map_err(|_| format!("{value} is not a string, or a list of strings"))
    }
}

/// What several ranks divide among themselves: a step's examples, or the model's layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Parallel {
    #[default]
    Data,
    Pipeline,
}

/// Which step's adapter is a run's result: the last, or the best on the held-out examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Select {
    Last,
    Loss,
    Accuracy,
}

/// A size with its unit, such as "20GiB" or "1.5 TB".
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct ByteSize {
    text: String,
    pub(crate) bytes: usize,
}

impl TryFrom<String> for ByteSize {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let lower = text.to_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        let mut units = ["", "k", "m", "g", "t"].into_iter().zip(0..).flat_map(|(prefix, power)| {
            [("b", 1000f64), ("ib", 1024f64)].map(|(end, base)| (format!("{prefix}{end}"), base.powi(power)))
        });
        match (number.trim().parse::<f64>(), units.find(|(name, _)| name == unit.trim())) {
            (Ok(number), Some((_, size))) if number > 0.0 => Ok(Self { bytes: (number * size) as usize, text }),
            _ => Err(format!("{text:?} is not a size with a unit, such as \"20GiB\" or \"128GB\"")),
        }
    }
}

impl From<ByteSize> for String {
    fn from(size: ByteSize) -> Self {
        size.text
    }
}
