"""From a small model to a large one: muP, its check, and the axes for Muon."""
