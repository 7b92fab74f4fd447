//! Property tests of body parsing.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;

use super::*;
use crate::arbitrary_json::generate_object;

const FORM: Option<&str> = Some("application/x-www-form-urlencoded");
const JSON: Option<&str> = Some("application/json");
const MULTIPART: Option<&str> = Some("multipart/form-data; boundary=fence");

fn parse_body(content_type: Option<&str>, body: &[u8]) -> Result<Message, Rejection> {
    Format::from_content_type(content_type)?.parse_body(body)
}

fn build_multipart(name: &str, value: &str) -> String {
    format!("--fence\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n--fence--\r\n")
}

/// Fragments of every format, in arbitrary order.
fn arbitrary_fragments() -> impl Strategy<Value = Vec<u8>> {
    let pieces = r#"{ } [ ] "text": "meta": "chat_id": "jsonrpc": "params": , " \ \ud83d \ude42 \u 1 1e999 null "a" text= payload=
        chat_id= & + % %7B %ff %00 é --fence --fence-- Content-Disposition:form-data;name=text Content-Type:a/b;charset=utf-16"#;
    let bytes: [&[u8]; 7] = [b" ", b"\r\n", b"\r\n\r\n", b"\0", b"\xff\xfe", b"\xef\xbb\xbf", b"\xe9"];
    let pieces: Vec<_> = pieces.split_whitespace().map(str::as_bytes).chain(bytes).collect();
    prop::collection::vec(select(pieces), 0..24).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(crate::proptest_config::make_seeded_config())]

    #[test]
    fn text_round_trips_through_json_forms_and_utf16(text in "[^\0\u{feff}]{1,80}") {
        prop_assume!(!text.trim().is_empty());
        let json = json!({ "text": text }).to_string();
        let utf16: Vec<u8> = "\u{feff}".encode_utf16().chain(json.encode_utf16()).flat_map(u16::to_le_bytes).collect();
        let field = |name, value| format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC));
        for (content_type, body) in [
            (FORM, json.clone().into_bytes()),
            (JSON, utf16),
            (FORM, field("text", &text).into()),
            (FORM, field("payload", &json).into()),
            (MULTIPART, build_multipart("text", &text).into()),
            (MULTIPART, build_multipart("payload", &json).into()),
        ] {
            prop_assert_eq!(&parse_body(content_type, &body).unwrap().text, &text);
        }
    }

    #[test]
    fn plain_text_is_unchanged(text in r#"[a-z]{1,4} (text=|payload=|&|=|\+|%41|%|\{|"| |\r\n|é){0,12}"#) {
        for content_type in [None, FORM, Some("text/plain")] {
            prop_assert_eq!(parse_body(content_type, text.as_bytes()).unwrap(), Message::from_text(text.clone()));
        }
    }

    /// The units include `\` and `u`, so an escaped backslash can precede text that resembles an escape.
    #[test]
    fn only_lone_surrogates_are_replaced(
        units in prop::collection::vec(select(vec![0xd83d_u16, 0xde42, 0xdbff, 0xdc00, 0xe000, 0x5c, 0x75]), 1..12),
    ) {
        let escape = |&unit: &u16| match unit {
            0x5c => r"\\".into(),
            0x75 => "ud83d".into(),
            _ => format!(r"\u{unit:04X}"),
        };
        let escaped: String = units.iter().map(escape).collect();
        let text = String::from_utf16_lossy(&units).replace('u', "ud83d");
        let message = parse_body(FORM, format!(r#"{{"text":"{escaped}","meta":{{"k{escaped}":"{escaped}"}}}}"#).as_bytes());
        prop_assert_eq!(message.unwrap(), Message { fields: vec![(format!("k{text}"), text.clone())], ..Message::from_text(text) });
    }

    #[test]
    fn json_deeper_than_100_levels_is_rejected(depth in 95..106usize, bracket_string in r#"[\[\]{}"\\]{1,8}"#) {
        let (bracket_string, closing) = (json!(bracket_string), "]".repeat(depth - 1));
        let body = format!(r#"{{"text":{bracket_string},"x":{}0{closing}}}"#, format!("[{bracket_string},").repeat(depth - 1));
        prop_assert_eq!(parse_body(JSON, body.as_bytes()).is_ok(), depth <= 100);
    }

    #[test]
    fn arbitrary_body_is_parsed_or_gives_client_error(
        fragments in arbitrary_fragments(),
        frame in select(vec![("", ""), (r#"{"text":"a","meta":{"k":"#, "}}"), (r#"{"text":""#, r#""}"#), ("text=", ""),
            ("--fence\r\n", "\r\n--fence--"), ("--fence\r\nContent-Disposition: form-data; name=text\r\n", "\r\n--fence--")]),
    ) {
        let body = [frame.0.as_bytes(), &fragments, frame.1.as_bytes()].concat();
        for content_type in [None, FORM, JSON, MULTIPART, Some("text/plain; charset=utf-16"), Some("a/b;charset=sjis")] {
            if let Err(rejection) = parse_body(content_type, &body) {
                prop_assert!(rejection.status.is_client_error());
            }
        }
    }

    #[test]
    fn arbitrary_content_type_is_parsed_or_gives_client_error(
        content_type in r#"(multipart/form-data|application/json|a/b\+json|/|;| |\t|charset=|boundary=|"|\\|utf-8|x|=|,|\+|é){0,10}"#,
    ) {
        if let Err(rejection) = parse_body(Some(&content_type), br#"{"text":"a"}"#) {
            prop_assert!(rejection.status.is_client_error());
        }
    }

    #[test]
    fn charset_is_found_among_spaces_and_empty_parameters(before in "[ \t;]{0,3};[ \t]{0,2}", after in "[ \t;]{0,3}") {
        let content_type = format!("text/plain{before}charset=latin1{after}");
        prop_assert_eq!(parse_body(Some(&content_type), b"caf\xe9").unwrap().text, "café");
    }

    #[test]
    fn rich_body_keeps_text_and_complete_payload(
        key in select(&rich_text::RICH_KEYS[..]),
        part in generate_object("title name value text url fields elements rows fallback", "table rich_text_section section"),
    ) {
        let body = json!({ "text": "disk full", key: [part] }).to_string();
        let message = parse_body(JSON, body.as_bytes()).unwrap();
        prop_assert!(message.text.starts_with("disk full") && message.text.len() <= body.len());
        prop_assert_eq!(message.payload, Some(body));
    }
}
