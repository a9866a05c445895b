"""The parts of Dia et al., "Localized Uncertainty Attacks" (CVPR Workshops 2021)."""
