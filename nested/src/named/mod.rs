//! Stacks that stay up under a name. Each has a directory, and a process that keeps it.

mod home;
pub mod inherited;
mod keeper;
mod kept_image;
mod name;
mod record;
mod session;

pub use home::{Home, Status};
pub use keeper::serve;
pub use kept_image::adopt_image;
pub use name::Name;
pub use record::{Record, State};
pub use session::Session;
