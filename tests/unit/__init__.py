"""Single parts, without ranks."""
