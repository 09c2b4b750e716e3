"""Seeing into a run: its gauges, trackers, profile and report."""
