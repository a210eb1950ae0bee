//! The real egress process, between the tests' own clients and servers, all on the loopback interface.

mod connections;
mod credentials;
mod harness;
mod limits;
mod mcp;
mod names;
mod requests;
mod stores;
mod tokens;
