//! Authentication and replay detection at `/hook/NAME`.

use std::fs;

use serde_json::json;

use super::provider_client::{SCHEMES, compute_hmac, get_unix_time, read_payload_file};
use super::{TOKEN, WebhookFixture, expect_accepted, expect_status, send_request};
use crate::support::{assert_contains, assert_not_contains, wait_until};

const BODY: &str = r#"{"type":"note.added","user_id":"U1","text":"hello"}"#;

/// A vector with a timestamp is years old. Its rejection as stale shows that its signature matched.
pub async fn check_signature_vector(
    scheme: &str,
    secret: &str,
    headers: &[(&str, &str)],
    body: &[u8],
    expected: (u16, &str),
) {
    let webhook = WebhookFixture::new(&[]);
    let added = webhook
        .run_with_input(&["access", "add", "it", "--scheme", scheme, "--secret-stdin"], format!("{secret}\r\n"))
        .await;
    assert_eq!((added.code, &*added.stdout), (Some(0), ""), "{}", added.stderr);
    assert_not_contains(&added.stderr, secret);
    let _listener = webhook.start_listener().await;
    let post = |body: Vec<u8>| {
        headers
            .iter()
            .fold(webhook.post_unauthenticated("/hook/it"), |post, &(name, value)| post.header(name, value))
            .body(body)
    };
    for index in [0, body.len() / 2, body.len() - 1] {
        let mut changed = body.to_vec();
        changed[index] ^= 1;
        assert_contains(&expect_status(401, post(changed)).await, "the signature doesn't match");
    }
    assert_contains(&expect_status(expected.0, post(body.to_vec())).await, expected.1);
}

