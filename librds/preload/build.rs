//! Gives the library a soname. Nothing links against it, so the name has no version.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-soname,librds_preload.so");
}
