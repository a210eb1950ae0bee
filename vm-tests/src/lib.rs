//! What only a virtual machine can test.
