//! Node mode: the NRI plugin and the Kubernetes resources.
