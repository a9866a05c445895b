"""Model adapter, criteria, geometry and the per-image attack loop."""
