//! Compiles rules into tables, places calls, and analyses policies.
