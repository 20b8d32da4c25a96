//! The limits of `docs/limits.md`: what is just within one works, and what is past it is refused.
