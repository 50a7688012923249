//! The JSON Schema that answers must follow: from a file, or inferred from the training answers.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use vlft_data::answer::split_reasoning;
use vlft_data::{Dataset, Processor, text};
use vlft_weights::files;

use crate::config::SchemaSource;

/// With more keys than this in one place, they come from the documents, and any key is allowed there.
const MOST_KEYS: usize = 200;
const MOST_BYTES: u64 = 1 << 20;

/// `None` unless `source` is a file.
pub(crate) fn read(source: Option<&SchemaSource>) -> Result<Option<Value>> {
    let Some(SchemaSource::File(path)) = source else { return Ok(None) };
    let name = path.display();
    let read = || {
        ensure!(path.metadata().map_or(0, |file| file.len()) <= MOST_BYTES, "{name} is larger than the limit of 1 MiB");
        let text = text::decode(&files::read(path)?).with_context(|| name.to_string())?;
        serde_json::from_str(&text).with_context(|| format!("{name} is not JSON"))
    };
    read().map(Some).context("generate.schema must be \"none\", \"auto\" or a JSON Schema file")
}

/// Decoding writes an object's keys in the order of its `properties`, and a model that is forced out of the order that
/// it has learnt answers badly. So each takes the order of the object in `trained` that shares the most keys with it.
pub(crate) fn in_trained_order(schema: &Value, trained: Option<&Value>) -> Value {
    let mut orders = Vec::new();
    visit_properties(&mut trained.cloned().unwrap_or_default(), &mut |keys| {
        orders.push(Vec::from_iter(keys.keys().cloned()))
    });
    let mut schema = schema.clone();
    visit_properties(&mut schema, &mut |properties| {
        let shared = |order: &&Vec<String>| order.iter().filter(|key| properties.contains_key(*key)).count();
        let Some(order) = orders.iter().max_by_key(shared) else { return };
        let mut members = Vec::from_iter(std::mem::take(properties));
        members.sort_by_cached_key(|(key, _)| order.iter().position(|known| known == key).unwrap_or(order.len()));
        properties.extend(members);
    });
    schema
}

fn visit_properties(schema: &mut Value, visit: &mut impl FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| visit_properties(item, visit)),
        Value::Object(members) => {
            members.get_mut("properties").and_then(Value::as_object_mut).into_iter().for_each(&mut *visit);
            members.values_mut().for_each(|member| visit_properties(member, visit));
        }
        _ => {}
    }
}

/// `None` unless every answer is a JSON object or list. The schema has their keys and types, and none of their values.
pub(crate) fn infer(dataset: &Dataset, processor: &Processor) -> Result<Option<Value>> {
    let may_reason = processor.opens_reasoning() || processor.reasoning_tokens().is_some();
    let mut shape = Shape::default();
    for example in &dataset.examples {
        let answer = example.answer()?;
        match serde_json::from_str(if may_reason { split_reasoning(&answer).1 } else { &answer }) {
            Ok(answer @ (Value::Object(_) | Value::Array(_))) => shape.add(&answer),
            _ => return Ok(None),
        }
    }
    Ok((shape.count > 0).then(|| shape.schema()))
}

/// All the values that stand in one place of the answers.
#[derive(Default)]
struct Shape {
    count: usize,
    types: BTreeSet<&'static str>,
    items: Option<Box<Self>>,
    objects: usize,
    members: Vec<(String, Self)>,
    /// Pairs of `members` that some object has one right after the other.
    neighbours: BTreeSet<(usize, usize)>,
}

