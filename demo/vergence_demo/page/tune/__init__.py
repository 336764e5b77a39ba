"""The Batch tab's part that finds the cheapest setting for its files."""
