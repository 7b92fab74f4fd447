//! Files that `reply` refuses to upload.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use serde_json::json;
use sluice_fakes::Platform;

use super::{Bot, OWNER};
use crate::support::{Session, assert_contains};

test_all_platforms!(
    reply_rejects_credentials_and_uploads_project_files,
    reply_rejects_home_directory_and_preexisting_temporary_files,
);

fn create_file(path: &Path, content: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

async fn assert_rejected<P: Platform>(session: &Session, path: &Path, reason: &str) {
    let arguments = json!({ "chat_id": P::get_direct_chat_id(OWNER), "text": "", "files": [path] });
    assert_contains(&session.call_failing_tool("reply", arguments).await, reason);
}

async fn reply_rejects_credentials_and_uploads_project_files<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (project, session) = (bot.ensure_directory("project"), bot.start_session().await);
    for name in [".ssh/id_rsa", ".aws/credentials", ".git/config", ".npmrc", ".claude.json", "a/.NETRC", "a.p12"] {
        create_file(&project.join(name), "content");
        assert_rejected::<P>(&session, Path::new(name), "credentials").await;
    }
    symlink(project.join(".git/config"), project.join("link.txt")).unwrap();
    assert_rejected::<P>(&session, Path::new("link.txt"), "credentials").await;
    let key = format!("-----BEGIN {} KEY-----\nAAAA\n", "PRIVATE");
    for content in [json!({ "private_key": key }).to_string(), key] {
        create_file(&project.join("renamed.txt"), &content);
        assert_rejected::<P>(&session, Path::new("renamed.txt"), "private key").await;
    }
    assert_eq!(bot.list_messages(), []);

    for name in [".github/workflows/ci.yml", ".gitignore", "src/credentials.rs"] {
        create_file(&project.join(name), name);
        let messages = bot.reply_to_owner(&session, json!({ "text": "", "files": [name] })).await;
        assert_eq!(messages[0].file.as_ref().unwrap().1, name.as_bytes());
    }
}

async fn reply_rejects_home_directory_and_preexisting_temporary_files<P: Platform>() {
    let bot = Bot::<P>::paired().await;
    let (home, temporary) = (bot.ensure_directory("home"), bot.ensure_directory("tmp"));
    let (notes, old_file) = (home.join("notes.txt"), temporary.join("old.txt"));
    create_file(&notes, "content");
    create_file(&old_file, "content");
    for (index, project) in [&*home, bot.root(), Path::new("/"), &*temporary].into_iter().enumerate() {
        let session = bot.build_session().env("CLAUDE_PROJECT_DIR", project.to_str().unwrap()).start().await;
        assert_rejected::<P>(&session, &notes, "the home directory and its ancestors are not projects").await;
        assert_rejected::<P>(&session, &old_file, "before this session started").await;
        let new_file = temporary.join(format!("new-{index}.txt"));
        create_file(&new_file, "content");
        assert_eq!(bot.reply_to_owner(&session, json!({ "text": "", "files": [new_file] })).await.len(), 1);
        session.close().await;
    }
}
