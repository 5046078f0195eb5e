"""Frameworks' own classes, under their own names, that train with `bucketred.DDP`.

There is one module for each framework, and importing it imports the framework.
"""
