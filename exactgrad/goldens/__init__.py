"""Goldens: recording a run, verifying it elsewhere, and finding where two runs diverge.

Nothing is imported here, because pytest loads `pytest_plugin` in every project that it runs.
"""
