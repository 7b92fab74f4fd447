//! Computes the bot's permissions in a channel, which Discord reports only with an interaction.

use serde::Deserialize;
use serenity::model::prelude::{ChannelId, ChannelType, GuildId, Permissions, RoleId};
use sluice_core::chat::AdapterError;

use crate::api::{Api, Route};
use crate::model::{Channel, Overwrite, Role};

const THREAD_PERMISSIONS: Permissions = Permissions::CREATE_PUBLIC_THREADS.union(Permissions::SEND_MESSAGES_IN_THREADS);

/// Whether the bot may create a thread in `channel_id` and write in it.
pub async fn check_thread_permissions(
    api: &Api,
    guild_id: GuildId,
    channel_id: ChannelId,
) -> Result<bool, AdapterError> {
    #[derive(Deserialize)]
    struct Member {
        roles: Vec<RoleId>,
    }
    let (channel, roles, member) = tokio::try_join!(
        api.get::<Channel>(Route::get("channels/{}").with(channel_id)),
        api.get::<Vec<Role>>(Route::get("guilds/{}/roles").with(guild_id)),
        api.get::<Member>(Route::get("guilds/{}/members/{}").with(guild_id).with(api.bot_id)),
    )?;
    // `@everyone` has the guild's ID. The overwrites apply to it, then to the bot's roles, and then to the bot.
    let levels = [vec![guild_id.get()], member.roles.iter().map(|id| id.get()).collect(), vec![api.bot_id.get()]];
    let own_roles = roles.iter().filter(|role| levels.iter().any(|ids| ids.contains(&role.id.get())));
    let permissions =
        compute_permissions(own_roles.map(|role| role.permissions).collect(), &channel.permission_overwrites, &levels);
    Ok(matches!(channel.kind, ChannelType::Text | ChannelType::News) && permissions.contains(THREAD_PERMISSIONS))
}

/// Applies to `base` the `overwrites` for the IDs of each of `levels` in turn.
fn compute_permissions(base: Permissions, overwrites: &[Overwrite], levels: &[Vec<u64>]) -> Permissions {
    if base.contains(Permissions::ADMINISTRATOR) {
        return Permissions::all();
    }
    levels.iter().fold(base, |permissions, ids| {
        let applicable = || overwrites.iter().filter(|overwrite| ids.contains(&overwrite.id.get()));
        let denied: Permissions = applicable().map(|overwrite| overwrite.deny).collect();
        permissions.difference(denied).union(applicable().map(|overwrite| overwrite.allow).collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compute_permissions_applies_overwrites_in_documented_order() {
        let (all, none) = (THREAD_PERMISSIONS, Permissions::empty());
        let allow = |id| Overwrite { id: RoleId::new(id), allow: all, deny: none };
        let deny = |id| Overwrite { id: RoleId::new(id), allow: none, deny: all };
        for (base, overwrites, expected) in [
            (all, vec![deny(9)], true),
            (all, vec![deny(1)], false),
            (none, vec![allow(2), deny(3), deny(1)], true),
            (all, vec![deny(4), allow(2)], false),
            (Permissions::ADMINISTRATOR, vec![deny(4)], true),
        ] {
            assert_eq!(compute_permissions(base, &overwrites, &[vec![1], vec![2, 3], vec![4]]).contains(all), expected);
        }
    }
}
