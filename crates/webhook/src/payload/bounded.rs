//! JSON parsing in bounded memory. A `Value` uses about 70 bytes for each `0,`, so 25 MB could become a gigabyte.

use std::cell::Cell;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// After this many values, further array items are skipped.
const MAX_VALUES: usize = 150_000;

/// Returns the value, and whether any part of it was skipped.
pub fn parse_json(json: &str) -> serde_json::Result<(Value, bool)> {
    parse_with_limit(json, MAX_VALUES)
}

fn parse_with_limit(json: &str, array_limit: usize) -> serde_json::Result<(Value, bool)> {
    let counter = ValueCounter { array_limit, object_limit: array_limit + array_limit / 3, ..ValueCounter::default() };
    let mut parser = serde_json::Deserializer::from_str(json);
    let value = (&counter).deserialize(&mut parser)?;
    parser.end()?;
    Ok((value, counter.has_skipped.get()))
}

#[derive(Default)]
struct ValueCounter {
    array_limit: usize,
    /// Higher than `array_limit`, since the subject of a payload often follows its longest array.
    object_limit: usize,
    value_count: Cell<usize>,
    has_skipped: Cell<bool>,
}

impl<'de> DeserializeSeed<'de> for &ValueCounter {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        self.value_count.update(|value_count| value_count + 1);
        deserializer.deserialize_any(self)
    }
}

macro_rules! visit_scalars {
    ($($visit:ident: $scalar:ty),*) => {$(
        fn $visit<E>(self, scalar: $scalar) -> Result<Value, E> {
            Ok(scalar.into())
        }
    )*};
}

impl<'de> Visitor<'de> for &ValueCounter {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut array: S) -> Result<Value, S::Error> {
        let mut items = Vec::new();
        while self.value_count.get() < self.array_limit {
            let Some(item) = array.next_element_seed(self)? else { return Ok(items.into()) };
            items.push(item);
        }
        while array.next_element::<IgnoredAny>()?.is_some() {
            self.has_skipped.set(true);
        }
        Ok(items.into())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut object: M) -> Result<Value, M::Error> {
        let mut members = Map::new();
        while self.value_count.get() < self.object_limit {
            let Some(key) = object.next_key()? else { return Ok(members.into()) };
            members.insert(key, object.next_value_seed(self)?);
        }
        while object.next_entry::<IgnoredAny, IgnoredAny>()?.is_some() {
            self.has_skipped.set(true);
        }
        Ok(members.into())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn arbitrary_json() -> impl Strategy<Value = Value> {
        let scalars = vec![json!(null), json!(true), json!(i64::MIN), json!(u64::MAX), json!(0.5), json!("é\"\\🙂\n")];
        prop::sample::select(scalars).prop_recursive(5, 80, 8, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..8).prop_map(Value::from),
                prop::collection::vec(("[a-f]{0,2}", inner), 0..8).prop_map(Value::from_iter),
            ]
        })
    }

    fn count_values(value: &Value) -> usize {
        1 + match value {
            Value::Array(items) => items.iter().map(count_values).sum(),
            Value::Object(members) => members.values().map(count_values).sum(),
            _ => 0,
        }
    }

    /// Whether `truncated` equals `original` with trailing items and members removed.
    fn is_prefix(truncated: &Value, original: &Value) -> bool {
        match (truncated, original) {
            (Value::Array(truncated), Value::Array(original)) => {
                truncated.len() <= original.len()
                    && truncated.iter().zip(original).all(|(truncated, original)| is_prefix(truncated, original))
            }
            (Value::Object(truncated), Value::Object(original)) => {
                truncated.len() <= original.len()
                    && truncated.iter().zip(original).all(|(a, b)| a.0 == b.0 && is_prefix(a.1, b.1))
            }
            _ => truncated == original,
        }
    }

    proptest! {
        #![proptest_config(crate::proptest_config::make_seeded_config())]

        #[test]
        fn parse_returns_prefix_and_reports_truncation(original in arbitrary_json(), limit in 3..60usize) {
            let (truncated, is_truncated) = parse_with_limit(&original.to_string(), limit).unwrap();
            prop_assert!(is_prefix(&truncated, &original));
            prop_assert_eq!(is_truncated, truncated != original);
            prop_assert!((count_values(&original).min(limit)..=limit + limit / 3).contains(&count_values(&truncated)));
        }

        #[test]
        fn parse_rejects_invalid_json_in_skipped_values(
            original in arbitrary_json(),
            index in any::<prop::sample::Index>(),
            replacement in r#"[\[\]{},:"x]?"#,
            limit in 3..60usize,
        ) {
            let mut json = original.to_string();
            let index = json.floor_char_boundary(index.index(json.len()));
            json.replace_range(index..json.ceil_char_boundary(index + 1), &replacement);
            prop_assert_eq!(parse_with_limit(&json, limit).is_ok(), serde_json::from_str::<Value>(&json).is_ok(), "{}", json);
        }
    }
}
