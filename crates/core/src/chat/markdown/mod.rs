//! Parses Markdown into [`RichText`], splits it into messages and renders it in a platform's dialect.

mod literal;
mod parse;
mod render;
mod rich_text;
mod split;
mod table;
mod url;

pub use render::Dialect;
pub use rich_text::{RichText, Span, Style};
pub use split::{SplitOptions, split};
pub use url::find_url;
