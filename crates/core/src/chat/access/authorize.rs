//! Authorization by sender ID, which a room's rules can only restrict. Only this module creates the proof types that
//! sending and downloading require.

use crate::chat::access::rules::{Access, Policy};
use crate::chat::model::address::{ChatAddress, ChatScope};
use crate::chat::model::message::{Attachment, User, UserKind};
use crate::event::authorize::Authorizer;
use crate::model::origin::{Origin, RejectionCode, RejectionReason};

const POLICY_DISABLED: RejectionReason =
    RejectionReason::from_static(RejectionCode::PolicyDisabled, "the policy is disabled");
const SHARED_IDENTITY: RejectionReason = RejectionReason::from_static(
    RejectionCode::SharedIdentity,
    "the sender is a shared identity, such as an anonymous admin, a channel or a webhook",
);
const ROOM_NOT_ENABLED: &str = "the room is not enabled";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SenderRole {
    Paired,
    /// A paired sender who may also answer permission prompts.
    Approver,
}

impl Authorizer for Access {
    fn authorize(&self, origin: &Origin) -> Result<(), RejectionReason> {
        self.authorize_id(&origin.sender, origin.room.as_deref())
    }
}

impl Access {
    fn authorize_id(&self, sender_id: &str, room_id: Option<&str>) -> Result<(), RejectionReason> {
        if self.dm_policy == Policy::Disabled {
            return Err(POLICY_DISABLED);
        }
        let room = room_id.map(|room_id| self.find_room(room_id).ok_or(ROOM_NOT_ENABLED)).transpose()?;
        let (allowlist, reason) = match room {
            Some((_, room)) if !room.allow_from.is_empty() => {
                (&room.allow_from, "the sender is not on the room's list")
            }
            _ => (&self.allow_from, "the sender is not paired"),
        };
        if allowlist.contains(sender_id) { Ok(()) } else { Err(reason.into()) }
    }

    /// Checks that `user` may send messages in `scope`. Does not check mentions.
    pub fn authorize_user(&self, user: &User, scope: &ChatScope) -> Result<(), RejectionReason> {
        match user.kind {
            UserKind::SharedIdentity => Err(SHARED_IDENTITY),
            UserKind::Human | UserKind::Bot => self.authorize_id(&user.id, scope.room()),
        }
    }

    pub fn is_paired(&self, user_id: &str) -> bool {
        self.authorize_id(user_id, None).is_ok()
    }

    pub fn get_role(&self, user_id: &str) -> Option<SenderRole> {
        let role = if self.is_approver(user_id) { SenderRole::Approver } else { SenderRole::Paired };
        self.is_paired(user_id).then_some(role)
    }

    /// Only such a user may run chat commands.
    pub fn is_paired_human(&self, user: &User) -> bool {
        user.kind == UserKind::Human && self.is_paired(&user.id)
    }

    pub fn may_approve(&self, user: &User) -> bool {
        user.kind == UserKind::Human && self.is_approver(&user.id)
    }

    pub fn requires_mention(&self, scope: &ChatScope) -> bool {
        scope.room().and_then(|id| self.find_room(id)).is_some_and(|(_, room)| room.require_mention != Some(false))
    }

    /// Sending to a chat is authorized if a message from that chat could be.
    pub fn authorize_chat(
        &self,
        mut address: ChatAddress,
        scope: ChatScope,
    ) -> Result<AuthorizedChat, RejectionReason> {
        let scope = match scope {
            ChatScope::Direct(user_id) => self.authorize_id(&user_id, None).map(|()| ChatScope::Direct(user_id))?,
            ChatScope::Room(_) if self.dm_policy == Policy::Disabled => return Err(POLICY_DISABLED),
            ChatScope::Room(room_id) => {
                let (current_id, _) = self.find_room(&room_id).ok_or(ROOM_NOT_ENABLED)?;
                if address.chat == room_id {
                    current_id.clone_into(&mut address.chat);
                }
                ChatScope::Room(current_id.to_owned())
            }
        };
        Ok(AuthorizedChat { address, scope })
    }

    /// An unpaired user receives only a pairing code, and only in their direct chat.
    pub fn authorize_pairing(&self, user: &User, address: &ChatAddress, scope: &ChatScope) -> Option<AuthorizedChat> {
        let is_unpaired = user.kind == UserKind::Human && !self.allow_from.contains(&*user.id);
        (self.dm_policy == Policy::Pairing && is_unpaired && scope.room().is_none())
            .then(|| AuthorizedChat { address: address.clone(), scope: scope.clone() })
    }

    /// An attachment may be downloaded while its sender is still authorized.
    pub fn authorize_attachment(
        &self,
        origin: &Origin,
        address: ChatAddress,
        message_id: String,
        attachment: Attachment,
    ) -> Result<AuthorizedAttachment, RejectionReason> {
        self.authorize(origin).map(|()| AuthorizedAttachment { address, message_id, attachment })
    }
}

/// Proof that sending to a chat is authorized.
///
/// ```compile_fail,E0451
/// use sluice_core::chat::{AuthorizedChat, ChatAddress, ChatScope};
/// let forged = AuthorizedChat { address: ChatAddress::new("1"), scope: ChatScope::Direct("1".into()) };
/// ```
#[derive(Clone, Debug)]
pub struct AuthorizedChat {
    address: ChatAddress,
    scope: ChatScope,
}

impl AuthorizedChat {
    pub fn address(&self) -> &ChatAddress {
        &self.address
    }

    pub fn scope(&self) -> &ChatScope {
        &self.scope
    }
}

/// Proof that an attachment's sender is authorized.
#[derive(Debug)]
pub struct AuthorizedAttachment {
    address: ChatAddress,
    message_id: String,
    attachment: Attachment,
}

impl AuthorizedAttachment {
    pub fn address(&self) -> &ChatAddress {
        &self.address
    }

    pub fn message_id(&self) -> &str {
        &self.message_id
    }

    pub fn attachment(&self) -> &Attachment {
        &self.attachment
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::create_proptest_config())]

        #[test]
        fn authorize_accepts_only_senders_on_the_applicable_list(
            policy in "pairing|allowlist|disabled",
            paired in prop::collection::vec(0..5u8, 0..3),
            listed in prop::collection::vec(0..5u8, 0..3),
            sender in 0..5u8,
            room in prop::option::of(0..2u8),
        ) {
            // Room 0 is enabled, and has the same ID as a user.
            let file = json!({ "dmPolicy": policy, "allowFrom": paired, "groups": { "0": { "allowFrom": listed } } });
            let access: Access = serde_json::from_str(&file.to_string()).unwrap();
            let origin = Origin { sender: sender.to_string(), room: room.map(|room| room.to_string()) };
            let list = if room.is_some() && !listed.is_empty() { &listed } else { &paired };
            let expected = policy != "disabled" && room != Some(1) && list.contains(&sender);
            prop_assert_eq!(access.authorize(&origin).is_ok(), expected);
        }
    }
}
