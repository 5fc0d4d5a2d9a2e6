"""Models of one outcome, and how to mix them. Chains and blends are both built from these."""
