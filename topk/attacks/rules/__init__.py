"""The step rules of `min_norm`: from logits and one gradient to the next iterate."""
