"""Benchmarks: real inputs, one timing harness, and the peers."""
