"""The mathematics that modelled methods share. Kernels take and return arrays only."""
