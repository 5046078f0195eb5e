"""Accelerate, transformers, Lightning and DeepSpeed."""