#[tokio::test]
async fn github_and_standard_webhooks_test_vectors_verify() {
    let github = [("X-Hub-Signature-256", "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17")];
    check_signature_vector("github", "It's a Secret to Everybody", &github, b"Hello, World!", (200, "event_id")).await;
    let standard = [
        ("webhook-id", "msg_p5jXN8AQM9LWM0D4loKWxJek"),
        ("webhook-timestamp", "1614265330"),
        ("webhook-signature", "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="),
    ];
    let secret = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw";
    check_signature_vector("standard", secret, &standard, br#"{"test": 2432232314}"#, (401, "stale")).await;
}

#[tokio::test]
async fn each_scheme_accepts_only_own_secret_at_own_path() {
    let webhook = WebhookFixture::new(&["--no-auth"]);
    let mut session = webhook.start_session().await;
    let mut secrets = Vec::new();
    for scheme in SCHEMES {
        let provider = webhook.add_provider(scheme, if scheme == "slack" { &["--authors", "U1"] } else { &[] }).await;
        for request in [
            provider.with_secret("whsec_d3Jvbmc=").post("x", "unauthorized"),
            provider.post_unsigned().body("unauthorized"),
            provider.post_unsigned().bearer_auth(TOKEN).body("unauthorized"),
            webhook.post_unauthenticated("/").bearer_auth(&provider.secret).body("unauthorized"),
            webhook.get("/events").bearer_auth(&provider.secret),
        ] {
            expect_status(401, request).await;
        }
        expect_status(200, provider.post("x", BODY)).await;
        assert_eq!(session.receive_event().await.get("sender"), Some(scheme));
        secrets.push(provider.secret);
    }
    expect_status(401, webhook.post_unauthenticated("/hook/nobody").body("unauthorized")).await;
    let log = webhook.wait_for_log("no sender has this path").await;
    assert!(
        log.lines().any(|line| line.contains("/hook/github") && line.contains("the signature doesn't match")),
        "{log}"
    );
    let access_output = webhook.run(&["access"]).await;
    fs::remove_file(webhook.state_directory.join("access.json")).unwrap();
    let everything = webhook.read_all_state() + &session.read_stderr() + &access_output;
    secrets
        .iter()
        .map(String::as_str)
        .chain(["unauthorized"])
        .for_each(|secret| assert_not_contains(&everything, secret));
}

#[tokio::test]
async fn alternative_authentication_methods_are_accepted() {
    let webhook = WebhookFixture::new(&[]);
    let mut session = webhook.start_session().await;
    let (gitlab, grafana) = (webhook.add_provider("gitlab", &[]).await, webhook.add_provider("grafana", &[]).await);
    let (standard, slack) =
        (webhook.add_provider("standard", &[]).await, webhook.add_provider("slack", &["--authors", "U1"]).await);
    let untimed = hex::encode(compute_hmac(grafana.secret.as_bytes(), BODY));
    for (sender, request) in [
        ("gitlab", gitlab.post_standard_webhook("webhook", "1", get_unix_time(), BODY)),
        ("standard", standard.post_standard_webhook("svix", "1", get_unix_time(), BODY)),
        ("grafana", grafana.post_unsigned().bearer_auth(&grafana.secret).body(BODY)),
        ("grafana", grafana.post_unsigned().header("X-Grafana-Alerting-Signature", untimed).body(BODY)),
        ("slack", slack.post_unsigned().body(format!("token={}&user_id=U1&text=a+%26amp%3B+b", slack.secret))),
    ] {
        expect_status(200, request).await;
        let event = session.receive_event().await;
        assert_eq!(event.get("sender"), Some(sender));
        assert_not_contains(&read_payload_file(&event), &slack.secret);
    }
    expect_status(401, slack.post_unsigned().body("token=wrong&user_id=U1&text=x")).await;

    let token = webhook.run(&["access", "add", "ci"]).await;
    expect_status(401, webhook.post_unauthenticated("/hook/ci").bearer_auth(TOKEN).body("not ci")).await;
    expect_accepted(webhook.post_unauthenticated("/hook/CI/").bearer_auth(token).body("as it is")).await;
    assert_eq!(session.receive_text().await, "as it is");
}

#[tokio::test]
async fn non_ascii_token_is_accepted() {
    let mut webhook = WebhookFixture::new(&[]);
    webhook.set_env("WEBHOOK_TOKEN", "pässword");
    let _listener = webhook.start_listener().await;
    expect_accepted(webhook.post_unauthenticated("/").header("Authorization", "Bearer pässword".as_bytes()).body("x"))
        .await;
    expect_accepted(webhook.post_unauthenticated("/").basic_auth("", Some("pässword")).body("x")).await;
    webhook.wait_for_status("on http://").await;
    webhook.run(&["send", "x"]).await;
}

#[tokio::test]
async fn basic_password_with_origin_header_is_rejected() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let alerts = webhook.add_provider("alertmanager", &[]).await;
    let add_origin = |request: reqwest::RequestBuilder| request.header("Origin", "https://page.example").body("{}x");
    for request in [webhook.post_unauthenticated("/").basic_auth("me", Some(TOKEN)), alerts.post("", "")] {
        assert_contains(&expect_status(403, add_origin(request)).await, "needs a Bearer token");
    }
    expect_accepted(add_origin(webhook.post())).await;
}

#[tokio::test]
async fn stale_timestamp_is_rejected() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    for scheme in ["slack", "standard", "grafana"] {
        let provider = webhook.add_provider(scheme, &[]).await;
        for time in [get_unix_time() - 400, get_unix_time() + 400, u64::MAX] {
            assert_contains(&expect_status(401, provider.post_with_id("1", time, "", BODY)).await, "stale");
        }
        expect_status(200, provider.post_with_id("1", get_unix_time() - 200, "", BODY)).await;
    }
}

