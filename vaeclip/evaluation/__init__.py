"""Metrics, baselines, figures and pages."""
