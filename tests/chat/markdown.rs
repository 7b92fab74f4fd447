//! Which characters of a reply are markup, and which are literal text.

use serde_json::json;
use sluice_fakes::Platform;

use super::Bot;

test_all_platforms!(
    reply_keeps_literal_text,
    reply_styles_text_beside_cjk_text,
    reply_keeps_styles_beside_localhost_link
);

async fn reply_keeps_literal_text<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let text = [
        r"C:\work\.cache\_out\a.txt and \\nas\share",
        "pkg/__init__.py at https://a.example/pkg/__init__.py",
        "2*3*4, f(*args, **kwargs), src/**/*.rs, HEAD~1..HEAD~2",
        "Vec<std::string::String> &amp; handlers[name](event.id)",
    ]
    .join("\n");
    let message = bot.reply_to_owner(&session, json!({ "text": text })).await.remove(0);
    assert_eq!(message.text, text);
    assert!(message.styles.iter().all(|(_, text)| text == "https://a.example/pkg/__init__.py"), "{message:?}");
}

async fn reply_styles_text_beside_cjk_text<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let text = "**结果：**测试通过，见https://a.example/docs了解详情";
    let message = bot.reply_to_owner(&session, json!({ "text": text })).await.remove(0);
    assert_eq!(message.text, text.replace("**", ""));
    // On Discord, angle brackets delimit the URL, and the fake reports no style for them.
    let link = (P::NAME != "discord").then(|| ("link", "https://a.example/docs".to_owned()));
    assert_eq!(message.styles, Vec::from_iter([("bold", "结果：".to_owned())].into_iter().chain(link)));
}

async fn reply_keeps_styles_beside_localhost_link<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let session = bot.start_session().await;
    let text = "**Open** [app](http://localhost:3000)\n```sh\nmake\n```\n|a|\n|-|\n|b|";
    let message = bot.reply_to_owner(&session, json!({ "text": text })).await.remove(0);
    for (style, text) in [("bold", "Open"), ("block", "make"), ("block", "a\n-\nb")] {
        assert!(message.styles.contains(&(style, text.into())), "{message:?}");
    }
    let is_link = message.styles.contains(&("link", "app".into()));
    assert_eq!(
        (is_link, message.text.contains("app (http://localhost:3000)")),
        (P::NAME != "telegram", P::NAME == "telegram")
    );
}
