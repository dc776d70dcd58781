"""The compile pipeline, from a source to a report and an artifact."""
