//! How the ranks find each other and talk on the host: during set-up, registration and teardown, but
//! never during a collective.

mod connection;
mod departure;
pub mod introduction;
mod liveness;
mod mailboxes;
mod root;
mod socket;
mod steps;

pub use connection::Stops;
pub use departure::Departure;
pub use liveness::Liveness;
pub use mailboxes::MAILBOX_BYTES;
pub use steps::Bootstrap;
