//! `sluice-web open`: prints a one-time login link, and opens it in the default browser.

use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use anyhow::Result;
use sluice_core::model::time::format_duration;
use sluice_core::print_line;
use sluice_core::state::env::Env;
use sluice_core::state::{StateDir, write_atomically};

use crate::database::browsers::LOGIN_CODE_TTL;
use crate::database::connection::Database;
use crate::settings::{Flags, parse_allowed_hosts};

pub async fn open_login_link(state: &StateDir, opens_browser: bool) -> Result<()> {
    let (database, env) = (Database::new(state), Env::load(state)?);
    let tunnel_hosts = parse_allowed_hosts(&env)?;
    let mut address = database.get_listen_address().await?.unwrap_or(Flags::default().resolve_address(&env)?);
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let code = database.create_login_code().await?;
    let link = format!("http://{address}/#login={code}");
    print_line!("{link}");
    for host in tunnel_hosts {
        print_line!("https://{host}/#login={code}");
    }
    eprintln!("The link pairs one browser, within {}.", format_duration(LOGIN_CODE_TTL));
    if tokio::net::TcpStream::connect(address).await.is_err() {
        eprintln!("warning: nothing is listening on {address}. Start `sluice-host --channels web --agent claude`");
    } else if opens_browser && std::io::stdout().is_terminal() {
        // Other users can read a process's arguments, so the browser gets the code through a private file.
        let redirect_path = state.path().join("history").join("login.html");
        write_atomically(&redirect_path, &format!("<meta http-equiv=\"refresh\" content=\"0;url={link}\">"))?;
        let opener = cfg_select! { target_os = "macos" => "open", windows => "explorer", _ => "xdg-open" };
        let spawned = Command::new(opener).arg(redirect_path).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        if let Err(error) = spawned {
            eprintln!("warning: failed to run {opener}: {error}. Open the link yourself");
        }
    }
    Ok(())
}
