fn main() {
    // The plugins are embedded in the binary, and rustc alone does not detect a new file in that directory.
    println!("cargo::rerun-if-changed=../../plugins");
}
