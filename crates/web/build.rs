fn main() {
    // `include_dir!` does not tell Cargo which files it reads.
    println!("cargo::rerun-if-changed=assets");
}
