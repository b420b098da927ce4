"""Comparisons that stop a run whose result would depend on its ranks, its workers or its resumes."""