#[tokio::test]
async fn replayed_delivery_is_duplicate_with_any_id() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    for scheme in ["github", "sentry", "pagerduty", "standard", "gitlab"] {
        let provider = webhook.add_provider(scheme, &[]).await;
        let is_duplicate = async |id, body| {
            expect_accepted(provider.post_with_id(id, get_unix_time(), "x", body)).await["duplicate"] == true
        };
        assert!(
            !is_duplicate("1", BODY).await && is_duplicate("1", BODY).await && is_duplicate("1", "{}").await,
            "{scheme}"
        );
        let id_is_unsigned = !["standard", "gitlab"].contains(&scheme);
        assert_eq!(is_duplicate("2", BODY).await, id_is_unsigned, "{scheme}");
        // The replay did not reserve its delivery ID.
        assert_eq!(is_duplicate("2", "[]").await, !id_is_unsigned, "{scheme}");
    }
    let events = webhook.get_log().await.iter().filter(|entry| entry["state"] == "queued").count();
    webhook.start_session().await.receive_events(10).await;
    assert_eq!((events, fs::read_dir(webhook.state_directory.join("inbox")).unwrap().count()), (10, 10));
}

#[tokio::test]
async fn previous_secret_is_valid_only_during_overlap() {
    let webhook = WebhookFixture::new(&[]);
    let _listener = webhook.start_listener().await;
    let first = webhook.add_provider("github", &[]).await;
    let get_status = async |secret: &str| send_request(first.with_secret(secret).post("ping", json!({}))).await.0;
    let second = webhook.run(&["access", "rotate", "github"]).await;
    assert_eq!((get_status(&first.secret).await, get_status(&second).await), (200, 200));
    assert_contains(&webhook.run(&["access"]).await, "previous secret valid until");
    webhook.run_with_input(&["access", "rotate", "github", "--secret-stdin", "--overlap", "0s"], "third\n").await;
    assert_eq!(
        (get_status(&first.secret).await, get_status(&second).await, get_status("third").await),
        (401, 401, 200)
    );

    let old = webhook.run(&["access", "add", "ci"]).await;
    let get_status =
        async |token: &str| send_request(webhook.post_unauthenticated("/").bearer_auth(token).body("x")).await.0;
    let new = webhook.run(&["access", "rotate", "ci"]).await;
    assert_eq!((get_status(&old).await, get_status(&new).await), (200, 200));
    webhook.run(&["access", "rotate", "ci", "--overlap", "300ms"]).await;
    wait_until("the overlap to end", async || get_status(&new).await == 401).await;
}

#[tokio::test]
async fn access_prints_instructions_and_rejects_invalid_rules() {
    let webhook = WebhookFixture::new(&[]);
    for scheme in SCHEMES {
        let added = webhook.try_run(&["access", "add", scheme, "--scheme", scheme]).await;
        assert_contains(&added.stderr, &format!("https://YOUR-HOST/hook/{scheme}"));
        assert_eq!(added.stdout.trim_end(), webhook.run(&["access", "token", scheme]).await);
    }
    let used_secret = webhook.run(&["access", "token", "github"]).await;
    let before = webhook.read_state_file("access.json");
    for (args, input, expected_error) in [
        ("add x --scheme standard --secret-stdin", "not base64!", "Base64"),
        ("add x --secret-stdin", "\n", "empty"),
        ("add x --secret-stdin", "two\nlines", "one line"),
        ("add x --secret-stdin", &used_secret, "github already has that secret"),
        ("add x --scheme github --secret-stdin", TOKEN, "that secret is WEBHOOK_TOKEN"),
        ("rotate github --secret-stdin", TOKEN, "that secret is WEBHOOK_TOKEN"),
        ("set slack --authors U012AB3CD,@bob", "", "\"@bob\" is not a Slack ID"),
        ("set gitlab --authors 7,OWNER", "", "no roles"),
        ("add x --scheme github --approver", "", "only a bearer sender"),
        ("add x --events push", "", "--scheme"),
        ("set sentry --authors a", "", "not sentry"),
        ("set github --events a,,b", "", "expected events"),
        ("set github", "", "--events"),
        ("rotate default", "", "WEBHOOK_TOKEN"),
    ] {
        let output =
            webhook.run_with_input(&["access"].into_iter().chain(args.split(' ')).collect::<Vec<_>>(), input).await;
        assert_ne!(output.code, Some(0), "{args}");
        assert_contains(&output.stderr, expected_error);
    }
    assert_eq!(webhook.read_state_file("access.json"), before);
}
