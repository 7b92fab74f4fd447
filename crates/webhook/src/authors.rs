//! The author list of a sender: the accounts whose text may be delivered.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::scheme::Scheme;

/// GitHub's `author_association` values. In an author list, they never match an account name.
const ROLES: [&str; 8] =
    ["OWNER", "MEMBER", "COLLABORATOR", "CONTRIBUTOR", "FIRST_TIME_CONTRIBUTOR", "FIRST_TIMER", "MANNEQUIN", "NONE"];
/// The roles that a Gitea payload proves: owning the repository, and having pushed to it.
const GITEA_ROLES: [&str; 2] = ["OWNER", "COLLABORATOR"];

/// Accounts by name or id, and on GitHub and Gitea roles.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Authors(Vec<Entry>);

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry(#[serde(deserialize_with = "sluice_core::model::text::deserialize_id")] String);

impl Authors {
    pub fn default_for(scheme: Scheme) -> Self {
        let roles = match scheme {
            Scheme::Github => &ROLES[..3],
            Scheme::Gitea => &GITEA_ROLES[..],
            _ => &[],
        };
        Self(roles.iter().map(|&role| Entry(role.into())).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn entries(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|entry| entry.0.trim())
    }

    /// Returns an error message for the first entry that can never match an account in `scheme`.
    pub fn find_invalid_entry(&self, scheme: Scheme) -> Option<String> {
        self.entries().find_map(|entry| match scheme {
            Scheme::Slack if !is_slack_id(entry.trim_start_matches('@')) => {
                Some(format!("{entry:?} is not a Slack ID such as U012AB3CD. A profile's menu has \"Copy member ID\""))
            }
            Scheme::Gitlab if is_role(entry) => {
                Some(format!("GitLab payloads contain no roles. List IDs, or write @{entry} for the user of that name"))
            }
            Scheme::Gitea if is_role(entry) && !GITEA_ROLES.iter().any(|role| role.eq_ignore_ascii_case(entry)) => {
                Some(format!("Gitea payloads don't show the role {entry}. List logins or IDs, or write @{entry} for the user of that name"))
            }
            _ => None,
        })
    }

    pub fn has_role(&self, role: &str) -> bool {
        is_role(role) && self.entries().any(|entry| entry.eq_ignore_ascii_case(role))
    }

    /// A numeric entry is an ID, so it never matches an account that uses the number as its name.
    pub fn has_name(&self, name: &str) -> bool {
        let names = self.entries().filter(|entry| !is_role(entry) && !entry.bytes().all(|byte| byte.is_ascii_digit()));
        names.map(|entry| entry.trim_start_matches('@')).any(|entry| entry.eq_ignore_ascii_case(name))
    }

    pub fn has_id(&self, id: u64) -> bool {
        self.entries().any(|entry| entry.parse() == Ok(id))
    }
}

fn is_role(entry: &str) -> bool {
    ROLES.iter().any(|role| role.eq_ignore_ascii_case(entry))
}

/// A user, bot or enterprise user ID. In lower case, only a digit distinguishes it from a name.
fn is_slack_id(entry: &str) -> bool {
    entry.starts_with(['U', 'B', 'W', 'u', 'b', 'w'])
        && entry.bytes().all(|byte| byte.is_ascii_alphanumeric())
        && (entry.contains(|c: char| c.is_ascii_digit()) || !entry.contains(char::is_lowercase))
}

impl FromStr for Authors {
    type Err = std::convert::Infallible;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        Ok(Self(
            list.split(|c: char| c == ',' || c.is_whitespace())
                .filter(|entry| !entry.is_empty())
                .map(|entry| Entry(entry.into()))
                .collect(),
        ))
    }
}

impl fmt::Display for Authors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&if self.is_empty() { "nobody".into() } else { self.entries().collect::<Vec<_>>().join(",") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn has_name_ignores_roles_and_ids() {
        let authors: Authors = "member, 42,@Owner,alice".parse().unwrap();
        assert!(
            authors.has_role("MEMBER") && authors.has_id(42) && authors.has_name("owner") && authors.has_name("ALICE")
        );
        assert!(!authors.has_name("member") && !authors.has_name("42"));
        assert!(!authors.has_role("OWNER") && !authors.has_role("alice"));
    }
}
