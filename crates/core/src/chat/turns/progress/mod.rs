//! Shows a running turn in its chat. `state` reduces `TurnEvent`s to text, `reporter` gives each turn a handle, and
//! `display` sends the updates.

pub mod display;
pub mod reporter;
pub mod state;
