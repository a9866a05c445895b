"""Baseline and peer attacks, and their tuning."""
