//! Receiving a confined process's calls, and acting for it.
