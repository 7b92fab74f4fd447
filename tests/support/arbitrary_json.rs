//! A proptest strategy for the parsers of untyped JSON. The unit tests of several crates include this file.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

/// Generates objects whose keys are among `keys`, and whose strings are among `words` or arbitrary. Both lists are
/// separated by whitespace. Any key may have a value of any type.
pub fn generate_object(keys: &'static str, words: &'static str) -> impl Strategy<Value = Value> {
    let select_word = |list: &'static str| select(list.split_whitespace().collect::<Vec<_>>());
    let leaf = prop_oneof![
        4 => select_word(words).prop_map(Value::from),
        1 => "[ -~\né結🙂]{0,12}".prop_map(Value::from),
        2 => select(vec![json!(null), json!(true), json!(0), json!(1), json!(2), json!(-1), json!(0.5), json!(u64::MAX)]),
    ];
    // The key `type` selects the code path in most formats, so every object has it.
    let make_object = move |value: BoxedStrategy<Value>| {
        (select_word(words), prop::collection::vec((select_word(keys), value), 0..8))
            .prop_map(|(kind, members)| Value::from_iter([("type", kind.into())].into_iter().chain(members)))
    };
    let value = leaf.prop_recursive(4, 64, 4, move |value| {
        prop_oneof![make_object(value.clone()), prop::collection::vec(make_object(value), 0..3).prop_map(Value::from)]
    });
    make_object(value.boxed())
}
