//! Where a stored weight lies in the tensors that transformers has in memory, which fuse all of a layer's experts.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    /// The tensor that it is, or is a part of.
    pub name: String,
    /// Set if it is only this expert's matrix.
    pub expert: Option<usize>,
    /// Set if it is only the first (gate) or the second (up) half of each matrix's outputs.
    pub half: Option<usize>,
}

impl Place {
    /// The prefix of `name` stays as it is.
    pub fn of(name: &str) -> Self {
        Self::among_experts(name).unwrap_or_else(|| Self { name: name.to_owned(), expert: None, half: None })
    }

    fn among_experts(name: &str) -> Option<Self> {
        let (layer, rest) = name.rsplit_once(".experts.").or_else(|| name.rsplit_once(".switch_mlp."))?;
        let rest = rest.strip_suffix(".weight").unwrap_or(rest);
        let (matrix, expert) = match rest.split_once('.') {
            None => (rest, None),
            // ModelOpt has put the number last.
            Some((first, second)) => match first.parse() {
                Ok(expert) => (second, Some(expert)),
                Err(_) => (first, Some(second.parse().ok()?)),
            },
        };
        let (fused, half) = match matrix {
            "gate_proj" => ("gate_up_proj", Some(0)),
            "up_proj" => ("gate_up_proj", Some(1)),
            "gate_up_proj" | "down_proj" => (matrix, None),
            _ => return None,
        };
        Some(Self { name: format!("{layer}.experts.{fused}"), expert, half })
    }

    pub fn is_whole(&self) -> bool {
        self.expert.is_none() && self.half.is_none()
    }
}
