//! Command output. Colors are used only on a terminal, and a closed pipe causes no panic.

use anstyle::{AnsiColor, Style};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const SUCCESS: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();
pub const ERROR: Style = AnsiColor::Red.on_default().bold();

#[doc(hidden)]
pub fn write_line(text: std::fmt::Arguments) {
    use std::io::Write;
    let _ = writeln!(anstream::stdout(), "{text}");
}

/// `println!` for a command's output.
#[macro_export]
macro_rules! print_line {
    ($($text:tt)*) => { $crate::terminal::style::write_line(format_args!($($text)*)) };
}
