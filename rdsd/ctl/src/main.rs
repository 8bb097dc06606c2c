//! The admin command of rdsd.

fn main() {}
