//! A job that starts from a server's own command. The time to beat is that of the kernel that this server runs.

mod advice;
mod choices;
mod engine_worker;
mod natives;
#[cfg(feature = "prove")]
mod proof;
mod race;
mod record;
mod results;
mod server_plan;
mod stage;
mod tuning;

pub use advice::{Advice, advise, to_install};
#[cfg(feature = "prove")]
pub use proof::prove;
pub use results::results;
pub use server_plan::{plan, recalled};
pub use tuning::tune;
