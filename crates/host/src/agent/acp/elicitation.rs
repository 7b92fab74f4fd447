//! Answers `elicitation/create`: each field of the form becomes a question.

use serde_json::{Map, Value, json};
use sluice_types::extension::{Question, QuestionOption, QuestionsResponse, RequestBody};

use crate::agent::interface::SessionReporter;

const BOOLEAN_CHOICES: [(&str, bool); 2] = [("Yes", true), ("No", false)];

/// The form is read as JSON, because the library's types do not keep the order of its fields.
pub async fn answer_form(reporter: &SessionReporter, request: &Value) -> Value {
    let schema = &request["requestedSchema"];
    let is_required = |name: &str| schema["required"].as_array().is_some_and(|names| names.iter().any(|it| it == name));
    // Agents add an optional text field to each choice, for a note.
    let fields = schema["properties"].as_object().into_iter().flatten();
    let fields: Vec<_> = fields.filter(|(name, field)| is_required(name) || !list_choices(field).is_empty()).collect();
    if fields.is_empty() {
        return json!({ "action": "decline" });
    }
    let questions: Vec<_> =
        fields.iter().map(|(name, field)| build_question(&request["message"], name, field)).collect();
    let response = reporter.send_request::<QuestionsResponse>(RequestBody::Questions(questions.clone())).await;
    let Some(answers) = response.and_then(|response| response.answers) else { return json!({ "action": "cancel" }) };
    let content: Map<_, _> = (fields.iter().zip(&questions))
        .filter_map(|((name, field), question)| {
            Some(((*name).clone(), parse_answer(field, answers.get(&question.question)?)))
        })
        .collect();
    json!({ "action": "accept", "content": content })
}

fn build_question(message: &Value, name: &str, field: &Value) -> Question {
    let mut lines: Vec<_> = [&field["title"], &field["description"]].into_iter().filter_map(Value::as_str).collect();
    lines.extend(lines.is_empty().then_some(name));
    lines.splice(..0, message.as_str());
    lines.dedup();
    let options = list_choices(field).into_iter().map(|(option, _)| option).collect();
    Question { question: lines.join("\n"), options, is_multi_select: field["type"] == "array" }
}

/// Returns each choice of `field` with its value.
fn list_choices(field: &Value) -> Vec<(QuestionOption, Value)> {
    let create_option =
        |label: &str, description: &str| QuestionOption { label: label.into(), description: description.into() };
    if field["type"] == "boolean" {
        return BOOLEAN_CHOICES.map(|(label, value)| (create_option(label, ""), value.into())).into();
    }
    let field = field.get("items").unwrap_or(field);
    let parse_choice = |choice: &Value| {
        let value = choice.get("const").unwrap_or(choice);
        let label = choice["title"].as_str().or(value.as_str())?;
        Some((create_option(label, choice["description"].as_str().unwrap_or_default()), value.clone()))
    };
    ["enum", "oneOf", "anyOf"]
        .into_iter()
        .filter_map(|key| field[key].as_array())
        .flatten()
        .filter_map(parse_choice)
        .collect()
}

/// `answer` is a label, several labels that are separated by a comma and a space, or typed text.
fn parse_answer(field: &Value, answer: &str) -> Value {
    let mut choices = list_choices(field).into_iter();
    match field["type"].as_str() {
        Some("array") => {
            let is_selected = |label: &str| format!(", {answer}, ").contains(&format!(", {label}, "));
            let values: Vec<_> =
                choices.filter(|(option, _)| is_selected(&option.label)).map(|(_, value)| value).collect();
            if values.is_empty() { json!([answer]) } else { values.into() }
        }
        Some("number" | "integer") if let Ok(number) = answer.trim().parse() => Value::Number(number),
        _ => choices.find(|(option, _)| option.label == answer).map_or_else(|| answer.into(), |(_, value)| value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_answer_returns_value_of_field_type() {
        let choices = json!([{ "const": "r", "title": "Red" }, { "const": "b", "title": "Blue, dark" }]);
        for (field, answer, expected) in [
            (json!({ "type": "string", "oneOf": choices }), "Red", json!("r")),
            (json!({ "type": "string", "enum": ["a"] }), "typed", json!("typed")),
            (json!({ "type": "array", "items": { "anyOf": choices } }), "Red, Blue, dark", json!(["r", "b"])),
            (json!({ "type": "boolean" }), "No", json!(false)),
            (json!({ "type": "integer" }), " 7", json!(7)),
        ] {
            assert_eq!(parse_answer(&field, answer), expected);
        }
    }
}
