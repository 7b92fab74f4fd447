//! Selects the session for an event. The functions are pure: the store supplies the inputs and records the result.

use serde::{Deserialize, Serialize};

use crate::model::ids::ProcessId;

/// An event's routing target. The variant and field names are stored as JSON, and must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouteTarget {
    /// The longest-running session.
    Any,
    /// The session with this name. The event stays queued until one exists.
    Named(String),
    /// Any session of this project. Replaces `Any` once a host there may have started the event's turn.
    Pinned(String),
    /// The project and session that the event's chat is assigned to.
    Chat,
    /// This project, and this session while it is running. Used for a reply to a session's message, and for every
    /// chat event once its project is known, so that it is not rerouted to another project.
    Project {
        project: String,
        session: Option<ProcessId>,
        /// Set for an edit or a reaction, which refers to an earlier message and does not reassign the chat.
        #[serde(skip)]
        keeps_binding: bool,
    },
}

impl RouteTarget {
    pub(crate) fn project(project: &str, session: Option<ProcessId>) -> Self {
        Self::Project { project: project.into(), session, keeps_binding: false }
    }
}

/// A process that delivers events to a host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    pub id: ProcessId,
    pub name: String,
    /// The canonical path of the project directory.
    pub project: String,
    /// Its host is stopped, as by Ctrl-Z, so no event is routed to it.
    pub is_suspended: bool,
}

/// The project and session that a chat is assigned to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChatBinding {
    pub project: Option<String>,
    pub session: Option<ProcessId>,
    /// Whether a user explicitly pinned the chat to `project`.
    pub is_bound: bool,
}

/// Returns `None` if the event must stay queued. `sessions` lists the longest-running first.
pub(crate) fn select_session<'a>(
    target: &RouteTarget,
    binding: &ChatBinding,
    sessions: &'a [Session],
) -> Option<&'a Session> {
    let select_in_project = |project: &str, preferred: Option<ProcessId>| {
        let candidates = || sessions.iter().filter(|session| session.project == project);
        let find_by_id = |id: Option<ProcessId>| candidates().find(|session| Some(session.id) == id);
        find_by_id(preferred).or_else(|| find_by_id(binding.session)).or_else(|| candidates().next())
    };
    match (target, &binding.project) {
        (RouteTarget::Any, _) | (RouteTarget::Chat, None) => sessions.first(),
        (RouteTarget::Pinned(project), _) => select_in_project(project, None),
        (RouteTarget::Named(name), _) => find_session_by_name(name, sessions),
        (RouteTarget::Chat, Some(project)) => select_in_project(project, None),
        (RouteTarget::Project { project, session, .. }, _) => select_in_project(project, *session),
    }
}

pub(crate) fn find_session_by_name<'a>(name: &str, sessions: &'a [Session]) -> Option<&'a Session> {
    sessions.iter().find(|session| session.name.to_lowercase() == name.to_lowercase())
}

/// Returns the first of `base`, `base-2`, `base-3`, … that no session uses.
pub(crate) fn make_unique_name(base: &str, sessions: &[Session]) -> String {
    let numbered = (2..).map(|suffix| format!("{base}-{suffix}"));
    std::iter::once(base.to_owned())
        .chain(numbered)
        .find(|name| find_session_by_name(name, sessions).is_none())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_sessions() -> Vec<Session> {
        let make_session = |id, name: &str, project: &str| Session {
            id: ProcessId(id),
            name: name.into(),
            project: project.into(),
            is_suspended: false,
        };
        vec![make_session(1, "api", "/api"), make_session(2, "web", "/web"), make_session(3, "web-2", "/web")]
    }

    #[test]
    fn select_session_resolves_each_target() {
        let assigned_to = |project: &str, session| ChatBinding {
            project: Some(project.into()),
            session: Some(ProcessId(session)),
            is_bound: false,
        };
        let reply_to = |project: &str, session| RouteTarget::project(project, Some(ProcessId(session)));
        let unassigned = ChatBinding::default;
        for (target, binding, expected) in [
            (RouteTarget::Any, assigned_to("/web", 2), Some(1)),
            (RouteTarget::Chat, unassigned(), Some(1)),
            (RouteTarget::Chat, assigned_to("/web", 3), Some(3)),
            (RouteTarget::Chat, assigned_to("/web", 9), Some(2)),
            (RouteTarget::Chat, assigned_to("/gone", 9), None),
            (reply_to("/web", 3), assigned_to("/api", 1), Some(3)),
            (reply_to("/web", 9), assigned_to("/api", 1), Some(2)),
            (reply_to("/gone", 9), assigned_to("/api", 1), None),
            (RouteTarget::Named("WEB-2".into()), unassigned(), Some(3)),
            (RouteTarget::Named("docs".into()), unassigned(), None),
        ] {
            assert_eq!(
                select_session(&target, &binding, &make_sessions()).map(|session| session.id.0),
                expected,
                "{target:?} in {binding:?}"
            );
        }
    }

    #[test]
    fn make_unique_name_appends_suffix_on_collision() {
        assert_eq!(make_unique_name("Web", &make_sessions()), "Web-3");
        assert_eq!(make_unique_name("docs", &make_sessions()), "docs");
    }
}
