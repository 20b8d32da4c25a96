//! The `accrete` command.

fn main() {}
