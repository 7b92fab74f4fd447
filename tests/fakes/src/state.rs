//! State that all fakes have in common: the bot's actions, the platform clock and injected failures.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::Response;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::sync::watch;

/// A bot message as it is currently displayed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BotMessage {
    pub id: String,
    /// The ID of a direct chat or a room. For a message in a thread, the ID of the parent.
    pub chat: String,
    pub thread: Option<String>,
    /// The displayed text, without markup.
    pub text: String,
    /// Pairs of a style (`bold`, `italic`, `strike`, `code`, `block`, `quote` or `link`) and the styled text.
    pub styles: Vec<(&'static str, String)>,
    pub reply_to: Option<String>,
    /// Pairs of label and button data.
    pub buttons: Vec<(String, String)>,
    /// The file name and content.
    pub file: Option<(String, Bytes)>,
}

/// The preview of an answer: a Telegram draft or a Slack stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream {
    pub id: String,
    pub chat: String,
    pub thread: Option<String>,
    pub text: String,
    /// Whether the preview is still displayed.
    pub is_open: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reaction {
    pub chat: String,
    pub message: String,
    pub emoji: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// A request that creates a message.
    Send,
    /// A poll, or a request that opens the receiving connection.
    Receive,
    Download,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedFailure {
    /// Lets one request succeed before a later one fails.
    None,
    RateLimit(Duration),
    /// A 5xx response. The request has no effect.
    ServerError,
    /// The request takes effect, but the connection is aborted before the response.
    LostResponse,
    /// The connection is aborted after this delay, without a response.
    Hang(Duration),
    /// A permanent rejection, as when the user has blocked the bot.
    Forbidden,
    /// Another client is receiving, on a platform that reports it.
    Conflict,
}

#[derive(Default)]
pub struct FakeState {
    pub bot_messages: Vec<BotMessage>,
    /// The edited message after each edit.
    pub edits: Vec<BotMessage>,
    pub streams: Vec<Stream>,
    /// The names of the registered native commands.
    pub commands: Vec<String>,
    /// The number of edits and stream updates that exceeded the platform's rate limit.
    pub rate_limited_count: usize,
    /// The number of requests that failed during an outage.
    pub outage_request_count: usize,
    /// History requests for these chat IDs fail with a server error.
    pub failing_histories: BTreeSet<String>,
    /// History requests for these chat IDs block until the entry is removed.
    pub stalled_histories: BTreeSet<String>,
    /// Reactions from `ackReaction` and `react`, excluding typing indicators.
    pub reactions: Vec<Reaction>,
    /// The chat ID of each typing indicator.
    pub typing: Vec<String>,
    /// Violations of documented rules that the platform does not reject.
    pub violations: Vec<String>,
    /// The number of receiving connections and polls.
    pub receive_count: usize,
    /// The platform clock minus the system clock.
    pub clock_offset_seconds: i64,
    outage: Vec<RequestKind>,
    /// The times of the last minute's requests, by rate limit key.
    request_times: HashMap<String, Vec<Instant>>,
    queued_failures: VecDeque<(RequestKind, InjectedFailure)>,
    /// The probability of a random failure, and its generator.
    random_failures: Option<(f64, fastrand::Rng)>,
}

impl FakeState {
    /// Replaces the content of the bot's message `id`. Returns `None` if there is no such message.
    pub(crate) fn apply_edit(&mut self, id: &str, content: BotMessage) -> Option<()> {
        let message = self.bot_messages.iter_mut().find(|message| message.id == id)?;
        (message.text, message.styles, message.buttons) = (content.text, content.styles, content.buttons);
        self.edits.push(message.clone());
        Some(())
    }
}

#[derive(Clone, Default)]
pub struct SharedState(Arc<watch::Sender<FakeState>>);

impl SharedState {
    pub fn read<T>(&self, read: impl FnOnce(&FakeState) -> T) -> T {
        read(&self.0.borrow())
    }

    pub fn update<T>(&self, update: impl FnOnce(&mut FakeState) -> T) -> T {
        let mut result = None;
        self.0.send_modify(|state| result = Some(update(state)));
        result.unwrap()
    }

    /// Waits until `find` returns a value.
    pub async fn wait_for<T>(&self, mut find: impl FnMut(&FakeState) -> Option<T>) -> T {
        let mut result = None;
        let _ = self.0.subscribe().wait_for(|state| find(state).map(|value| result = Some(value)).is_some()).await;
        result.unwrap()
    }

    /// Queues `failures` for the next requests of `kind`, one for each request.
    pub fn inject_failures(&self, kind: RequestKind, failures: &[InjectedFailure]) {
        self.update(|state| state.queued_failures.extend(failures.iter().map(|&failure| (kind, failure))));
    }

    pub fn wait_until_failures_consumed(&self) -> impl Future<Output = ()> {
        self.wait_for(|state| state.queued_failures.is_empty().then_some(()))
    }

    /// Makes every request of `kinds` fail with a server error until [`Self::end_outage`].
    pub fn start_outage(&self, kinds: &[RequestKind]) {
        self.update(|state| state.outage = kinds.into());
    }

    pub fn end_outage(&self) {
        self.start_outage(&[]);
    }

    /// Counts a request against `limit` requests per minute for `key`. Returns the retry delay if it exceeds the limit.
    pub(crate) fn check_rate_limit(&self, key: String, limit: usize) -> Option<Duration> {
        const WINDOW: Duration = Duration::from_secs(60);
        self.update(|state| {
            let times = state.request_times.entry(key).or_default();
            times.retain(|time| time.elapsed() < WINDOW);
            if times.len() < limit {
                times.push(Instant::now());
                return None;
            }
            state.rate_limited_count += 1;
            Some(WINDOW.saturating_sub(times[0].elapsed()))
        })
    }

    /// Waits while the history of `chat` is stalled. Returns whether its request fails.
    pub(crate) async fn should_history_fail(&self, chat: &str) -> bool {
        self.wait_for(|state| (!state.stalled_histories.contains(chat)).then(|| state.failing_histories.contains(chat)))
            .await
    }

    /// Makes each later request fail transiently with probability `rate`.
    pub fn set_failure_rate(&self, rate: f64, seed: u64) {
        self.update(|state| state.random_failures = Some((rate, fastrand::Rng::with_seed(seed))));
    }

    /// Returns whether the fake should inject a platform-specific failure now.
    pub fn should_fail_randomly(&self) -> bool {
        self.update(|state| state.random_failures.as_mut().is_some_and(|(rate, random)| random.f64() < *rate))
    }

    /// Returns the queued or random failure for a request of `kind`.
    pub fn take_failure(&self, kind: RequestKind) -> InjectedFailure {
        self.update(|state| {
            state.receive_count += usize::from(kind == RequestKind::Receive);
            if state.outage.contains(&kind) {
                state.outage_request_count += 1;
                return InjectedFailure::ServerError;
            }
            if let Some(index) = state.queued_failures.iter().position(|&(queued_kind, _)| queued_kind == kind) {
                return state.queued_failures.remove(index).unwrap().1;
            }
            let Some((rate, random)) = &mut state.random_failures else { return InjectedFailure::None };
            let delay = Duration::from_millis(random.u64(20..300));
            let conflict =
                if kind == RequestKind::Receive { InjectedFailure::Conflict } else { InjectedFailure::ServerError };
            let failure = random.choice([
                InjectedFailure::RateLimit(delay),
                InjectedFailure::ServerError,
                InjectedFailure::LostResponse,
                InjectedFailure::Hang(delay),
                conflict,
            ]);
            failure.filter(|_| random.f64() < *rate).unwrap_or(InjectedFailure::None)
        })
    }

    pub fn now(&self) -> SystemTime {
        let clock_offset_seconds = self.read(|state| state.clock_offset_seconds);
        let offset = Duration::from_secs(clock_offset_seconds.unsigned_abs());
        if clock_offset_seconds < 0 { SystemTime::now() - offset } else { SystemTime::now() + offset }
    }

    /// Serves `router` until the runtime shuts down. The `Date` header uses the platform clock.
    pub(crate) async fn serve(&self, router: Router) -> SocketAddr {
        let state = self.clone();
        let add_date_header = axum::middleware::map_response(move |mut response: Response| {
            response.headers_mut().insert(header::DATE, httpdate::fmt_http_date(state.now()).parse().unwrap());
            async { response }
        });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let router = router.layer(axum::extract::DefaultBodyLimit::max(64 << 20)).layer(add_date_header);
        tokio::spawn(axum::serve(listener.tap_io(|stream| drop(stream.set_nodelay(true))), router).into_future());
        address
    }
}

/// Returns a response that aborts the connection.
pub(crate) fn abort_response() -> Response {
    Response::new(Body::from_stream(futures_util::stream::iter([Err::<Bytes, _>(std::io::Error::other(
        "injected connection failure",
    ))])))
}
