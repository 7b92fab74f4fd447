//! `status` and `doctor` under hosts other than Claude Code.

use anyhow::{Result, ensure};

use crate::e2e::agents::codebuddy;
use crate::e2e::assertions::{ensure_contains, run_with_timeout};
use crate::e2e::programs::CODEBUDDY_CODE;
use crate::e2e::sandbox::Sandbox;
use crate::e2e::scenario::Scenario;

pub fn list_scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new("diagnostics::recognize_codebuddy", &[CODEBUDDY_CODE], async |sandbox| {
            check_doctor_without_host(sandbox).await?;
            // CodeBuddy sends the server's name as `clientInfo.name`, so that field does not identify it.
            codebuddy::start_session(sandbox, "webhook", &["--enable-reply"]).await?;
            check_diagnostics(sandbox, "CodeBuddy Code").await
        }),
        Scenario::new("diagnostics::recognize_sluice_host", &[], async |sandbox| {
            check_doctor_without_host(sandbox).await?;
            sandbox.spawn("sluice-host", &["--channels", "webhook", "--exec", "cat"])?;
            sandbox.wait_for_status("webhook", "Receiving").await?;
            check_diagnostics(sandbox, "sluice-host").await
        }),
    ]
}

/// `DISABLE_TELEMETRY` disables channels in Claude Code, which `doctor` assumes until another host has connected.
async fn check_doctor_without_host(sandbox: &mut Sandbox) -> Result<()> {
    sandbox.set_env("DISABLE_TELEMETRY", "1");
    sandbox.run("sluice-webhook", &["access", "token"]).await?;
    let output =
        run_with_timeout("doctor to exit", sandbox.build_command("sluice-webhook", &["doctor"]).output()).await??;
    ensure!(output.status.code() == Some(1), "expected doctor to exit with status 1, got {output:?}");
    ensure_contains(&String::from_utf8_lossy(&output.stdout), "DISABLE_TELEMETRY")
}

async fn check_diagnostics(sandbox: &Sandbox, host_name: &str) -> Result<()> {
    sandbox.wait_for_status("webhook", &format!("host is {host_name}")).await?;
    ensure_contains(&sandbox.run("sluice-webhook", &["doctor"]).await?, &format!("host is {host_name}"))
}
