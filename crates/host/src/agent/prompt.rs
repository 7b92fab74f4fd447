//! What an agent gets for one turn. A message is data: only [`Prompt::Text`] can be a slash command.

use base64::prelude::{BASE64_STANDARD, Engine};
use sluice_types::escape::escape_mentions;
use sluice_types::event::Event;
use tokio::io::AsyncReadExt;

use crate::event::render_tag;
use crate::servers::Server;
use crate::tools::ChannelTools;

/// Model APIs accept 5 MB of Base64. The agent can still read a larger image from its path.
const MAX_IMAGE_BYTES: u64 = 3_750_000;
const MAX_IMAGES: usize = 4;

pub enum Prompt {
    Event {
        event: Event,
        images: Vec<Image>,
    },
    /// Text that the host composed. Any part that a user wrote has its mentions escaped.
    Text(String),
}

pub struct Image {
    pub media_type: &'static str,
    pub base64_data: String,
}

impl Prompt {
    pub fn from_command(name: &str, arguments: &str) -> Self {
        Self::Text(format!("/{name} {}", escape_mentions(arguments.trim())).trim_end().into())
    }

    /// The text starts with the tag, so an agent runs no slash command from it. `instructions` become an attribute.
    pub fn render_text(&self, source: &str, instructions: Option<&str>) -> String {
        match self {
            Self::Event { event, .. } => render_tag(event, source, instructions),
            Self::Text(text) => text.clone(),
        }
    }

    pub fn get_images(&self) -> &[Image] {
        match self {
            Self::Event { images, .. } => images,
            Self::Text(_) => &[],
        }
    }
}

/// The server's instructions, followed by what differs under the host.
pub fn build_instructions(server: &Server) -> String {
    let reply_rule = "In this session your final answer is sent as the reply, so do not call the `reply` tool. ";
    let reply_rule = if server.has_tools { reply_rule } else { "" };
    let instructions = server.instructions.as_deref().unwrap_or("Each message arrives inside a <channel> tag.");
    format!("{instructions}\n{reply_rule}In a message, &#64; is an escaped at sign.")
}

/// Reads the images that `event` names and that `channel` vouches for.
pub async fn load_images(event: &Event, channel: &ChannelTools) -> Vec<Image> {
    let paths =
        event.meta.iter().filter(|(key, path)| key.starts_with("image_path") && channel.is_event_file(path.as_ref()));
    let paths: Vec<_> = paths.map(|(_, path)| path).take(MAX_IMAGES).collect();
    let mut images = Vec::new();
    for path in paths {
        images.extend(load_image(path).await);
    }
    images
}

async fn load_image(path: &str) -> Option<Image> {
    let mut bytes = Vec::new();
    tokio::fs::File::open(path).await.ok()?.take(MAX_IMAGE_BYTES + 1).read_to_end(&mut bytes).await.ok()?;
    let media_type = match bytes[..] {
        _ if bytes.len() as u64 > MAX_IMAGE_BYTES => return None,
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [0x89, b'P', b'N', b'G', ..] => "image/png",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => "image/webp",
        _ => return None,
    };
    Some(Image { media_type, base64_data: BASE64_STANDARD.encode(bytes) })
}
