//! Simulates stalled syncs, failed syncs and power loss, by preloading `disk.c` into the binary.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use super::test_env::TestEnv;

impl TestEnv {
    /// Compiles the C code `source`, and loads it into every process that is started afterwards.
    pub fn preload_library(&mut self, source: &str) {
        let (source_path, library) = (self.root().join("preload.c"), self.root().join("preload.so"));
        fs::write(&source_path, source).unwrap();
        let status = Command::new("cc").args(["-w", "-shared", "-fPIC", "-o"]).args([&library, &source_path]).status();
        assert!(status.unwrap().success());
        self.set_env("LD_PRELOAD", library.display());
    }
}

pub struct SimulatedDisk {
    synced_directory: PathBuf,
    state_directory: PathBuf,
}

impl SimulatedDisk {
    /// Applies to every process that `test_env` starts afterwards.
    pub fn install(test_env: &mut TestEnv) -> Self {
        let synced_directory = test_env.ensure_directory("disk");
        test_env.preload_library(include_str!("disk.c"));
        test_env.set_env("TEST_DISK", synced_directory.display());
        Self { synced_directory, state_directory: test_env.state_directory.clone() }
    }

    pub fn stall_syncs(&self) {
        fs::write(self.synced_directory.join("stall"), "").unwrap();
    }

    pub fn fail_syncs(&self) {
        fs::write(self.synced_directory.join("fail"), "").unwrap();
    }

    pub fn clear_faults(&self) {
        for fault in ["stall", "fail"] {
            let _ = fs::remove_file(self.synced_directory.join(fault));
        }
    }

    /// Reverts the files of the store and the inbox to their last synced content. No process may be running.
    pub fn simulate_power_loss(&self) {
        for file in ["store", "inbox"]
            .into_iter()
            .flat_map(|directory| fs::read_dir(self.state_directory.join(directory)))
            .flatten()
        {
            let file = file.unwrap();
            fs::write(file.path(), fs::read(self.synced_directory.join(file.file_name())).unwrap_or_default()).unwrap();
        }
        self.clear_faults();
    }
}
