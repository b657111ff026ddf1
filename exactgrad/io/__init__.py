"""Plumbing that any program needs, each piece once: files, text, JSON, tensor files and reports."""
