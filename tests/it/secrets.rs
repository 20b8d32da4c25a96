//! Plants secrets, runs commands, and searches all that they print and write.
