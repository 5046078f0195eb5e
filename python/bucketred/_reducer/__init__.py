"""One module under reduction, and the events of its rounds."""
