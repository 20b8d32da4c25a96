//! Feeds damaged inputs to the parsers that we wrote. Each may refuse them, but must not panic.
