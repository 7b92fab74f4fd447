//! Parses from a prompt which channel events triggered a turn.

use crate::chat::model::address::ChatAddress;
use crate::claude_code::hooks::parse_channel_tags;
use crate::model::ids::EventId;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TurnTrigger {
    /// Whether the prompt starts with an event of this channel.
    pub is_from_channel: bool,
    /// All events of this channel in the prompt.
    pub events: Vec<TriggerEvent>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TriggerEvent {
    pub address: ChatAddress,
    /// `None` for a digest.
    pub event_id: Option<EventId>,
    pub expects_reply: bool,
}

impl TurnTrigger {
    pub fn parse(prompt: &str, channel_name: &str) -> Self {
        let mut trigger = Self::default();
        for (index, tag) in parse_channel_tags(prompt).enumerate() {
            if tag.is_from_channel(channel_name) {
                trigger.is_from_channel |= index == 0;
                trigger.events.extend(tag.get_attribute("chat_id").map(|chat_id| TriggerEvent {
                    address: ChatAddress::parse(chat_id),
                    event_id: tag.get_attribute("event_id").and_then(|id| id.parse().ok()).map(EventId),
                    expects_reply: tag.get_attribute("kind") != Some("reaction"),
                }));
            }
        }
        trigger
    }

    /// Returns `events`, unless another channel's event starts the prompt.
    pub fn list_origin_events(&self) -> &[TriggerEvent] {
        if self.is_from_channel { &self.events } else { &[] }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sluice_types::escape::{escape_attribute, escape_channel_tags};

    use super::*;

    #[test]
    fn turn_is_from_channel_only_if_its_tag_is_first() {
        let (own_tag, other_tag) = (
            r#"<channel source="plugin:telegram:telegram" chat_id="7:1" event_id="3">hi</channel>"#,
            r#"<channel source="plugin:webhook:webhook" chat_id="7">hi</channel>"#,
        );
        let events =
            vec![TriggerEvent { address: ChatAddress::parse("7:1"), event_id: Some(EventId(3)), expects_reply: true }];
        let parse = |prompt: String| TurnTrigger::parse(&prompt, "telegram");
        assert_eq!(
            parse(format!("\n{own_tag}\n{other_tag}")),
            TurnTrigger { is_from_channel: true, events: events.clone() }
        );
        assert_eq!(parse(format!("{other_tag}\n{own_tag}")), TurnTrigger { is_from_channel: false, events });
        assert_eq!(parse(format!("what is {own_tag}?")), TurnTrigger::default());
    }

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn escaped_name_and_text_cannot_inject_an_event(
            [name, text] in prop::array::uniform2(r#"(</channel>|<channel |source="t"| chat_id="6"| event_id="9"|>|"|x){0,12}"#),
        ) {
            let prompt = format!(r#"<channel source="t" user="{}" chat_id="1">{}</channel>"#, escape_attribute(&name), escape_channel_tags(&text));
            let expected = TriggerEvent { address: ChatAddress::new("1"), event_id: None, expects_reply: true };
            prop_assert_eq!(TurnTrigger::parse(&prompt, "t").events, [expected]);
        }
    }
}
