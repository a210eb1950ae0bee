//! Action graphs: their verdicts, flow policies, the breaker, and framework adapters.

mod beneath;
mod breaker;
mod call;
mod flow;
pub mod generate;
mod graph;
mod hold;
mod judge;
mod read;
mod review;
mod words;

pub use breaker::{Breaker, Outcome, Standing};
pub use flow::{Budgets, Disposition, FlowPolicy, FlowRefusal};
pub use graph::{Edge, Plan, Step};
pub use hold::hold;
pub use judge::Finding;
pub use read::{MAX_EDGES, MAX_STEPS};
pub use review::Review;
pub use varek_policy::Error;
use varek_policy::sha256_hex;
