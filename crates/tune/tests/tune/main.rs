//! The tuner, through its public interface.

mod fake;
mod journal;
mod landscape;
mod quality;
mod recorded;
mod search;