impl Shape {
    fn add(&mut self, value: &Value) {
        self.count += 1;
        self.types.insert(match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        });
        value.as_array().into_iter().flatten().for_each(|item| self.items.get_or_insert_default().add(item));
        let Some(object) = value.as_object() else { return };
        self.objects += 1;
        let mut previous = None;
        for (key, value) in object {
            let at = self.members.iter().position(|(known, _)| known == key).unwrap_or(self.members.len());
            if at > MOST_KEYS {
                return;
            }
            self.members.extend((at == self.members.len()).then(|| (key.clone(), Self::default())));
            self.members[at].1.add(value);
            self.neighbours.extend(previous.replace(at).map(|previous| (previous, at)));
        }
    }

    /// An order of the members that every object keeps, if there is one. Decoding allows no other.
    fn order(&self) -> Option<Vec<usize>> {
        let mut earlier = HashMap::<usize, Vec<usize>>::new();
        self.neighbours.iter().for_each(|&(first, second)| earlier.entry(second).or_default().push(first));
        let mut order = Vec::new();
        while order.len() < self.members.len() {
            let is_ready = |at: &usize| earlier.get(at).into_iter().flatten().all(|first| order.contains(first));
            order.push((0..self.members.len()).filter(|at| !order.contains(at)).find(is_ready)?);
        }
        Some(order)
    }

    fn schema(&self) -> Value {
        let mut schema = match &Vec::from_iter(self.types.iter().copied())[..] {
            // A field that was always null may be anything once it is filled.
            ["null"] => return json!({}),
            [only] => json!({"type": only}),
            several => json!({"type": several}),
        };
        if let Some(items) = &self.items {
            schema["items"] = items.schema();
        }
        // Where most keys are in a single answer, a new document will have new ones.
        let singles = self.members.iter().filter(|(_, member)| member.count == 1 && self.objects > 1).count();
        let has_own_keys = (1..=MOST_KEYS).contains(&self.members.len()) && 2 * singles <= self.members.len();
        if let Some(order) = self.order().filter(|_| has_own_keys) {
            let members = order.iter().map(|&at| &self.members[at]);
            let required =
                members.clone().filter(|(_, member)| member.count == self.objects).map(|(key, _)| key.clone());
            schema["properties"] = Map::from_iter(members.map(|(key, member)| (key.clone(), member.schema()))).into();
            schema["required"] = required.collect();
            schema["additionalProperties"] = false.into();
        }
        schema
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn inferred(answers: &[Value]) -> Value {
        let mut shape = Shape::default();
        answers.iter().for_each(|answer| shape.add(answer));
        shape.schema()
    }

    #[test]
    fn keys_keep_their_order_and_types_are_joined() {
        let schema = inferred(&[
            json!({"to": "A", "items": [], "note": null}),
            json!({"to": null, "po": 7, "items": [{"n": 1}, {"n": 2.5}], "note": null}),
        ]);
        let item = json!({"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"], "additionalProperties": false});
        let properties = json!({"to": {"type": ["null", "string"]}, "po": {"type": "number"}, "items": {"type": "array", "items": item}, "note": {}});
        assert_eq!(schema["properties"].to_string(), properties.to_string());
        assert_eq!(schema["required"], json!(["to", "items", "note"]));
    }

    #[test]
    fn a_given_schema_takes_the_trained_order() {
        let trained = inferred(&[json!({"to": "A", "items": [{"n": 1, "a": 1}], "date": "B"})]);
        let of = |keys: &[&str]| json!({"properties": Map::from_iter(keys.iter().map(|&key| (key.into(), json!({}))))});
        let given = json!({"$defs": {"item": of(&["a", "n"])}, "anyOf": [of(&["date", "new", "to"])]});
        let expected = json!({"$defs": {"item": of(&["n", "a"])}, "anyOf": [of(&["to", "date", "new"])]});
        assert_eq!(in_trained_order(&given, Some(&trained)).to_string(), expected.to_string());
    }

    #[test]
    fn keys_without_one_order_or_from_the_documents_stay_free() {
        assert_eq!(inferred(&[json!({"a": 1, "b": 1}), json!({"b": 1, "a": 1})]), json!({"type": "object"}));
        assert_eq!(inferred(&[json!({"Tea": 1, "Milk": 1}), json!({"Milk": 1, "Rice": 1})]), json!({"type": "object"}));
    }
}
