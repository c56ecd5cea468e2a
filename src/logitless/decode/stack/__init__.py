"""Fused transformer layers for passes over a few rows."""
