//! Two sets of answers, compared example by example.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::intervals::Tally;
use super::{Difference, Metric, Prediction};

/// Pairs the answers about the same images that have the same expected answer, in any order.
pub(crate) fn shared<'a>(a: &'a [Prediction], b: &'a [Prediction]) -> Vec<[&'a Prediction; 2]> {
    let has_digests = a.iter().chain(b).all(|prediction| !prediction.document.is_empty());
    let key = |prediction: &'a Prediction| {
        let name = |path: &'a String| path.rsplit('/').next().unwrap_or(path);
        let subject = match &prediction.images[..] {
            _ if has_digests => vec![prediction.document.as_str()],
            [] => vec![name(&prediction.place)],
            images => images.iter().map(name).collect(),
        };
        (subject, prediction.texts()[0])
    };
    let mut unpaired = HashMap::<_, VecDeque<_>>::new();
    b.iter().for_each(|prediction| unpaired.entry(key(prediction)).or_default().push_back(prediction));
    a.iter().filter_map(|prediction| Some([prediction, unpaired.get_mut(&key(prediction))?.pop_front()?])).collect()
}

pub(crate) fn differences(pairs: &[[&Prediction; 2]]) -> BTreeMap<Metric, Difference> {
    let mut by_document = BTreeMap::<Metric, BTreeMap<&str, [Tally; 2]>>::new();
    for pair in pairs {
        for (side, prediction) in pair.iter().enumerate() {
            for (metric, tally) in prediction.tallies() {
                by_document.entry(metric).or_default().entry(pair[0].document_key()).or_default()[side] += tally;
            }
        }
    }
    let difference = |documents: BTreeMap<_, _>| Difference::of(documents.into_values().collect());
    by_document.into_iter().map(|(metric, documents)| (metric, difference(documents))).collect()
}
