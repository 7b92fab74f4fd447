//! The commands of a chat channel, and its outbox after an outage.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use sluice_fakes::{Platform, RequestKind, UserMessage};
use tokio::time::sleep;

use super::fixture::{FIRST_USER, Fixture};
use crate::bench::input::generate_markdown;
use crate::bench::process;
use crate::bench::table::{Column, format_median, format_millis, format_size};
use crate::bench::target::{Target, run_with_timeout};

const CHAT_COUNT: u32 = 10;

pub async fn measure_commands<P: Platform>(sluice: &Target, column: &mut Column) -> Result<()> {
    let mut fixture = Fixture::<P>::start(sluice, CHAT_COUNT + 1).await?;
    for size in [200, 15_000] {
        let durations = process::measure_repeatedly(5, async |seed| {
            let (event, text) = (fixture.open_chat(None).await?, generate_markdown(size, seed));
            let arguments = ["send", "--markdown", "--chat-id", event.get("chat_id").unwrap_or_default(), "--", &text];
            let start = Instant::now();
            fixture.environment.run_command(&arguments).await.map(|_| start.elapsed())
        });
        column.set_result(format!("`send`, {} of Markdown", format_size(size)), durations.await.map(format_median));
    }
    let mut fixture = Fixture::<P>::start(sluice, 10_000).await?;
    let allow = format!("access allow {}", P::get_user_id(800));
    let commands = ["status", "log", "show 1", "access", &allow, "doctor"];
    process::measure_commands(&fixture.environment, &commands, "10000 allowed", column).await;
    fixture.session.kill_server().await
}

/// Queues `count` replies in an outage and kills their session. Measures how long the next session takes to send them.
pub async fn measure_recovery<P: Platform>(sluice: &Target, count: usize, column: &mut Column) -> Result<()> {
    let (mut fixture, mut chat_ids) = (Fixture::<P>::start(sluice, CHAT_COUNT).await?, Vec::new());
    for user in FIRST_USER..FIRST_USER + CHAT_COUNT {
        fixture.fake.send_message(UserMessage::direct::<P>(user, "hello"));
        chat_ids.push(json!(fixture.session.receive_event().await?.get("chat_id")));
    }
    let state = fixture.fake.state();
    state.start_outage(&[RequestKind::Send]);
    for (index, chat_id) in chat_ids.iter().cycle().take(count).enumerate() {
        let text = format!("Queued {}", generate_markdown(200, index as u64));
        // The request is sent at once. Its response would take five seconds.
        drop(fixture.session.server.call_tool("reply", json!({ "chat_id": chat_id, "text": text })));
    }
    let expected_status = format!("{count} outbound message");
    while !fixture.environment.run_command(&["status"]).await?.contains(&expected_status) {
        sleep(Duration::from_millis(50)).await;
    }
    fixture.session.kill_server().await?;
    state.end_outage();
    let start = Instant::now();
    let mut session = fixture.environment.start_session().await?;
    let all_sent = state.wait_for(|state| {
        (state.bot_messages.iter().filter(|it| it.text.starts_with("Queued")).count() >= count).then_some(())
    });
    run_with_timeout("the queued replies", all_sent).await?;
    let row = format!("A new session sends {count} queued replies to {CHAT_COUNT} chats");
    column.set_cell(row, format_millis(start.elapsed()));
    session.kill_server().await
}
