//! What tells one release of a model from another: how it is quantized, and for which framework.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::LogicalWeight;
use crate::formats::Encoding;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packaging {
    /// Of the quantized weights, such as "awq int4".
    pub formats: BTreeSet<String>,
    /// It has MLX's quantization, convolutions or stacks of experts, which no other framework reads.
    pub for_mlx: bool,
}

impl Packaging {
    pub(crate) fn of<'a>(weights: impl Iterator<Item = &'a LogicalWeight>) -> Self {
        let mut packaging = Self::default();
        for LogicalWeight { name, format, encoding, .. } in weights {
            packaging.formats.extend(format.layout.is_quantized().then(|| format.to_string()));
            packaging.for_mlx |= format.packing == Some("mlx")
                || matches!(encoding, Encoding::ChannelsLast)
                || [".switch_mlp.", ".switch_glu."].iter().any(|stack| name.contains(stack));
        }
        packaging
    }
}

impl fmt::Display for Packaging {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.formats.is_empty() {
            return f.write_str("unquantized weights");
        }
        write!(f, "weights in {}", Vec::from_iter(self.formats.iter().map(String::as_str)).join(" and "))
    }
}
