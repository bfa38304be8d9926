"""SAM's image encoder with Mona adapters, the feature aggregator and the pyramid."""
