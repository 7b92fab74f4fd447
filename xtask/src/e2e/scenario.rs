//! A named end-to-end test and the third-party programs that it requires.

use std::pin::Pin;

use anyhow::Result;

use super::programs::Program;
use super::sandbox::Sandbox;
use super::terminal;

type TestFuture<'a> = Pin<Box<dyn Future<Output = Result<()>> + 'a>>;

pub struct Scenario {
    pub name: String,
    /// Only these third-party programs are added to the sandbox's `PATH`.
    pub programs: &'static [Program],
    test: Box<dyn FnOnce(&mut Sandbox) -> TestFuture<'_>>,
}

impl Scenario {
    pub fn new(
        name: impl Into<String>,
        programs: &'static [Program],
        test: impl AsyncFnOnce(&mut Sandbox) -> Result<()> + 'static,
    ) -> Self {
        Self { name: name.into(), programs, test: Box::new(|sandbox| Box::pin(async move { test(sandbox).await })) }
    }

    pub async fn run(self, mut sandbox: Sandbox) -> Result<()> {
        let result = (self.test)(&mut sandbox).await;
        if result.is_err()
            && let Ok(screen) = terminal::capture_screen(&sandbox).await
        {
            sandbox.write_file("logs/screen.log", screen.trim_end())?;
        }
        result
    }
}
