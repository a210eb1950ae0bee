//! BPF maps and rings, held by descriptor.
