"""Planted faults and healthy runs. Run from the repository: python -m benchmarks.findings"""
