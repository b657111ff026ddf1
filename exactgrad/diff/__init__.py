"""Comparing two goldens or two tensor dumps: the library behind `exactgrad diff`."""
