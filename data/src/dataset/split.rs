//! Holds examples out by their content, and remembers which have been trained on.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use crate::{Dataset, Example, random};

/// A set of hashes of examples and their images. It tells whether an example was seen, without storing any data.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Digests(BTreeSet<String>);

fn shortened(digest: &[u8; 32]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|at| digest[at]))
}

fn in_hex(digest: u64) -> String {
    format!("{digest:016x}")
}

impl Example {
    /// The hash of the images and the question. Correcting the answer does not change it.
    pub(crate) fn question_digest(&self) -> u64 {
        self.digest_with_images(self.texts.question)
    }

    /// The hash of the images and the answer. Text-only examples have none: they may share an answer and be unrelated.
    fn answer_digest(&self) -> Option<u64> {
        (!self.images.is_empty()).then(|| self.digest_with_images(self.texts.answer))
    }

    fn digest_with_images(&self, text: blake3::Hash) -> u64 {
        let mut hasher = blake3::Hasher::new_keyed(text.as_bytes());
        self.images.iter().for_each(|image| _ = hasher.update(&image.digest));
        shortened(hasher.finalize().as_bytes())
    }

    /// The hashes of what the example is about: each of its images, or, without images, its first question.
    fn subjects(&self) -> Vec<u64> {
        match &self.images[..] {
            [] => vec![self.digest_with_images(self.texts.opening)],
            images => images.iter().map(|image| shortened(&image.digest)).collect(),
        }
    }

    /// Names what the example is about, wherever its files lie. Questions about the same images share it.
    pub fn document_digest(&self) -> String {
        in_hex(random::hash(&self.subjects()))
    }

    fn content_digests(&self) -> Vec<u64> {
        [self.question_digest()].into_iter().chain(self.answer_digest()).collect()
    }

    /// Whether both have the same images, and the same question or the same answer.
    pub fn is_like(&self, other: &Self) -> bool {
        self.question_digest() == other.question_digest()
            || self.answer_digest().is_some_and(|digest| other.answer_digest() == Some(digest))
    }
}

impl Digests {
    pub fn with(mut self, dataset: &Dataset) -> Self {
        let digests = dataset.examples.iter().flat_map(|example| [example.subjects(), example.content_digests()]);
        self.0.extend(digests.flatten().map(in_hex));
        self
    }

    pub fn and(mut self, other: Self) -> Self {
        self.0.extend(other.0);
        self
    }

    /// Whether the set has an example with the same images and the same question.
    pub fn has_question(&self, example: &Example) -> bool {
        self.0.contains(&in_hex(example.question_digest()))
    }

    /// Whether the set has an example with the same images, and the same question or the same answer.
    pub fn has_example(&self, example: &Example) -> bool {
        example.content_digests().into_iter().any(|digest| self.0.contains(&in_hex(digest)))
    }

    /// Whether the set has all of the example's images or, if the example has none, its first question.
    pub fn covers(&self, example: &Example) -> bool {
        example.subjects().into_iter().all(|digest| self.0.contains(&in_hex(digest)))
    }
}

/// The indices of examples that must stay on one side of the split. A group's key is its least digest.
type Groups = BTreeMap<u64, Vec<usize>>;

impl Dataset {
    /// Returns the training examples and a held-out `share`, both in file order. Nothing `trained_on` is held out.
    ///
    /// Examples that share an image stay together, so the share may be missed. If shared images join all examples
    /// into one group, only those that also have the same question or answer stay together.
    pub fn split(&self, share: f64, seed: u64, trained_on: &Digests) -> (Self, Self) {
        let is_small = |group: &Vec<usize>| 2 * group.len() <= self.len().max(2);
        let by_image = self.groups(Example::subjects);
        let (groups, is_trained): (_, fn(&Digests, &Example) -> bool) = match by_image.values().any(is_small) {
            true => (by_image, Digests::covers),
            false => (self.groups(Example::content_digests), Digests::has_example),
        };
        let mut groups = Vec::from_iter(groups);
        groups.retain(|(_, group)| !group.iter().any(|&index| is_trained(trained_on, &self.examples[index])));
        let key = random::key(seed, "split");
        groups.sort_by_key(|&(digest, _)| random::hash(&[key, digest]));

        let count = self.share_count(share);
        let mut held_out = BTreeSet::new();
        for (_, group) in &groups {
            if held_out.len() + group.len() <= count {
                held_out.extend(group);
            }
        }
        if held_out.is_empty() && count > 0 {
            let smallest = groups.iter().map(|(_, group)| group).min_by_key(|group| group.len());
            held_out.extend(smallest.filter(|group| is_small(group)).into_iter().flatten());
        }
        self.partition(&held_out)
    }

    /// The split of format version 1, which shuffles positions in the file and ignores the content.
    pub fn split_by_line(&self, share: f64, seed: u64) -> (Self, Self) {
        let order = random::permutation(self.len(), random::key(seed, "split"));
        self.partition(&order.into_iter().take(self.share_count(share)).collect())
    }

    /// The number of examples in `share` of the data set, rounded up.
    pub fn share_count(&self, share: f64) -> usize {
        // Without the margin, 0.07 of 100 would be 8.
        ((self.len() as f64 * share - 1e-9).ceil() as usize).max(usize::from(share > 0.0))
    }

    fn partition(&self, held_out: &BTreeSet<usize>) -> (Self, Self) {
        let side = |is_held_out: bool| {
            let indices = (0..self.len()).filter(|index| held_out.contains(index) == is_held_out);
            indices.map(|index| self.examples[index].clone()).collect()
        };
        (side(false), side(true))
    }

    /// Groups the examples that have any of their `digests` in common. Each example must have at least one.
    fn groups(&self, digests: impl Fn(&Example) -> Vec<u64>) -> Groups {
        /// Union-find, where a set's root is its least digest.
        fn root(parents: &mut HashMap<u64, u64>, digest: u64) -> u64 {
            let path: Vec<_> = std::iter::successors(Some(digest), |child| parents.get(child).copied()).collect();
            let (&root, below) = path.split_last().expect("a path has its start");
            parents.extend(below.iter().map(|&member| (member, root)));
            root
        }

        let all: Vec<_> = self.examples.iter().map(|example| digests(example)).collect();
        let mut parents = HashMap::new();
        for pair in all.iter().flat_map(|digests| digests.windows(2)) {
            let [first, second] = [pair[0], pair[1]].map(|digest| root(&mut parents, digest));
            parents.extend((first != second).then_some((first.max(second), first.min(second))));
        }
        let mut groups = Groups::new();
        for (index, digests) in all.iter().enumerate() {
            groups.entry(root(&mut parents, digests[0])).or_default().push(index);
        }
        groups
    }
}
