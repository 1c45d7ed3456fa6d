"""Memory that kernels work in: regions that grow, workspaces and recycled results."""
