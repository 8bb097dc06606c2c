//! bindgen 0.59, which rdma-sys pins, panics with libclang 19. This gives it a current one.

pub use current::*;
