"""What all stages share: the report, selectors, device names and sentinels."""
