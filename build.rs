//! Links the `accrete` command at a fixed address on Linux.
//!
//! A position-independent executable of this size patches 280,000 pointers each time it starts, which
//! is a quarter of a run that finds nothing new. The heap, stacks and libraries still lie at random.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let has = |key, value| var(key).is_ok_and(|found| found.split(',').any(|it| it == value));
    if has("CARGO_CFG_TARGET_OS", "linux")
        && has("CARGO_CFG_TARGET_ENV", "gnu")
        && !has("CARGO_CFG_TARGET_FEATURE", "crt-static")
    {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
}
