//! The soak test for chat platforms.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, FuturesUnordered};
use serde_json::json;
use sluice_fakes::{Platform, RequestKind, UserMessage};

use super::{Bot, OWNER, UNPAIRED_USER};
use crate::soak::{MIN_WRITES_PER_COMMIT, SoakConfig, SoakTarget, TRANSACTION_KILL_INTERVAL, open_database, run_soak};
use crate::support::{TestEnv, wait_until};

test_all_platforms!(soak_loses_no_message_under_kills_and_faults, soak_loses_no_reply_under_kills_and_outages);

impl<P: Platform> SoakTarget for Bot<P> {
    fn test_env(&self) -> &TestEnv {
        self
    }

    async fn send_authorized(&self, chat: u32, text: &str) {
        self.fake.send_message(if chat == 0 {
            UserMessage::in_room::<P>(1, OWNER, text)
        } else {
            UserMessage::direct::<P>(chat, text)
        });
        tokio::task::yield_now().await;
    }

    async fn send_unauthorized(&self, text: &str) {
        self.fake.send_message(UserMessage::in_room::<P>(1, UNPAIRED_USER, text));
        self.send_direct_message(UNPAIRED_USER, text);
    }

    fn set_fault_injection(&self, is_enabled: bool) {
        self.fake.state().set_failure_rate(
            if is_enabled { 0.1 } else { 0.0 },
            SoakConfig::from_env().seed + self.fake.state().read(|state| state.receive_count) as u64,
        );
    }
}

async fn soak_loses_no_message_under_kills_and_faults<P: Platform>() {
    let mut bot = Bot::<P>::with_access(
        json!({ "allowFrom": ([1, 2, 3].map(P::get_user_id)), "groups": { P::get_room_id(1): {} } }),
    )
    .await;
    bot.install_transaction_blocker();
    run_soak(&bot, &SoakConfig::from_env()).await;
}

/// Each session is killed at a random point while it sends or inside a write transaction, and the next one finishes its replies.
async fn soak_loses_no_reply_under_kills_and_outages<P: Platform>() {
    const CHAT_COUNT: u32 = 3;
    const REPLIES_PER_ROUND: usize = 6;
    let (config, user_ids) = (SoakConfig::from_env(), Vec::from_iter((1..=CHAT_COUNT).map(P::get_user_id)));
    let mut bot = Bot::<P>::with_access(json!({ "allowFrom": user_ids })).await;
    bot.install_transaction_blocker();
    let (state, mut random) = (bot.fake.state(), fastrand::Rng::with_seed(config.seed));
    let query_texts = |condition: &str| -> BTreeSet<usize> {
        let database = open_database(&bot);
        let mut query =
            database.prepare(&format!("SELECT CAST(text AS INTEGER) FROM outbox WHERE {condition}")).unwrap();
        query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
    };
    let (mut next_number, mut transaction_kill_count, mut accepted) = (0, 0, BTreeSet::new());
    state.set_failure_rate(0.15, config.seed);
    for round in 0..config.kill_count {
        let (session, is_outage) = (bot.build_session().start().await, round == config.kill_count / 2);
        if is_outage {
            state.start_outage(&[RequestKind::Send, RequestKind::Receive, RequestKind::Other]);
        }
        let is_in_transaction = !is_outage && (round + 1) % TRANSACTION_KILL_INTERVAL == 0;
        let write_count = random.usize(1..=REPLIES_PER_ROUND * MIN_WRITES_PER_COMMIT);
        let blocked = is_in_transaction.then(|| bot.block_in_transaction(&session, write_count));
        transaction_kill_count += usize::from(is_in_transaction);
        let calls: FuturesUnordered<_> = (next_number..next_number + REPLIES_PER_ROUND)
            .map(|number| {
                let chat_id = P::get_direct_chat_id(random.u32(1..=CHAT_COUNT));
                let call = session.call_tool("reply", json!({ "chat_id": chat_id, "text": number.to_string() }));
                async move { (call.await, number).1 }
            })
            .collect();
        next_number += calls.len();
        let lifetime = if is_outage { config.outage_duration } else { Duration::from_millis(random.u64(20..600)) };
        let wait_for_kill = async {
            match blocked {
                Some(blocked) => blocked.await,
                None => tokio::time::sleep(lifetime).await,
            }
        };
        accepted.extend(calls.chain(stream::pending()).take_until(wait_for_kill).collect::<Vec<_>>().await);
        session.kill().await;
        state.end_outage();
    }
    state.set_failure_rate(0.0, 0);
    let _listener = bot.spawn_listener();
    let mut remaining_count = query_texts("status = 'queued'").len();
    while remaining_count > 0 {
        wait_until("a reply to be sent", async || query_texts("status = 'queued'").len() < remaining_count).await;
        remaining_count = query_texts("status = 'queued'").len();
    }

    let stored = query_texts("kind = 'reply'");
    assert!(!stored.is_empty() && stored.is_superset(&accepted), "an accepted reply was not stored");
    let (mut sent, mut duplicates) = (BTreeSet::new(), BTreeSet::new());
    for chat in (1..=CHAT_COUNT).map(P::get_direct_chat_id) {
        let messages = bot.list_messages().into_iter().filter(|message| message.chat == chat);
        let numbers: Vec<usize> = messages.map(|message| message.text.parse().unwrap()).collect();
        assert!(numbers.is_sorted(), "the replies are out of order: {numbers:?}");
        duplicates.extend(numbers.into_iter().filter(|&number| !sent.insert(number)));
    }
    assert_eq!(sent, stored);
    assert!(P::NAME == "telegram" || duplicates.is_empty(), "{duplicates:?} were duplicated");
    assert!(duplicates.is_subset(&query_texts("status_reason LIKE '%twice%'")), "the log omits one of {duplicates:?}");
    println!(
        "sluice-{}: {} replies, {} kills ({transaction_kill_count} in a transaction), an outage of {:?}, 0 lost, {} duplicated",
        P::NAME,
        sent.len(),
        config.kill_count,
        config.outage_duration,
        duplicates.len()
    );
}
