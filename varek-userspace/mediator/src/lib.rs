//! Resolves, decides and performs the calls that the kernel's table does not settle.
