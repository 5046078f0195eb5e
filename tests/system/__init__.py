"""Whole programs: installing, the command lines, the examples and the manual."""
