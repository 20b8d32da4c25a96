//! No name or value leads a write outside the folder that is its own.
