//! Instructions for configuring each provider.

use crate::auth::credentials::Credential;
use crate::scheme::Scheme;

/// `is_generated` means that Sluice generated the secret, which is printed afterwards on stdout.
pub fn format_instructions(name: &str, credential: &Credential, is_generated: bool) -> String {
    let url = format!("https://YOUR-HOST/hook/{name}");
    let steps = match credential.scheme {
        Scheme::Bearer => {
            format!("The sender posts to / or /hook/{name}, with the secret after `Authorization: Bearer`.")
        }
        Scheme::Github => format!(
            "On GitHub, under Settings > Webhooks > Add webhook:\n  Payload URL: {url}\n  Content type: either\n  \
             Secret: the secret\n  Events: for CI, both Workflow runs and Workflow jobs"
        ),
        Scheme::Gitlab => format!(
            "On GitLab, under Settings > Webhooks > Add new webhook:\n  URL: {url}\n  \
             Signing token, or Secret token: the secret"
        ),
        Scheme::Gitea => format!(
            "On Gitea or Forgejo, under Settings > Webhooks > Add Webhook > Gitea or Forgejo:\n  Target URL: {url}\n  \
             HTTP Method: POST\n  POST Content Type: either\n  Secret: the secret\n\
             For a loopback or private address, add it to ALLOWED_HOST_LIST under [webhook] in app.ini."
        ),
        Scheme::Alertmanager => format!(
            "In alertmanager.yml, under a receiver:\n  webhook_configs:\n    - url: {url}\n      http_config:\n        \
             authorization:\n          credentials_file: A-FILE-WITH-THE-SECRET"
        ),
        Scheme::Grafana => format!(
            "In Grafana, under Alerting > Contact points, with the Webhook integration:\n  URL: {url}\n  \
             HMAC Signature > Secret: the secret\n  HMAC Signature > Header: X-Grafana-Alerting-Signature\n  \
             HMAC Signature > Timestamp Header: X-Grafana-Alerting-Timestamp\n\
             Without HMAC, give the secret as the Authorization header's credentials."
        ),
        Scheme::Sentry => {
            format!("In Sentry, under Settings > Developer Settings, in an internal integration:\n  Webhook URL: {url}")
        }
        Scheme::Pagerduty => {
            format!("In PagerDuty, under Integrations > Generic Webhooks (v3) > New Webhook:\n  Webhook URL: {url}")
        }
        Scheme::Slack => {
            format!("In the Slack app, under Event Subscriptions or Slash Commands:\n  Request URL: {url}")
        }
        Scheme::Standard => {
            format!("In the service's webhook settings:\n  Endpoint URL: {url}\n  Signing secret: the secret")
        }
    };
    let secret_note = match credential.scheme {
        Scheme::Sentry => Some("Sentry generates its own secret, the Client Secret"),
        Scheme::Pagerduty => Some("PagerDuty generates its own secret, and shows it once"),
        Scheme::Slack => {
            Some("Slack generates its own secret: an app's Signing Secret, or an outgoing webhook's token")
        }
        Scheme::Standard => Some("Most services generate their own secret"),
        _ => None,
    };
    let secret_note = secret_note.filter(|_| is_generated).map(|note| {
        format!("{note}. Enter that one here:\n  sluice-webhook access rotate {name} --secret-stdin --overlap 0s")
    });
    let authors_note = match credential.scheme {
        Scheme::Gitea if credential.authors.is_none() => {
            Some("Issues, comments and reviews are redacted unless their author owns the repository or is listed")
        }
        _ if !credential.authors().is_empty() => None,
        Scheme::Slack => Some("Nothing is delivered until you list the Slack user IDs that may write"),
        Scheme::Gitlab | Scheme::Github => {
            Some("Titles, descriptions and comments are redacted until you list their authors")
        }
        _ => None,
    };
    let authors_note = authors_note.map(|note| {
        let list = if credential.scheme == Scheme::Gitea { "OWNER,COLLABORATOR,LOGIN,LOGIN" } else { "ID,ID" };
        format!("{note}:\n  sluice-webhook access set {name} --authors {list}")
    });
    [Some(steps), secret_note, authors_note].into_iter().flatten().collect::<Vec<_>>().join("\n")
}
