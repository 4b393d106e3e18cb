//! A job that starts from a server's own command. The time to beat is that of the kernel that this server runs.

mod advice;
mod engine_worker;
#[cfg(feature = "prove")]
mod proof;
mod race;
mod record;
mod server_plan;
mod stage;
mod tuning;

pub use advice::{Advice, advise, to_install};
#[cfg(feature = "prove")]
pub use proof::prove;
pub use record::results;
pub use server_plan::{plan, recalled};
pub use tuning::tune;
