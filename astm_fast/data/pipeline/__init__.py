"""From raw points to batches of model input: repair, crop, normalise, augment, streams. It reads no clip."""
